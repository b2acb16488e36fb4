"""An example with masks in place of its outputs, however it is worded and tokenized."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import eq

from dllm_fast.models.tokens import Ids


def shared_start(first: Ids, second: Ids) -> int:
    """How many tokens they start with in common."""
    return sum(takewhile(bool, map(eq, first, second)))


def without_outputs(ids_of: Callable[..., Ids], example: Sequence[str], mask_id: int) -> Ids:
    """`ids_of(input, *outputs)`, masked wherever another output would change it."""
    ids = ids_of(*example)
    masked = list(ids)
    for i, output in enumerate(example[1:], 1):
        # A digit may take no space before it, where a letter does.
        kind = "123" if output[:1].isdigit() else "xyz"
        unlike = next(c for c in kind if c not in (output[:1] + output[-1:]).lower())
        other = ids_of(*example[:i], unlike, *example[i + 1 :])
        start = shared_start(ids, other)
        stop = len(ids) - shared_start(ids[start:][::-1], other[start:][::-1])
        masked[start:stop] = [mask_id] * (stop - start)
    return tuple(masked)
