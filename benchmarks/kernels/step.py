"""The fused step: against the reference, against the memory bandwidth, and in each setting."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks.figures import Figure, time_ratio
from benchmarks.kernels.bench import CPU_STEP, LLADA2_STEP, Bench, backends_on
from dllm_fast import ops
from dllm_fast.ops.selfcheck import find_fault

SWEPT_WARPS, SWEPT_SPLITS = (1, 2, 4, 8), (2, 4, 8)

# Each setting has a target: the most times the greedy step's time that it should take.
SAMPLERS: dict[str, tuple[dict[str, Any], float | None]] = {
    "temperature 1": (dict(temperature=1.0), 3),
    "temperature 0.7": (dict(temperature=0.7), 3),
    "top-p 0.95 by entropy": (dict(top_p=0.95, order="entropy"), 8),
    "top-p 0.95 at 0.2": (dict(top_p=0.95, temperature=0.2, rank_tempered=True), 8),
    "top-p 0.95 at 0.8": (dict(top_p=0.95, temperature=0.8), 8),
    "top-k 50": (dict(top_k=50), 8),
    "guidance": (dict(guidance=1.0), 3),
    "random order": (dict(order="random"), None),
    "top-p 0.95 in blocks of 8": (dict(top_p=0.95, order="entropy", block_length=8), None),
}


def smoke(device: str) -> Iterator[Figure]:
    for backend in backends_on(device):
        if fault := find_fault(backend, torch.device(device)):
            raise RuntimeError(f"backend {backend!r} is wrong: {fault}")
        yield Figure(f"the {backend} backend", "agrees", baseline="the reference")


def _share(name: str, bench: Bench, seconds: float, bandwidth: float, target: int | None) -> Figure:
    """Return how much of the bandwidth one read of the logits uses. Only a GPU has a target."""
    share = 100 * bench.logits.nbytes / seconds / bandwidth
    baseline = f"the measured bandwidth, {bandwidth / 1e9:,.0f} GB/s"
    return Figure(name, share, "%", baseline, seconds, at_least=target if bench.on_gpu else None)


def against_bandwidth(
    device: str, logits: Sequence[int] = CPU_STEP, block_logits: Sequence[int] = LLADA2_STEP
) -> Iterator[Figure]:
    """Time every order on every backend. The faster backend here should be the default."""
    bench = Bench(logits, device)
    bandwidth = bench.bandwidth()
    for backend in backends_on(device):
        orders = {
            f"a step by {order}": bench.step(backend, order=order)
            for order in ("confidence", "margin", "entropy")
        }
        others = {
            "a step of 32 commits": bench.step(backend, k=32),
            # This has the step's scan, and a second launch that does next to nothing.
            "ops.confidence": partial(ops.confidence, bench.logits, backend),
        }
        for name, seconds in bench.seconds(orders | others).items():
            target = 90 if name in orders else None
            yield _share(f"{name}, {backend}", bench, seconds, bandwidth, target)
    yield from _sample(Bench(block_logits, device))


def _sample(bench: Bench) -> Iterator[Figure]:
    logits, bandwidth = bench.one_likely_token(), bench.bandwidth()
    for backend in backends_on(bench.device):
        plain, entropy = f"ops.sample, {backend}", f"ops.sample with the entropy, {backend}"
        greedy = partial(ops.sample, logits, backend=backend)
        works = {plain: greedy, entropy: partial(greedy, entropy=True)}
        works["ops.confidence"] = partial(ops.confidence, logits, backend)
        seconds = bench.seconds(works, 30)
        yield _share(plain, bench, seconds[plain], bandwidth, 85)
        yield time_ratio(seconds, entropy, "ops.confidence", at_most=1.3)


def against_greedy(device: str, logits: Sequence[int] = CPU_STEP) -> Iterator[Figure]:
    """Time each setting on rows that are too unsure for top-p to skip its search.

    With a deviation of 1, top-p 0.95 keeps about three quarters of the vocabulary.
    """
    for spread in (3, 1):
        bench = Bench(logits, device, spread)
        unconditional = bench.logits + bench.normal(logits) / 3
        for backend in backends_on(device):
            works, targets = {"the greedy step": bench.step(backend)}, {}
            for name, (settings, target) in SAMPLERS.items():
                label = f"{name}, deviation {spread}, {backend}"
                works[label] = bench.step(backend, unconditional=unconditional, **settings)
                targets[label] = target if spread == 3 else None
            seconds = bench.seconds(works)
            for label, target in targets.items():
                yield time_ratio(seconds, label, "the greedy step", at_most=target)


def sweep(device: str, logits: Sequence[int]) -> Iterator[Figure]:
    """Time the Triton scan's settings. The best of them belongs in `triton_ops.ScanSettings`."""
    from dllm_fast.ops import triton_ops

    bench = Bench(logits, device)

    def step_with(settings: triton_ops.ScanSettings, order: str) -> None:
        with mock.patch.object(triton_ops, "SCAN", settings):
            bench.step("triton", order=order)()

    grid = [triton_ops.ScanSettings(w, s) for w in SWEPT_WARPS for s in SWEPT_SPLITS]
    for order in ("confidence", "entropy"):
        works = {f"{order}, {settings}": partial(step_with, settings, order) for settings in grid}
        if "cuda" in backends_on(device):
            works[f"{order}, the CUDA backend"] = bench.step("cuda", order=order)
        seconds = bench.seconds(works, 15)
        fastest = min(seconds, key=seconds.__getitem__)
        for name in seconds:
            yield time_ratio(seconds, name, fastest)
