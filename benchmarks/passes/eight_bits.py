"""Passes and routes in eight bits on a GPU, against bfloat16 on the same random weights."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import medians
from benchmarks.passes.floors import PLACEMENTS, Pass, as_works
from benchmarks.routing.long_answer import PLAIN, Queries
from benchmarks.shapes import SHAPES, random_model

_ONE_PRODUCT = 0.06  # rounding both sides to FP8's three bits gives about 0.04
# The most time that one block, a whole pass and a prefilled route should take over their baselines.
_TARGETS = {"w8a8": (0.75, None, None), "fp8": (0.75, 1 / 1.4, 0.33), "int8": (None, None, None)}


def _deviation(nets: list[Any], queries: Queries, kind: str, device: str) -> Figure:
    """Return how far the second net's logits are from the first's, or raise if it is wrong."""
    for rows in (32, 2 * queries.tokens):  # of unequal sizes, so that a misplaced scale shows
        sizes = torch.linspace(0.2, 5, rows, device=device)[:, None]
        x = (torch.randn(rows, nets[0].shape.width, device=device) * sizes).bfloat16()
        exact, found = (net.blocks[0].qkv(x).float() for net in nets)
        if not (error := float((found - exact).norm() / exact.norm())) < _ONE_PRODUCT:
            raise RuntimeError(f"a product of {rows} rows in {kind} is off by {error:.3g}")
    ids = torch.arange(queries.tokens, device=device).repeat(2, 1) % 400
    exact, found = (net(ids, ids[:, : queries.length]).float() for net in nets)
    if not (error := float((found - exact).norm() / exact.norm())) < 1:
        raise RuntimeError(f"the logits in {kind} are off by {error:.3g}")
    return Figure(f"the deviation of the logits in {kind}", error, baseline="bfloat16")


def measure(
    device: str, kind: str, shape: str = "llada-8b", task: str = "gsm8k"
) -> Iterator[Figure]:
    plain, rounded = (random_model(SHAPES[shape], device, torch.bfloat16, x) for x in (None, kind))
    queries, (*pass_targets, route_target) = Queries.of(task), _TARGETS[kind]
    yield _deviation([plain.forward, rounded.forward], queries, kind, device)
    tokens, block = queries.tokens, queries.block
    passes = {
        "one block of five placements": Pass(PLACEMENTS, tokens, block, block),
        "a whole pass of five placements": Pass(PLACEMENTS, tokens, tokens, queries.length),
    }
    theirs, ours = as_works(plain, passes), as_works(rounded, passes)
    for name, target in zip(passes, pass_targets, strict=True):
        works = {f"{name}, {kind}": ours[name], "bfloat16": theirs[name]}
        yield time_ratio(medians(works, device, 10), *works, at_most=target)
    ways = queries.fast(rounded, f"fast in {kind}")
    seconds = queries.seconds(ways | {PLAIN: queries.plain(plain)}, device)
    for name, target in zip(ways, (None, route_target), strict=True):
        yield time_ratio(seconds, name, PLAIN, at_most=target)
