"""Tells whether a pool's outputs are classes, and draws examples that cover those classes."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

_MOST_CLASSES = 20
_ROWS_A_CLASS = 2  # outputs that recur less often on average are answers, and not labels


def classes_among(outputs: Iterable[str], choices: Sequence[str] | None = None) -> list[str]:
    """Return the `choices`, or else the distinct `outputs` if those are few and recur."""
    counts = Counter(outputs)
    are_labels = len(counts) <= _MOST_CLASSES and counts.total() >= _ROWS_A_CLASS * len(counts)
    return list(choices or (counts if are_labels else ()))


def covering(outputs: Sequence[Hashable], classes: Collection[Hashable], count: int) -> list[int]:
    """Return the indices of `count` rows, in rising order, that show as many classes as they can.

    The first row of each class goes before any other row, so a larger count only adds rows.

    >>> covering("aaabac", "abc", 4)
    [0, 1, 3, 5]
    """
    first = {output: i for i, output in reversed(list(enumerate(outputs)))}
    leading = {first[name] for name in classes if name in first}
    return sorted(sorted(range(len(outputs)), key=lambda i: i not in leading)[:count])
