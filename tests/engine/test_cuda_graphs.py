"""The CUDA branch on stand-ins and on fake tensors; and for real, where there is a GPU."""

import contextlib
import copy
import gc
import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shapes import LLADA_8B, TOY, random_model, random_prompt
from dllm_fast import Model, Prompt, Sampler, route, route_many
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.engine.model_runner import ModelRunner
from dllm_fast.models.forward import cuda_graphs, transformer
from dllm_fast.models.forward.attention.flash import has_flash
from dllm_fast.models.forward.cuda_graphs import CAPTURE_SIZES, CudaGraphRecorder, StreamsExhausted
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve
from tests.engine.device import StandIn, graphed_twins, shape_of
from tests.support import gpu_backends, tiny

CACHES = ("examples", "block", "nested")
SAMPLERS = [Sampler(block_length=4, cache=cache) for cache in (None, *CACHES)]


@pytest.fixture
def plain_and_graphed(family, monkeypatch, request):
    if "whole_graph_runner" not in request.fixturenames:  # capturing takes most of a short test
        monkeypatch.setattr(cuda_graphs, "CAPTURE_SIZES", (32, 128, 320))
    with graphed_twins(family, monkeypatch) as found:
        yield found


@pytest.fixture
def whole_graph_runner():
    return CAPTURE_SIZES


def mixed(count, samplers=SAMPLERS):
    """Queries of mixed lengths, shots and samplers."""
    draw = random.Random(0)

    def ids(most):
        return [draw.randrange(400) for _ in range(draw.randint(1, most))]

    for _ in range(count):
        settings = dict(gen_length=draw.randint(5, 8), steps=4, sampler=draw.choice(samplers))
        prompt = Prompt(ids(8), [ids(30) for _ in range(draw.randrange(3))])
        yield {"input": prompt, "settings": settings}


def assert_same(results, others):
    for first, second in zip(results, others, strict=True):
        for a, b in zip(first.placements, second.placements, strict=True):
            np.testing.assert_allclose(a.trace, b.trace, rtol=1e-4)
            assert a.tokens == b.tokens


@pytest.mark.slow
def test_after_warming_up_every_small_pass_replays_and_none_captures(
    plain_and_graphed, whole_graph_runner, monkeypatch
):
    (plain, graphed, recorders), run, passes = plain_and_graphed, ModelRunner.run, []

    def counted(runner, entries):
        before = recorders[0].captures, recorders[0].replays
        run(runner, entries)
        lines = [line for entry in entries for line in entry.batch_rows]
        most = sum(len(line.window or line.ids) + 1 for line in lines)
        small = most <= 768 and len(lines) <= 48
        passes.append((small, recorders[0].captures - before[0], recorders[0].replays - before[1]))

    wanted = list(route_many(plain, mixed(200, SAMPLERS[1:])))
    monkeypatch.setattr(ModelRunner, "run", counted)
    assert_same(route_many(graphed, mixed(200, SAMPLERS[1:]), token_budget=1000), wanted)
    assert [recorder.captures for recorder in recorders] == [len(whole_graph_runner)]
    assert {(captures, replays) for small, captures, replays in passes if small} == {(0, 1)}
    assert (False, 0, 0) in passes  # and the larger ones ran too, with no graph
    assert len(passes) > 50


def test_lone_routes_share_one_models_graphs_and_two_threads_do_not_mix(plain_and_graphed):
    plain, graphed, recorders = plain_and_graphed

    def work(model, query):
        return route(model, query["input"], **query["settings"])

    wanted = [work(plain, query) for query in mixed(8)]
    route(graphed, random_prompt(90, 8, 2), [], 8, sampler=SAMPLERS[1])  # the largest
    assert_same([work(graphed, query) for query in mixed(8)], wanted)
    (recorder,) = recorders
    assert recorder.captures == len(cuda_graphs.CAPTURE_SIZES)
    assert recorder.replays > len(cuda_graphs.CAPTURE_SIZES) + 8 * 4
    with ThreadPoolExecutor(2) as pool:
        assert_same(pool.map(work, [graphed] * 8, mixed(8)), wanted)
    assert graphed.forward.idle_kv_caches
    assert not copy.copy(graphed.forward).idle_kv_caches


