"""Unmasking schedules: how many tokens each step commits, and which steps need a pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dllm_fast.checks import SettingError
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.model import FAMILIES
from dllm_fast.ops.step import MAX_LENGTH

MAX_STEPS = 4 * MAX_LENGTH


@dataclass(frozen=True)
class ScheduledStep:
    """A step that takes a forward pass, and the number of tokens that it commits."""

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
    """Return the tokens that each step commits. Blocks share the steps by their lengths."""
    size = min(block_length or length, length)
    blocks = [min(size, length - start) for start in range(0, length, size)]
    if steps < len(blocks):
        raise SettingError(
            "steps",
            f"{steps} steps can't fill {len(blocks)} blocks (gen_length {length}, block_length "
            f"{size}); raise steps to at least {len(blocks)} or lengthen the blocks",
        )
    shares = [max(1, steps * block // length) for block in blocks]
    by_need = sorted(range(len(blocks)), key=lambda i: shares[i] * length - steps * blocks[i])
    for i in by_need[: steps - sum(shares)]:
        shares[i] += 1
    within = SCHEDULES[FAMILIES[family].schedule]
    return [k for block, share in zip(blocks, shares, strict=True) for k in within(block, share)]


def make_schedule(
    family: str, length: int, steps: int, sampler: Sampler
) -> Sequence[ScheduledStep]:
    """Return a decode's passes, with the final one that only scores. A threshold may take fewer.

    A step that commits nothing has the same input as the next, so the next one's pass serves both.
    """
    return _schedule(family, length, steps, sampler.block_length, sampler.threshold is None)


@functools.lru_cache(maxsize=32)  # so that waiting requests share one
def _schedule(
    family: str, length: int, steps: int, block_length: int | None, scheduled: bool
) -> tuple[ScheduledStep, ...]:
    counts = commit_counts(family, length, steps, block_length) if scheduled else [1] * length
    return (
        *(ScheduledStep(step, k) for step, k in enumerate(counts) if k),
        ScheduledStep(len(counts), 0),
    )


def constrained_schedule(free: Sequence[ScheduledStep], length: int) -> list[ScheduledStep]:
    """Return the longest schedule under a grammar, which may hold each pass to one token.

    Its passes offer as many tokens as those of the `free` schedule, and make the same draws. The
    last free pass is repeated as often as needed.
    """
    *busy, last = free[:-1]
    more = (ScheduledStep(last.step + i, last.commits) for i in range(length - len(busy)))
    passes = [ScheduledStep(i, each.commits, each.step) for i, each in enumerate([*busy, *more])]
    return [*passes, ScheduledStep(length, 0)]
