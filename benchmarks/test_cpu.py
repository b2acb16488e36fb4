"""`make bench`. In each group's table, the figure in brackets is the ratio to the fastest."""

import pytest
import torch

from benchmarks import workload
from benchmarks.plain import plain_route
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
    compiled = torch.compile(softmax_max, dynamic=False)
    work = {"ours": ops.confidence, "eager": softmax_max, "compiled": compiled}[method]
    assert work(logits)[1].equal(logits.argmax(-1))
    benchmark.group = f"confidence of [320, 126464] {logits.dtype}"
    benchmark(work, logits)


@pytest.mark.benchmark(min_rounds=20, warmup=True, warmup_iterations=3)
def test_one_plain_read(benchmark, logits):
    benchmark.group = f"confidence of [320, 126464] {logits.dtype}"
    assert benchmark(logits.view(torch.float32).sum).isfinite()


@pytest.fixture(scope="module")
def countdown():
    options = ["--model", "answerdotai/ModernBERT-base", "--gen-length", "4", "--device", "cpu"]
    return workload.load(workload.parser(None).parse_args(options))


@pytest.mark.benchmark(group="4-shot route, ModernBERT-base, 4 tokens, Countdown")
@pytest.mark.parametrize("method", ["ours", "algorithm_1"])
def test_route(benchmark, countdown, method):
    (prompt,), forward = countdown.prompts, countdown.plain_forward()
    rows, counts = countdown.rows(prompt), countdown.counts(4)
    works = {
        "ours": lambda: route(countdown.model, prompt, gen_length=4).position,
        "algorithm_1": lambda: plain_route(forward, rows, counts, "cpu", torch.float64)[0],
    }
    assert benchmark.pedantic(works[method], rounds=7, warmup_rounds=1) == works["ours"]()
