"""The ops: against the memory bandwidth and their rivals, and sampled against greedy.

`python -m benchmarks.step` prints the figures of this machine's GPU or, with none, of its CPU.
"""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.measure import Work, medians
from benchmarks.plain import plain_step
from benchmarks.stages import Figure
from dllm_fast import environment, ops
from dllm_fast.ops.backends import get_backend

LLADA_STEP = 5, 256, 126464
LLADA2_STEP = 4, 32, 157184
CPU_STEP = 5, 64, 126464
SWEPT_WARPS, SWEPT_SPLITS = (1, 2, 4, 8), (2, 4, 8)

# Each with the most times the greedy step that it should take.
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


def backends_on(device: str) -> list[str]:
    """Where nvcc exists the CUDA backend should have been built, so its absence is an error."""
    if device == "cpu":
        return ["cpu"]
    try:
        get_backend("cuda", torch.device(device))
    except ValueError:
        if shutil.which("nvcc"):
            raise
        return ["triton"]
    return ["triton", "cuda"]


def three_reductions(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`ops.confidence` in the fastest form that we have found for torch.compile.

    `ids` is the vocabulary's range in float32. A softmax and `max` compile to far slower code.
    """
    x = logits.float()
    peak = x.amax(-1, keepdim=True)
    mass = ((x - peak) * math.log2(math.e)).exp2().sum(-1)
    return 1 / mass, torch.where(x == peak, ids, math.inf).amin(-1).long()


def _lean_step(logits: Tensor, ids: Tensor, tokens: Tensor, masked: Tensor) -> Tensor:
    """The least that a step can do: one commit a row, and no rule about any id."""
    confidence, token = three_reductions(logits, ids)
    chosen = confidence.masked_fill(~masked, -1).argmax(-1, keepdim=True)
    tokens.scatter_(1, chosen, token.gather(1, chosen))
    return confidence


def _log_softmax_gather(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens)


def _two_reductions(logits: Tensor, tokens: Tensor) -> Tensor:
    """The same for torch.compile, which then stores no softmax."""
    x = logits.float()
    peak = x.amax(-1, keepdim=True)
    mass = ((x - peak) * math.log2(math.e)).exp2().sum(-1, keepdim=True)
    return logits.gather(-1, tokens) - peak - mass.log()


def _graphed(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


class Bench:
    """Normal bfloat16 logits of `shape`, one commit a row, every position masked."""

    def __init__(self, shape: Sequence[int], device: str, spread: float = 3) -> None:
        self.device, self.on_gpu, self.spread = device, device == "cuda", spread
        self.generator = torch.Generator(device).manual_seed(0)
        self.logits = self.normal(shape)
        self.tokens, self.when = torch.full((2, *shape[:2]), -1, device=device)
        self.trace = torch.empty(*shape[:2], device=device)
        size = 2**28 if self.on_gpu else self.logits.numel() // 2
        self.source, self.target = torch.ones(2, size, device=device)

    def normal(self, shape: Sequence[int]) -> Tensor:
        noise = torch.randn(*shape, device=self.device, generator=self.generator)
        return noise.mul_(self.spread).bfloat16()

    def one_likely_token(self) -> Tensor:
        """Return the logits with one token at each position raised to a p of 0.6 to 0.99."""
        rows, vocab = self.logits.shape[:2], self.logits.shape[2]
        options: dict[str, Any] = dict(device=self.device, generator=self.generator)
        odds = (0.6 + 0.39 * torch.rand(*rows, 1, **options)).logit()
        likely = self.logits.float().logsumexp(-1, keepdim=True) + odds
        return self.logits.scatter(
            -1, torch.randint(vocab, (*rows, 1), **options), likely.bfloat16()
        )

    def step(self, backend: str, **settings: Any) -> Work:
        settings |= dict(mask_id=self.logits.shape[2] - 128, trace=self.trace, seed=0)
        return partial(
            ops.unmask_step, self.logits, self.tokens, self.when, backend=backend, **settings
        )

    def _flush(self) -> None:
        # Reading leaves no dirty lines for the timed work to write back. It also keeps the GPU
        # busy while the host launches, so that the events time the kernels and not Python.
        self.when.fill_(-1)
        self.source.sum()

    def seconds(self, works: Mapping[str, Work], rounds: int | None = None) -> dict[str, float]:
        """Each with a cold cache."""
        return medians(works, self.device, rounds or (30 if self.on_gpu else 9), self._flush)

    def bandwidth(self) -> float:
        """Bytes a second: the better of a plain read and a copy."""
        seconds = self.seconds(
            {"read": self.target.sum, "copy": lambda: self.target.copy_(self.source)}
        )
        return self.source.nbytes * max(1 / seconds["read"], 2 / seconds["copy"])


def against_bandwidth(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    """Every order on every backend. The faster backend here should be the default."""
    bench, backends = Bench(shape, device), backends_on(device)
    bandwidth = bench.bandwidth()
    yield Figure("bandwidth, GB/s", bandwidth / 1e9)
    for backend in backends:
        orders = {name: bench.step(backend, order=name) for name in ("margin", "entropy")}
        works = {"confidence": bench.step(backend), **orders}
        # It has the step's scan, and a second launch that does next to nothing.
        works["ops.confidence"] = partial(ops.confidence, bench.logits, backend)
        works["32 commits"] = bench.step(backend, k=32)
        for name, seconds in bench.seconds(works).items():
            share = bench.logits.nbytes / seconds / bandwidth
            target = 0.9 if bench.on_gpu and name in ("confidence", *orders) else None
            yield Figure(f"{backend}, {name}, microseconds", 1e6 * seconds)
            yield Figure(f"{backend}, {name}, share of the bandwidth", share, at_least=target)


def sample_against_bandwidth(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    """`ops.sample`, greedy, and its time with the entropy over that of `ops.confidence`."""
    bench = Bench(shape, device)
    logits, bandwidth = bench.one_likely_token(), bench.bandwidth()
    for backend in backends_on(device):
        greedy = partial(ops.sample, logits, backend=backend)
        works = {"greedy": greedy, "entropy": partial(greedy, entropy=True)}
        works["confidence"] = partial(ops.confidence, logits, backend)
        seconds = bench.seconds(works, 30)
        share = logits.nbytes / seconds["greedy"] / bandwidth
        target = 0.85 if bench.on_gpu else None
        yield Figure(f"{backend}, greedy, share of the bandwidth", share, at_least=target)
        ratio = seconds["entropy"] / seconds["confidence"]
        name = f"{backend}, with the entropy, over ops.confidence"
        yield Figure(name, ratio, at_most=1.3, seconds=seconds["entropy"])


def against_rivals(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    bench = Bench(shape, device)
    logits, tokens, masked = bench.logits, bench.tokens, bench.when < 0
    ids = torch.arange(shape[2], dtype=torch.float32, device=device)
    compiled = torch.compile(_lean_step, fullgraph=True, dynamic=False)
    rivals: dict[str, tuple[Work, float]] = {
        "the official step": (partial(plain_step, logits, tokens, masked, 1), 4),
        "its float64 form": (partial(plain_step, logits, tokens, masked, 1, torch.float64), 15),
        "torch.compile": (partial(compiled, logits, ids, tokens, masked), 1.2),
    }
    ours = {backend: bench.step(backend) for backend in backends_on(device)}
    seconds = bench.seconds(ours | {name: work for name, (work, _) in rivals.items()})
    for backend in ours:
        for name, (_, target) in rivals.items():
            speedup = seconds[name] / seconds[backend]
            yield Figure(f"{backend}, speed-up over {name}", speedup, at_least=target)


def against_log_softmax(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    """`ops.log_probability` of four tokens a row."""
    bench = Bench(shape, device)
    tokens = torch.randint(shape[2], (*shape[:2], 4), device=device, generator=bench.generator)
    rivals = {
        "log_softmax and gather": _log_softmax_gather,
        "torch.compile": torch.compile(_two_reductions, fullgraph=True, dynamic=False),
    }
    ours = {name: partial(ops.log_probability, backend=name) for name in backends_on(device)}
    works = {name: partial(work, bench.logits, tokens) for name, work in (ours | rivals).items()}
    exact = bench.logits[0].double().log_softmax(-1).gather(-1, tokens[0])
    for work in works.values():
        torch.testing.assert_close(work()[0].double(), exact, rtol=1e-4, atol=0)
    seconds = bench.seconds(works)
    for backend in ours:
        yield Figure(f"{backend}, microseconds", 1e6 * seconds[backend])
        for name in rivals:
            yield Figure(f"{backend}, speed-up over {name}", seconds[name] / seconds[backend])


def latency(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    """A small step, where the launches are all the cost. On a GPU it is a CUDA graph's."""
    bench = Bench(shape, device)
    works = {backend: bench.step(backend) for backend in backends_on(device)}
    if bench.on_gpu:
        works = {backend: _graphed(work) for backend, work in works.items()}
    for backend, seconds in bench.seconds(works).items():
        target = 20 if bench.on_gpu else None
        yield Figure(f"{backend}, microseconds", 1e6 * seconds, at_most=target)


def against_greedy(device: str, shape: Sequence[int], spread: float = 3) -> Iterator[Figure]:
    """No row is so sure of a token that top-p could skip its search, as most real ones are."""
    bench = Bench(shape, device, spread)
    unconditional = bench.logits + bench.normal(shape) / 3
    for backend in backends_on(device):
        works = {"greedy": bench.step(backend)}
        for name, (settings, _) in SAMPLERS.items():
            works[name] = bench.step(backend, unconditional=unconditional, **settings)
        seconds = bench.seconds(works)
        yield Figure(f"{backend}, greedy, microseconds", 1e6 * seconds["greedy"])
        for name, (_, target) in SAMPLERS.items():
            ratio = seconds[name] / seconds["greedy"]
            yield Figure(f"{backend}, {name}, over greedy", ratio, at_most=target)


def sweep(device: str, shape: Sequence[int]) -> Iterator[Figure]:
    """The Triton scan's settings. The best of them belongs in `triton_ops.ScanSettings`."""
    from dllm_fast.ops import triton_ops

    bench = Bench(shape, device)

    def step_with(settings: triton_ops.ScanSettings, order: str) -> None:
        with mock.patch.object(triton_ops, "SCAN", settings):
            bench.step("triton", order=order)()

    grid = [triton_ops.ScanSettings(w, s) for w in SWEPT_WARPS for s in SWEPT_SPLITS]
    for order in ("confidence", "entropy"):
        works = {str(settings): partial(step_with, settings, order) for settings in grid}
        if "cuda" in backends_on(device):
            works["the CUDA backend"] = bench.step("cuda", order=order)
        seconds = bench.seconds(works, 15)
        for name, value in seconds.items():
            yield Figure(f"{order}, {name}, microseconds", 1e6 * value)
        yield Figure(f"{order}, the fastest", min(seconds, key=seconds.__getitem__))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = LLADA_STEP if device == "cuda" else CPU_STEP
    for spread in (3, 1):
        print(f"{list(shape)} bfloat16, deviation {spread}, on {environment.device_name(device)}")
        for figure in against_greedy(device, shape, spread):
            print(f"  {figure}", flush=True)
    print("log_probability", *against_log_softmax(device, shape), sep="\n  ")


if __name__ == "__main__":
    main()
