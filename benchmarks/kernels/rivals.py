"""The ops against the same work in eager torch and under torch.compile."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.figures import Figure, speedup
from benchmarks.kernels.bench import CPU_STEP, Bench, backends_on
from benchmarks.measure import Work
from benchmarks.plain import plain_step
from dllm_fast import ops


def _lean_step(logits: Tensor, ids: Tensor, tokens: Tensor, masked: Tensor) -> Tensor:
    """The least that a step can do, in the fastest form that we have found for torch.compile.

    It commits one token a row, with no rule about any id. `ids` is the vocabulary's range in
    float32. A softmax and `max` compile to far slower code than these three reductions.
    """
    x = logits.float()
    peak = x.amax(-1, keepdim=True)
    confidence = 1 / ((x - peak) * math.log2(math.e)).exp2().sum(-1)
    token = torch.where(x == peak, ids, math.inf).amin(-1).long()
    chosen = confidence.masked_fill(~masked, -1).argmax(-1, keepdim=True)
    tokens.scatter_(1, chosen, token.gather(1, chosen))
    return confidence


def _log_softmax_gather(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens)


def _two_reductions(logits: Tensor, tokens: Tensor) -> Tensor:
    """The tokens' log-probabilities in a form for which torch.compile stores no softmax."""
    x = logits.float()
    peak = x.amax(-1, keepdim=True)
    mass = ((x - peak) * math.log2(math.e)).exp2().sum(-1, keepdim=True)
    return logits.gather(-1, tokens) - peak - mass.log()


def _step(bench: Bench) -> Iterator[Figure]:
    logits, tokens, masked = bench.logits, bench.tokens, bench.when < 0
    ids = torch.arange(logits.shape[2], dtype=torch.float32, device=bench.device)
    compiled = torch.compile(_lean_step, fullgraph=True, dynamic=False)
    official = partial(plain_step, logits, tokens, masked, 1)
    rivals: dict[str, tuple[Work, float]] = {  # each with the speed-up that we should reach
        "torch.compile": (partial(compiled, logits, ids, tokens, masked), 1.2),
        "the official step": (official, 4),
        "the official step in float64": (partial(official, torch.float64), 15),
    }
    ours = {f"unmask_step, {name}": bench.step(name) for name in backends_on(bench.device)}
    exact = logits[0].double().softmax(-1).amax(-1)
    for work in (*ours.values(), rivals["torch.compile"][0]):
        torch.testing.assert_close(work()[0].double(), exact, rtol=1e-4, atol=0)
    seconds = bench.seconds(ours | {name: work for name, (work, _) in rivals.items()})
    for name in ours:
        for rival, (_, target) in rivals.items():
            yield speedup(seconds, name, rival, at_least=target)


def _log_probability(bench: Bench) -> Iterator[Figure]:
    """Time the log-probabilities of four tokens at each position."""
    logits, device = bench.logits, bench.device
    size = *logits.shape[:2], 4
    tokens = torch.randint(logits.shape[2], size, device=device, generator=bench.generator)
    rivals = {
        "torch.compile": torch.compile(_two_reductions, fullgraph=True, dynamic=False),
        "log_softmax and gather": _log_softmax_gather,
    }
    ours = {
        f"log_probability, {name}": partial(ops.log_probability, backend=name)
        for name in backends_on(device)
    }
    works = {name: partial(work, logits, tokens) for name, work in (ours | rivals).items()}
    exact = logits[0].double().log_softmax(-1).gather(-1, tokens[0])
    for work in works.values():
        torch.testing.assert_close(work()[0].double(), exact, rtol=1e-4, atol=0)
    seconds = bench.seconds(works)
    for name in ours:
        for rival in rivals:
            yield speedup(seconds, name, rival)


def measure(device: str, logits: Sequence[int] = CPU_STEP) -> Iterator[Figure]:
    bench = Bench(logits, device)
    yield from _step(bench)
    yield from _log_probability(bench)
