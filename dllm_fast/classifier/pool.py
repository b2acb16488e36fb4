"""Checks a pool of labelled texts, picks its examples, and deals the other rows into folds."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_fast.checks import check_int
from dllm_fast.formats.rows import Input, Pairs, texts_of
from dllm_fast.models.forward.packed_batch import Ints
from dllm_fast.prompts.prompt import read_input
from dllm_fast.prompts.wording import check_columns, is_empty
from dllm_fast.tasks.classes import covering
from dllm_fast.tasks.task import permutation

MOST_CLASSES = 1000
_FEWEST_SHOTS, _MOST_SHOTS = 4, 32


def read_texts(texts: Iterable[Any], template: str) -> list[Input]:
    """Return each text, or each row of a table with the columns that the template names."""
    if hasattr(texts, "columns"):  # iterating over a DataFrame would give its columns' names
        texts = texts.to_dict("records")  # type: ignore[attr-defined]
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise ValueError(f"texts must be a list of texts, got {type(texts).__name__}")
    inputs = {f"text {i}": read_input(f"text {i}", x, template) for i, x in enumerate(texts)}
    check_columns(inputs)
    for name, given in inputs.items():
        if is_empty(given):
            raise ValueError(f"{name} is empty, so its label would be a guess; fill or drop it")
    return list(inputs.values())


def read_labels(labels: Iterable[Any], count: int) -> tuple[NDArray[Any], Ints]:
    """Return the sorted classes, and the index of each label among them."""
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Iterable):
        raise ValueError(f"labels must be a list of labels, got {type(labels).__name__}")
    values = [x.item() if isinstance(x, np.generic) else x for x in labels]
    if len(values) != count or not count:
        raise ValueError(
            f"each text needs one label, got {count:,} texts and {len(values):,} labels"
        )
    for i, value in enumerate(values):
        is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
        if not (value.strip() if isinstance(value, str) else is_whole):
            raise ValueError(f"label {i} must be text or a whole number, got {value!r:.80}")
        if isinstance(value, str) != isinstance(values[0], str):
            raise ValueError(f"labels mix text and numbers: {values[0]!r:.40} and {value!r:.40}")
    classes, targets = np.unique(values, return_inverse=True)
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"the labels have {len(classes):,} classes, and the limit is {MOST_CLASSES:,}; check "
            "that they are labels, and not free answers"
        )
    return classes, targets


class Split(NamedTuple):
    """A pool's examples, and the rows from which the readout learns."""

    examples: Pairs
    rows: list[int]  # indices into the pool, shuffled
    folds: Ints  # of each of those rows


def split_pool(
    pairs: Pairs, shots: int | None, seed: int, folds: int, fits: Callable[[Pairs], bool]
) -> Split:
    """Pick examples that cover the classes, and deal the other rows evenly into `folds`.

    By default there is an example of each class, and fewer if they don't all pass `fits`. An
    example would see its own label, so the readout learns from it only if its class has no other
    row.
    """
    order = permutation(len(pairs), f"classifier/{seed}")
    keys = [tuple(texts_of(given).values()) for given, _ in pairs]
    labels = [label for _, label in pairs]
    candidates = _short_rows_first([*{keys[i]: i for i in order}.values()], keys, labels)

    def draw(count: int) -> list[int]:
        return [candidates[i] for i in covering([labels[i] for i in candidates], {*labels}, count)]

    if shots is None:
        classes = len({*labels})
        shots = min(max(classes, min(_FEWEST_SHOTS, len(candidates) // 4)), _MOST_SHOTS)
        while shots and not fits([pairs[i] for i in draw(shots)]):
            shots -= 1
    else:
        check_int(f"with {len(candidates):,} distinct texts, shots", shots, 0, len(candidates))
    drawn = draw(shots)

    shown = {keys[i] for i in drawn}
    taught = {labels[i] for i in order if keys[i] not in shown}
    rows = [i for i in order if keys[i] not in shown or labels[i] not in taught]
    # Copies of a text share a fold, or the readout would be tested on rows that it has seen.
    by_class = dict.fromkeys(keys[i] for i in sorted(rows, key=labels.__getitem__))
    fold_of = {key: rank % folds for rank, key in enumerate(by_class)}
    return Split([pairs[i] for i in drawn], rows, np.array([fold_of[keys[i]] for i in rows]))


def _short_rows_first(
    rows: Sequence[int], keys: Sequence[tuple[str, ...]], labels: Sequence[str]
) -> list[int]:
    """Order rows as candidates for examples, which every pass attends to.

    The shorter half goes first, and a class's only row goes last.
    """
    lengths = {i: sum(map(len, keys[i])) for i in rows}
    median, sizes = np.median([*lengths.values()]), Counter(labels[i] for i in rows)
    return sorted(rows, key=lambda i: (sizes[labels[i]] == 1, lengths[i] > median))