@pytest.mark.parametrize("memory", ["free", "taken", "full"])
def test_a_later_call_keeps_the_graphs_if_it_gets_their_memory_again(memory, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "CAPTURE_SIZES", CAPTURE_SIZES[:2])
    with graphed_twins("llada", monkeypatch) as (plain, graphed, recorders):
        wanted, net = list(route_many(plain, mixed(2, SAMPLERS[1:]))), graphed.forward
        assert not plain.forward.idle_kv_caches
        assert_same(route_many(graphed, mixed(2, SAMPLERS[1:]), token_budget=400), wanted)
        storage = net.idle_kv_caches[0].tensor.untyped_storage()
        if memory == "taken":
            net.idle_kv_caches[0].released_address = 4096
        if memory == "full":
            storage.resize_ = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
        assert_same(route_many(graphed, mixed(2, SAMPLERS[1:]), token_budget=410), wanted)
        route(graphed, Prompt([1]), gen_length=2, sampler=SAMPLERS[1])
    assert [recorder.captures for recorder in recorders] == [2] * (1 + (memory != "free"))
    assert [kv_cache.tensor.untyped_storage().nbytes() for kv_cache in net.idle_kv_caches] == [0]


def test_no_two_living_ladders_share_a_stream(monkeypatch):
    class Graph:
        capture_begin = capture_end = replay = lambda *_, **__: None

    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock(CUDAGraph=Graph))
    cuda.Stream.side_effect = itertools.cycle([mock.Mock() for _ in range(32)])

    def graph_runner():
        replay, _ = CudaGraphRecorder().capture(lambda: 0, torch.device("cuda"))
        return replay, cuda.stream.call_args.args[0]

    living = [graph_runner()]
    assert living[0][1] not in [graph_runner()[1] for _ in range(40)]
    living += [graph_runner() for _ in range(31)]
    assert len({stream for _, stream in living}) == 32
    with pytest.raises(StreamsExhausted):
        graph_runner()


@pytest.mark.parametrize("branch", ["cpu", "cuda"])
def test_a_kv_cache_of_nans_changes_no_result(plain_and_graphed, branch, monkeypatch):
    model, lease, leases = plain_and_graphed[branch == "cuda"], KVCache.allocate, []

    def poisoned(kv_cache, rows, length):
        kv_cache.tensor[: kv_cache.scratch] = torch.nan
        for start in (taken := lease(kv_cache, rows, length)) or ():
            leases.append(start)
            for layer in range(model.forward.shape.layers):
                kv_cache.tensor[start + layer * kv_cache.capacity :][:length] = torch.nan
        return taken

    wanted = [
        route(plain_and_graphed[0], query["input"], **query["settings"]) for query in mixed(16)
    ]
    monkeypatch.setattr(KVCache, "allocate", poisoned)
    assert_same(route_many(model, mixed(16), token_budget=400), wanted)
    assert len(leases) > len(set(leases)) > 4


@pytest.mark.parametrize("fault", ["writes nothing", "keeps its first input"])
def test_a_replay_that_differs_is_an_error(plain_and_graphed, fault):
    class Broken:
        def capture(self, work, device):
            first, output = work(), work()
            return lambda: fault == "writes nothing" or output.copy_(first), output

    plain_and_graphed[1].forward.graphs = Broken
    with pytest.raises(RuntimeError, match="replay differs"):
        route(plain_and_graphed[1], Prompt([1]), gen_length=2)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, torch.AcceleratorError, StreamsExhausted])
