"""The ops as torch sees them, and what they refuse."""

import subprocess
import sys

import numpy
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dllm_fast import ops
from dllm_fast.ops import backends, reference
from dllm_fast.ops.step import Rule, Samples, Sampling, Step
from tests.ops.oracle import noise, oracle_sample, oracle_step
from tests.support import gpu_backends, needs_cuda, needs_gpu


def fresh(device):
    logits = (3 * noise(0, 2, 6, 300)).to(device)
    return logits, torch.full((2, 6), 5, device=device), torch.full((2, 6), -1, device=device)


@pytest.fixture(
    params=[
        ("cpu", "cpu"),
        ("torch", "cpu"),
        pytest.param(("triton", "cuda"), marks=needs_gpu),
        pytest.param(("cuda", "cuda"), marks=needs_cuda),
    ],
    ids=lambda pair: pair[0],
)
def target(request):
    return request.param


@pytest.mark.slow
def test_opcheck(target):
    name, device = target
    logits, tokens, when = fresh(device)
    step = logits, tokens, when, torch.zeros(2, 6, device=device), tokens[:, 0] - 3, 0, None, 4
    rule = "margin", 4, None, 0.9, 5, [1], [2], name
    greedy = None, 0.0, None, 1.0, None, 0, None, 0, None, 0
    shares, counts = torch.tensor([0.7, 0.9], device=device), tokens[:, 0] + 1
    each_row = shares, 0.0, shares, 0.0, counts, 0, counts, 0, counts, 0
    for op, arguments in (
        ("confidence", (logits, name)),
        ("log_probability", (logits, tokens, name)),
        ("sample", (logits, False, name, False, None, 0, *greedy)),
        ("sample", (logits, True, name, True, counts, 0, *each_row)),
        ("unmask_step", (*step, *rule, False, None, 0.0, *greedy)),
        ("unmask_step", (*step, *rule, True, logits.flip(1), 1.5, *each_row)),
    ):
        verdicts = torch.library.opcheck(getattr(torch.ops.dllm_fast, op), arguments)
        assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_a_whole_graph_compiles_and_new_steps_do_not_recompile(target):
    name, device = target
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    settings = dict(temperature=torch.tensor([0.7, 0], device=device), top_k=9, seed=1)

    @torch.compile(fullgraph=True, backend=counter)
    def step(logits, tokens, when, now):
        trace = ops.unmask_step(logits, tokens, when, 1, now, mask_id=5, backend=name, **settings)
        drawn = ops.sample(logits, step=now, entropy=True, backend=name, **settings).token
        confidence, best = ops.confidence(logits, name)
        return drawn, trace, confidence, ops.log_probability(logits, best, name).exp()

    logits, tokens, when = fresh(device)
    for now in range(6):
        wanted = oracle_step(logits, tokens, when, 1, now, mask_id=5, **settings)
        drawn, trace, *others = step(logits, tokens, when, now)
        assert drawn.cpu().equal(oracle_sample(logits, step=now, **settings)[0])
        assert (tokens.tolist(), when.tolist()) == (wanted[0].tolist(), wanted[1].tolist())
        torch.testing.assert_close(others, [trace, trace])
    assert counter.frame_count <= 2  # the first step's number is a constant, later ones a symbol


@gpu_backends
@pytest.mark.parametrize("settings", [{}, dict(temperature=1, top_k=9, seed=1)], ids=str)
def test_a_cuda_graph_replays_a_whole_decode(name, settings):
    logits, tokens, when = fresh("cuda")
    k, now = torch.tensor([[1, 2], [0, 0]], device="cuda")
    ops.unmask_step(*fresh("cuda"), k, now, backend=name, **settings)  # Triton compiles here
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trace = ops.unmask_step(logits, tokens, when, k, now, backend=name, **settings)
    for step in range(6):
        logits.copy_(3 * noise(step, *logits.shape))
        now.fill_(step)
        wanted = oracle_step(logits, tokens, when, k, now, **settings)
        graph.replay()
        assert (tokens.tolist(), when.tolist()) == (wanted[0].tolist(), wanted[1].tolist())
        torch.testing.assert_close(trace.cpu().double(), wanted[2], rtol=1e-5, atol=0)


