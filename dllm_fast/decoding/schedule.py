"""Unmasking schedules: how many tokens each step commits, and which steps need a pass."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dllm_fast.checks import check_int
from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.models.model import FAMILIES
from dllm_fast.ops.step import MAX_LENGTH

MAX_STEPS = 4 * MAX_LENGTH


@dataclass(frozen=True)
class Pass:
    step: int
    commits: int
    draw: int | None = None  # the step that seeds its draws, if that is another


def _llada_counts(masks: int, steps: int) -> list[int]:
    return [masks // steps + (step < masks % steps) for step in range(steps)]


def _dream_counts(masks: int, steps: int) -> list[int]:
    # In float32, as Dream computes it: the rounding decides which steps commit nothing.
    # `time` has the bits of torch.linspace(1, 1e-3, steps + 1), which works inwards from both ends.
    end, i = np.float32(1e-3), np.arange(steps + 1)
    stride = float((end - np.float32(1)) / np.float32(steps))
    time = np.where(i < (steps + 1) // 2, 1 + stride * i, float(end) - stride * (steps - i))
    time, counts = time.astype(np.float32), []
    for share in 1 - time[1:-1] / time[:-2]:
        counts.append(int(np.float32(masks) * share))
        masks -= counts[-1]
    return [*counts, masks]


SCHEDULES = {"even": _llada_counts, "timed": _dream_counts}


def commit_counts(family: str, length: int, steps: int, block_length: int | None) -> list[int]:
    """Tokens committed at each step. Blocks share the steps by length, at least one each."""
    size = min(block_length or length, length)
    blocks = [min(size, length - start) for start in range(0, length, size)]
    if steps < len(blocks):
        raise ValueError(
            f"{steps} steps can't fill {len(blocks)} blocks (gen_length {length}, block_length "
            f"{size}); raise steps to at least {len(blocks)} or lengthen the blocks"
        )
    shares = [max(1, steps * block // length) for block in blocks]
    by_need = sorted(range(len(blocks)), key=lambda i: shares[i] * length - steps * blocks[i])
    for i in by_need[: steps - sum(shares)]:
        shares[i] += 1
    within = SCHEDULES[FAMILIES[family].schedule]
    return [k for block, share in zip(blocks, shares, strict=True) for k in within(block, share)]


def resolve_length(gen_length: Length) -> Length:
    if isinstance(gen_length, str):
        if gen_length != "auto":
            raise ValueError(f'gen_length must be an integer or "auto", got {gen_length!r:.80}')
        return gen_length
    check_int("gen_length", gen_length, 1, MAX_LENGTH)
    return int(gen_length)


def resolve_steps(gen_length: Length, steps: int | None, sampler: Sampler) -> int | None:
    """None, for an automatic length, is a step for each position."""
    each = None if gen_length == "auto" else gen_length
    if steps is None:
        return each
    check_int("steps", steps, 1, MAX_STEPS)
    if sampler.threshold is not None and steps != gen_length:
        warnings.warn(f"steps={steps} has no effect under a threshold", stacklevel=2)
        return each
    return int(steps)


def plan_passes(family: str, length: int, steps: int, sampler: Sampler) -> Sequence[Pass]:
    """The passes of a decode, the final scoring pass included; under a threshold, at most these.

    A step that commits nothing has the same input as the next, so the next one's pass serves both.
    """
    return _plan(family, length, steps, sampler.block_length, sampler.threshold is None)


@functools.lru_cache(maxsize=32)  # so that waiting requests share one
def _plan(
    family: str, length: int, steps: int, block_length: int | None, scheduled: bool
) -> tuple[Pass, ...]:
    counts = commit_counts(family, length, steps, block_length) if scheduled else [1] * length
    return (*(Pass(step, k) for step, k in enumerate(counts) if k), Pass(len(counts), 0))


def plan_constrained(free: Sequence[Pass], length: int) -> list[Pass]:
    """At most these passes, where a grammar may hold each of them to one token.

    They offer as many tokens as the `free` ones, and draw as those do; the last of those repeats.
    """
    *busy, last = free[:-1]
    more = (Pass(last.step + i, last.commits) for i in range(length - len(busy)))
    passes = [Pass(i, each.commits, each.step) for i, each in enumerate([*busy, *more])]
    return [*passes, Pass(length, 0)]
