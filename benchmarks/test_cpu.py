"""`make bench`. In each group's table, the figure in brackets is the ratio to the fastest."""

from functools import partial

import pytest
import torch

from benchmarks import workload
from benchmarks.plain import plain_route
from benchmarks.step import three_reductions
from dllm_fast import ops, route


def softmax_max(logits):
    return logits.float().softmax(-1).max(-1)


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def logits(request):
    noise = torch.randn(320, 126464, generator=torch.Generator().manual_seed(0))
    return (3 * noise).to(getattr(torch, request.param))


@pytest.mark.benchmark(min_rounds=20, warmup=True, warmup_iterations=3)
@pytest.mark.parametrize("method", ["ours", "eager", "compiled"])
def test_confidence(benchmark, logits, method):
    ids = torch.arange(logits.shape[-1], dtype=torch.float32)
    compiled = partial(torch.compile(three_reductions, dynamic=False), ids=ids)
    work = {"ours": ops.confidence, "eager": softmax_max, "compiled": compiled}[method]
    confidence, token = (x[:8] for x in work(logits))
    exact = logits[:8].double().softmax(-1).max(-1)
    assert token.equal(exact.indices)
    torch.testing.assert_close(confidence.double(), exact.values, rtol=1e-4, atol=0)
    benchmark.group = f"confidence of [320, 126464] {logits.dtype}"
    benchmark(work, logits)


@pytest.mark.benchmark(min_rounds=20, warmup=True, warmup_iterations=3)
def test_one_plain_read(benchmark, logits):
    benchmark.group = f"confidence of [320, 126464] {logits.dtype}"
    assert benchmark(logits.view(torch.float32).sum).isfinite()


def routes_on(shape):
    """Both ways to route, on random weights."""
    options = ["--model", shape, "--task", "toy", "--device", "cpu"]
    work = workload.load(workload.parser(None).parse_args(options))
    (prompt,), length, forward = work.prompts, work.gen_length, work.plain_forward()

    def ours():
        result = route(work.model, prompt, gen_length=length)
        return result.position, result.placements[result.position].tokens

    def algorithm_1():
        rows, counts = work.rows(prompt), work.counts(length)
        winner, decodes = plain_route(forward, rows, counts, "cpu", torch.float64)
        return winner, decodes[winner].tokens

    return {"ours": ours, "algorithm_1": algorithm_1}


@pytest.fixture(scope="module")
def routes():
    """On LLaDA's architecture at a sixteenth of its width. They agree."""
    found = routes_on("small")
    assert found["ours"]() == found["algorithm_1"]()
    return found


@pytest.mark.benchmark(group="4-shot route of 4 tokens in 40, LLaDA's architecture at width 256")
@pytest.mark.parametrize("method", ["ours", "algorithm_1"])
def test_route(benchmark, routes, method):
    benchmark.pedantic(routes[method], rounds=7)
