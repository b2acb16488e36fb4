"""Notice examples that leave out a class, which a model will then seldom answer."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from dllm_fast.formats.rows import listing

_MOST_CLASSES = 20
_ROWS_A_CLASS = 2  # on average, or the outputs are answers and not labels


def warn_of_missing_classes(
    drawn: Sequence[tuple[str, str]],
    pool: Iterable[tuple[str, str]],
    choices: Sequence[str] | None = None,
) -> None:
    """The classes are the `choices` or else, if they are few and recur, the outputs of `pool`."""
    counts = Counter(output for _, output in pool)
    labels = len(counts) <= _MOST_CLASSES and counts.total() >= _ROWS_A_CLASS * len(counts)
    classes = list(choices or (counts if labels else ()))
    shown = {output for _, output in drawn}
    if drawn and (absent := [name for name in classes if name not in shown]):
        warnings.warn(
            f"the {len(drawn):,} examples miss {len(absent):,} of the {len(classes):,} classes "
            f"({listing(absent)}), which the model may then seldom answer; use more shots, another "
            "seed, or examples of your own",
            stacklevel=1,
        )
