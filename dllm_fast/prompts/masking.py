"""Masks the outputs of an example, however the example is worded and tokenized."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from dllm_fast.models.tokens import Ids


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))


def shared_end(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common suffix."""
    return shared_start(first[::-1], second[::-1])


def ends_with(ids: Sequence[int], ending: Sequence[int]) -> bool:
    return shared_end(ids, ending) == len(ending)


def without_outputs(ids_of: Callable[..., Ids], example: Sequence[Any], mask_id: int) -> Ids:
    """Return `ids_of(input, *outputs)`, with a mask wherever another output would change an id."""
    ids = ids_of(*example)
    masked = list(ids)
    for i, output in enumerate(example[1:], 1):
        # A digit may take no space before it, where a letter does.
        kind = "123" if output[:1].isdigit() else "xyz"
        unlike = next(c for c in kind if c not in (output[:1] + output[-1:]).lower())
        other = ids_of(*example[:i], unlike, *example[i + 1 :])
        start = shared_start(ids, other)
        stop = len(ids) - shared_end(ids[start:], other[start:])
        masked[start:stop] = [mask_id] * (stop - start)
    return tuple(masked)