@gpu_backends
def test_a_cuda_graph_samples_with_the_settings_of_each_replay(name):
    logits, temperature = fresh("cuda")[0], torch.zeros(2, device="cuda")
    ops.sample(logits, temperature, seed=1, backend=name)  # Triton compiles here
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token = ops.sample(logits, temperature, seed=1, backend=name).token
    for values in ([0, 2.0], [0.7, 0]):
        temperature.copy_(torch.tensor(values))
        graph.replay()
        assert token.cpu().equal(oracle_sample(logits, temperature, seed=1)[0])


def test_the_reference_reads_no_tensor_on_the_host():
    """A tensor on "meta" has no values, so whatever would wait for a device fails here."""
    logits, tokens, when = fresh("meta")
    reals, ints = logits[:, 0, 0], torch.ones(2, dtype=torch.int64, device="meta")
    sampling = Sampling(reals, reals, ints, True, ints, ints, top_k_first=True)
    out = Samples(tokens, logits[..., 1], logits[..., 2])
    reference.sample(logits, sampling, ints, out)
    rule = Rule(threshold=reals)
    reference.unmask_step(logits, Step(tokens, when, out.probability, ints, ints, rule, sampling))
    with pytest.raises(RuntimeError, match="meta"):
        bool(reals[0] > 0)