def test_a_capture_that_runs_out_of_memory_or_streams_leaves_the_plain_pass(
    plain_and_graphed, kind
):
    class Full(StandIn):
        def capture(self, work, device):
            tries.append(1)
            # The second comes from outside the allocator.
            raise kind("" if kind is StreamsExhausted else "CUDA error: out of memory")

    tries, plain_and_graphed[1].forward.graphs = [], Full
    assert_same(*([route(model, Prompt([1]), gen_length=4)] for model in plain_and_graphed[:2]))
    assert len(tries) == 1


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError])
def test_no_garbage_is_collected_while_a_graph_is_captured(error, monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    graph, seen = cuda.CUDAGraph.return_value, []
    graph.capture_begin = graph.capture_end = lambda *_, **__: seen.append(gc.isenabled())
    with pytest.raises(error) if error else contextlib.nullcontext():
        CudaGraphRecorder().capture(mock.Mock(side_effect=[0, error]), torch.device("cuda"))
    assert (seen, gc.isenabled()) == ([False, False], True)


@pytest.mark.parametrize(("hip", "packs"), [(None, True), ("7.0", False)])
def test_rocm_gets_no_packed_attention(hip, packs, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    assert has_flash(mock.Mock(is_cuda=True, itemsize=2), 128) == packs


def test_only_a_lone_calls_kv_cache_grows_beyond_what_is_asked(plain_and_graphed):
    found = []
    for capacity in (0, 0, 180):
        runner = ModelRunner(plain_and_graphed[1])
        runner.allocate_slots(1, 100 + len(found), capacity)
        found.append(runner.capacity)
        runner.close(keep_kv_cache=True)
    assert found == [100, 150, 180]


class Calls(TorchDispatchMode):
    """Operator calls by name, and the copies between the host and the device."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace != "prim":
            self.names[func.overloadpacket.__name__] += 1
            tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
            devices = {x.device.type for x in tensors}
            if torch.is_tensor(result) and result.is_meta and "cpu" in devices:
                self.names["to the device"] += 1
        return result


@pytest.mark.parametrize("cache", [None, "nested"])
def test_on_the_cuda_branch_sixteen_queries_make_the_calls_of_one(family, cache, monkeypatch):
    """A meta tensor stands in for a CUDA one. It has no values, so a readback would raise."""
    monkeypatch.setattr(transformer, "has_flash", lambda like, _: like.is_meta)
    with torch.device("meta"):
        net = Transformer(shape_of(family)).bfloat16()
    model, counts = Model(mask_id=449, forward=net, device="meta", family=family), []
    for queries in (1, 16):
        engine, sampler = (
            EngineCore(model, Budget(10**4, 10**4)),
            Sampler(cache=cache, temperature=1),
        )
        for n in range(queries):
            settings = Options.read(gen_length=24, steps=4 + n, sampler=sampler)
            engine.add(routing(resolve(model, Prompt([1] * (3 + n), [[2] * 9]), (), settings)))
            if n % 8 == 0:  # so that they are at different steps, and whole rows meet windows
                engine.step()
        engine.admit()
        with Calls() as calls:
            engine.step()
        assert len(engine.running) == queries
        counts.append(calls.names)
    one, many = counts
    assert many.total() <= 1.2 * one.total()
    assert many["_flash_attention_forward"] == net.shape.layers
    assert many["index_copy_"] == 2 + (net.shape.layers if cache else 0)  # two are the pool's
    assert many["unmask_step"] == many["to the device"] == 1


@pytest.mark.parametrize(
    ("settings", "each_pass"),
    [
        (dict(sampler=Sampler(cache="block", block_length=4)), 0),
        (dict(sampler=Sampler(threshold=1, stop_early=True), search="best_first"), 1),
    ],
    ids=["fixed", "listening"],
)
def test_a_pass_reads_back_at_most_once(settings, each_pass, monkeypatch):
    engine, cpu, reads = EngineCore(tiny(), Budget(10**4, 10**4)), torch.Tensor.cpu, []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: reads.append(1) or cpu(x))
    requests = [
        resolve(tiny(), Prompt([n] * n, [[2]]), (), Options.read(gen_length=8, **settings))
        for n in range(1, 17)
    ]
    jobs = [engine.add(routing(request)) for request in requests]
    seen = []
    while not all(job.done for job in jobs):
        engine.step()
        seen.append(len(reads))
        reads.clear()
    assert seen == [each_pass] * (len(seen) - 1) + [1]
    assert all(job.result().winner.finished for job in jobs)


def test_on_a_gpu_the_default_budget_follows_free_memory(monkeypatch):
    with torch.device("meta"):
        model = Model(mask_id=0, forward=Transformer(LLADA_8B).bfloat16(), device="cuda")
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 15 * 2**30)
    queries = []
    for free in (64, 8):  # GiB beside the weights, on cards of 80 and 24
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, n=free: (n * 2**30, None))
        queries.append(Budget.of(model, None).tokens // (5 * 950))
    assert queries == [16, 2]


@gpu_backends
@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: str(sampler.cache))
def test_real_graphs_replay_and_change_no_token(name, sampler):
    graphed, plain = (random_model(TOY, "cuda", torch.bfloat16) for _ in range(2))
    plain.forward.graphs = None
    for length in (41, 40, 41):
        options = dict(gen_length=12, sampler=sampler, backend=name)
        first, second = (route(m, random_prompt(length, 12), **options) for m in (graphed, plain))
        assert [p.tokens for p in first.placements] == [p.tokens for p in second.placements]
    assert graphed.forward.idle_kv_caches[0].graph_runner is not None
    queries, ladders = [random_prompt(41, 12)], []
    for _ in range(2):
        (result,) = route_many(graphed, queries, token_budget=2**17, **options)
        assert [p.tokens for p in result.placements] == [p.tokens for p in first.placements]
        ladders.append(graphed.forward.idle_kv_caches[0].graph_runner)
    assert ladders[0] is ladders[1]
