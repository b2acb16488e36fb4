"""The ops as torch sees them, and what they refuse."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dllm_fast import ops
from dllm_fast.ops import backends
from tests.ops.oracle import noise, oracle_step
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


def test_opcheck(target):
    name, device = target
    logits, tokens, when = fresh(device)
    step = logits, tokens, when, torch.zeros(2, 6, device=device), tokens[:, 0] - 3, 0, None, 4
    rule = "margin", 4, 0.9, 5, [1], [2]
    for op, arguments in (("confidence", (logits,)), ("unmask_step", (*step, *rule))):
        verdicts = torch.library.opcheck(getattr(torch.ops.dllm_fast, op), (*arguments, name))
        assert set(verdicts.values()) == {"SUCCESS"}


def test_a_whole_graph_compiles_and_new_steps_do_not_recompile(target):
    name, device = target
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, backend=counter)
    def step(logits, tokens, when, now):
        trace = ops.unmask_step(logits, tokens, when, 1, now, mask_id=5, backend=name)
        return trace, ops.confidence(logits, name)[0]

    logits, tokens, when = fresh(device)
    for now in range(6):
        wanted = oracle_step(logits, tokens, when, 1, now, mask_id=5)
        trace, confidence = step(logits, tokens, when, now)
        assert (tokens.tolist(), when.tolist()) == (wanted[0].tolist(), wanted[1].tolist())
        torch.testing.assert_close(trace, confidence)
    assert counter.frame_count <= 2  # the first step's number is a constant, later ones a symbol


@gpu_backends
def test_a_cuda_graph_replays_a_whole_decode(name):
    logits, tokens, when = fresh("cuda")
    k, now = torch.tensor([[1, 2], [0, 0]], device="cuda")
    ops.unmask_step(*fresh("cuda"), k, now, backend=name)  # Triton compiles here
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trace = ops.unmask_step(logits, tokens, when, k, now, backend=name)
    for step in range(6):
        logits.copy_(3 * noise(step, *logits.shape))
        now.fill_(step)
        wanted = oracle_step(logits, tokens, when, k, now)
        graph.replay()
        assert (tokens.tolist(), when.tolist()) == (wanted[0].tolist(), wanted[1].tolist())
        torch.testing.assert_close(trace.cpu().double(), wanted[2], rtol=1e-5, atol=0)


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
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.confidence(logits)
        ops.unmask_step(logits, tokens, when)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000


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
        (dict(banned=[1, 2], deferred=[3, 4]), "at most 3"),
        (dict(mask_id=1, banned=[1]), "must differ"),
        (dict(backend="gpu"), "unknown backend 'gpu'"),
        (dict(backend="triton"), "needs CUDA tensors"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = dict(zip(("logits", "tokens", "unmask_step"), fresh("cpu"), strict=True))
    with pytest.raises(ValueError, match=cause):
        ops.unmask_step(**arguments | change)


def test_a_build_without_nvcc_says_why_cuda_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "dllm_fast._cuda", None)
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    with pytest.raises(ValueError, match="nvcc was not found"):
        ops.confidence(torch.zeros(3), "cuda")


def test_the_ops_need_no_transformers_and_share_torchs_threads():
    program = """
import sys, torch, dllm_fast.ops
dllm_fast.ops.confidence(torch.zeros(64, 4096))
assert "transformers" not in sys.modules and "triton" not in sys.modules
print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