@gpu_backends
def test_work_is_queued_on_the_tensors_device_and_current_stream(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    source, stream = fresh(device)[0], torch.cuda.Stream(device)
    logits = torch.zeros_like(source)
    wanted = ops.confidence(source, name)[0].cpu()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        logits.copy_(source)
        assert ops.confidence(logits, name)[0].cpu().equal(wanted)
    assert ops.confidence(source, name)[0].cpu().equal(wanted)


def test_the_cpu_kernel_allocates_nothing_of_vocabulary_size():
    logits = noise(1, 2, 3, 50000).bfloat16()
    tokens, when = torch.full((2, 2, 3), -1)
    sampling = dict(temperature=1, top_p=0.9, top_k=50)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.confidence(logits)
        ops.log_probability(logits, tokens + 1)
        ops.sample(logits, entropy=True, **sampling)
        ops.unmask_step(logits, tokens, when)
        ops.unmask_step(logits, tokens, when, unconditional=logits, guidance=1, **sampling)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000


BAD_SAMPLING = [
    (dict(step=-1), "step must be"),
    (dict(step=torch.tensor([0, -1])), "step must be at least 0"),
    (dict(temperature=-1), "temperature"),
    (dict(temperature=torch.tensor([1, torch.nan])), "temperature must be finite.*row 1 has nan"),
    (dict(temperature=torch.ones(2, 1)), r"temperature must be a \[2\] .* got \[2, 1\]"),
    (dict(temperature=[0.5, 1]), r"temperature must be a \[2\] torch.float32 tensor.*got list"),
    (dict(temperature=numpy.ones(2)), "temperature must be a finite number.*got array"),
    (dict(top_p=0), "top_p"),
    (dict(top_p=torch.tensor([0, 0.5])), "top_p must be above 0.*row 0 has 0"),
    (dict(top_p=torch.ones(2).double()), "top_p must be .*float32 .* got .*float64"),
    (dict(top_k=0), "top_k"),
    (dict(top_k=torch.tensor([5, -1])), "top_k must be at least 0, where 0 keeps every token"),
    (dict(seed=2**63), "seed must be"),
    (dict(seed=torch.zeros(2)), r"seed must be a \[2\] torch.int64"),
    (dict(offset=-1), "offset"),
    (dict(offset=torch.tensor([0, -1])), "offset must be at least 0"),
    (dict(offset=torch.zeros(3).long()), r"offset must be a \[2\]"),
    (dict(backend="gpu"), "unknown backend 'gpu'"),
    (dict(backend="triton"), "needs CUDA tensors"),
]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *BAD_SAMPLING,
        (dict(logits=torch.zeros(9)), r"\[B, G, V\] or \[B, V\], got \[9\]"),
        (dict(entropy="no"), "entropy must be True or False"),
    ],
)
def test_bad_arguments_of_sample_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        ops.sample(**dict(logits=fresh("cpu")[0]) | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(logits=torch.zeros(2, 6, 9).double()), "float64"),
        (dict(logits=torch.zeros(6, 9)), r"\[B, G, V\]"),
        (dict(logits=torch.zeros(1, 4097, 2)), "at most 4,096"),
        (dict(logits=torch.zeros(2, 6, 0)), "vocabulary"),
        (dict(tokens=torch.zeros(2, 5).long()), r"tokens must be a \[2, 6\]"),
        (dict(tokens=torch.zeros(1, 6).long().expand(2, 6)), "expanded"),
        (dict(unmask_step=torch.zeros(2, 6).int()), "unmask_step.*int32"),
        (dict(trace=torch.zeros(2, 6, device="meta")), "trace.*meta"),
        (dict(k=-1), "k must be"),
        (dict(step=torch.zeros(3).long()), r"step must be a \[2\]"),
        (dict(order="best"), "unknown order 'best'"),
        (dict(block_length=0), "block_length"),
        (dict(threshold=float("nan")), "threshold"),
        (dict(mask_id=300), "mask_id"),
        (dict(banned=range(4), deferred=range(4, 9)), "at most 8"),
        (dict(mask_id=1, banned=[1]), "must differ"),
        (dict(threshold=torch.tensor([0.5, -1])), "threshold must be at least 0; row 1 has -1"),
        (dict(rank_tempered="yes"), "rank_tempered"),
        *BAD_SAMPLING,
        (dict(guidance=float("inf")), "guidance"),
        (dict(guidance=1), "unconditional must be a .* got NoneType"),
        (dict(guidance=1, unconditional=torch.zeros(2, 6, 300).half()), "unconditional.*float16"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = dict(zip(("logits", "tokens", "unmask_step"), fresh("cpu"), strict=True))
    with pytest.raises(ValueError, match=cause):
        ops.unmask_step(**arguments | change)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        (torch.tensor([0, 9]), "an id in tokens .* from 0 to 8, got 9"),
        (torch.tensor([[3, -100], [0, 1]]), "an id in tokens .* got -100"),
        (torch.tensor([0, 1, 2]), r"tokens must be a \[2\] .* got \[3\]"),
        (torch.tensor([[0, 1, 2]]), r"tokens must be a \[2, 3\] .* got \[1, 3\]"),
        (torch.zeros(2).int(), "torch.int64 .* got .*int32"),
        ([0, 1], "got list"),
    ],
)
def test_bad_tokens_are_named(tokens, cause):
    with pytest.raises(ValueError, match=cause):
        ops.log_probability(torch.zeros(2, 9), tokens)


def test_outputs_that_share_memory_are_refused():
    logits, tokens, when = fresh("cpu")
    buffer = torch.full((2, 12), -1)
    for change, cause in [
        (dict(unmask_step=tokens), "unmask_step .* share memory with tokens"),
        (dict(tokens=buffer[:, :6], unmask_step=buffer[:, 5:11]), "share memory with tokens"),
        (dict(tokens=buffer.as_strided((2, 6), (3, 1))), "tokens .* overlapping view"),
        (dict(trace=logits[..., 7]), "trace .* share memory with logits"),
        (dict(trace=tokens.view(torch.float32)[:, 1::2]), "trace .* share memory with tokens"),
        (dict(k=tokens[:, 0]), "share memory with k"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ops.unmask_step(**dict(logits=logits, tokens=tokens, unmask_step=when) | change)


def test_outputs_may_interleave_in_one_buffer():
    logits, tokens, when = fresh("cpu")
    padded = torch.cat([logits, torch.zeros(2, 6, 1)], -1)
    wanted = oracle_step(logits, tokens, when)
    for views in (torch.full((2, 12), -1).chunk(2, 1), torch.full((2, 6, 2), -1).unbind(2)):
        ops.unmask_step(padded[..., :-1], *views, trace=padded[..., -1])
        assert views[1].equal(wanted[1])


@pytest.mark.parametrize("name", ["logits", "tokens", "trace", "unconditional", "seed"])
def test_a_tensor_whose_storage_was_freed_is_refused(name):
    arguments = dict(zip(("logits", "tokens", "unmask_step"), fresh("cpu"), strict=True))
    arguments |= dict(trace=torch.zeros(2, 6), unconditional=fresh("cpu")[0], seed=torch.arange(2))
    arguments[name].untyped_storage().resize_(8)
    with pytest.raises(ValueError, match=f"{name} has shape .* freed or resized"):
        ops.unmask_step(guidance=1, **arguments)


def test_the_other_ops_refuse_freed_storage_too():
    logits, temperature = torch.zeros(3, 9), torch.ones(3)
    temperature.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"temperature has shape .* freed or resized"):
        ops.sample(logits, temperature)
    logits.untyped_storage().resize_(0)
    for op in (ops.confidence, ops.sample):
        with pytest.raises(ValueError, match=r"logits has shape .* freed or resized"):
            op(logits)


@pytest.mark.parametrize("output", range(3), ids=["tokens", "unmask_step", "trace"])
def test_autograd_learns_that_an_output_it_saved_was_overwritten(target, output):
    name, device = target
    logits, *outputs = *fresh(device), torch.zeros(2, 6, device=device)
    loss = (torch.ones(2, 6, device=device, requires_grad=True) * outputs[output]).sum()
    ops.unmask_step(logits.requires_grad_(), *outputs[:2], trace=outputs[2], backend=name)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_welcome():
    with torch.inference_mode():
        logits, tokens, when = fresh("cpu")
        ops.unmask_step(logits, tokens, when)
    assert (when == 0).sum() == 2


@pytest.mark.parametrize("op", ["sample", "unmask_step"])
def test_without_a_seed_torchs_generator_decides(op):
    def draw(seed=None):
        logits, tokens, when = fresh("cpu")
        if seed is not None:
            torch.manual_seed(seed)
        if op == "sample":
            return ops.sample(logits, torch.tensor([2.0, 0])).token.tolist()
        ops.unmask_step(logits, tokens, when, 6, temperature=2)
        return tokens.tolist()

    assert draw(1) != draw() != draw(2) != draw(1) == draw(1)


def test_draws_are_independent_across_rows_steps_and_positions():
    """16 equally likely tokens: each pair of neighbours should fill a 16 x 16 table evenly."""
    logits, tokens = torch.zeros(8, 512, 16), torch.empty(8, 8, 512, dtype=torch.int64)
    for now, drawn in enumerate(tokens):
        ops.unmask_step(logits, drawn, torch.full_like(drawn, -1), 512, now, temperature=1, seed=0)
    for axis in range(3):
        first, second = tokens.movedim(axis, -1).reshape(-1, 2).T
        counts, expected = torch.bincount(16 * first + second, minlength=256), len(first) / 256
        chi_square = ((counts - expected) ** 2 / expected).sum()
        assert abs(chi_square - 255) < 4 * (2 * 255) ** 0.5


def test_the_cpu_kernel_leaves_the_floating_point_mode_as_it_was():
    logits, tokens, when = fresh("cpu")
    ops.unmask_step(logits, tokens, when, temperature=0.01)
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_a_build_without_nvcc_says_why_cuda_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "dllm_fast._cuda", None)
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    with pytest.raises(ValueError, match="nvcc was not found"):
        ops.confidence(torch.zeros(3), "cuda")


@pytest.mark.slow
def test_the_ops_need_no_transformers_and_share_torchs_threads():
    program = """
import sys, torch, dllm_fast.ops
dllm_fast.ops.confidence(torch.zeros(64, 4096))
assert "transformers" not in sys.modules and "triton" not in sys.modules
print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
