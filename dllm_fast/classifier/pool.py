"""Checks a pool of labelled texts, picks its examples, and deals its rows into folds."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_fast.checks import check_int
from dllm_fast.classifier.readout import FOLDS, NEVER_HELD
from dllm_fast.formats.rows import Input, Pairs, texts_of
from dllm_fast.models.forward.packed_batch import Ints
from dllm_fast.prompts.prompt import read_input
from dllm_fast.prompts.wording import check_columns, is_empty
from dllm_fast.tasks.classes import covering
from dllm_fast.tasks.task import permutation

MOST_CLASSES = 1000
_FEWEST_SHOTS, _MOST_SHOTS = 4, 32


def _flattened(values: Any) -> Any:
    """Return the cells of a table or an array that has one column, and anything else as it is."""
    is_column = getattr(values, "shape", ())[1:] == (1,)
    return np.asarray(values)[:, 0] if is_column else values


def read_texts(texts: Any, template: str) -> list[Input]:
    """Return each text, or each row of a table with the columns that the template names."""
    texts = _flattened(texts)
    if hasattr(texts, "columns"):  # iterating over a DataFrame would give its columns' names
        texts = texts.to_dict("records")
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
    labels = _flattened(labels)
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
    """A pool's examples, and the order and the folds of its rows."""

    examples: Pairs
    rows: list[int]  # every index into the pool, shuffled
    folds: Ints  # of each of those rows


def split_pool(pairs: Pairs, shots: int | None, seed: int, fits: Callable[[Pairs], bool]) -> Split:
    """Pick examples that cover the classes, and deal the rows evenly into folds.

    By default there is an example of each class, and fewer if they don't all pass `fits`.
    """
    order = permutation(len(pairs), f"classifier/{seed}")
    keys = [tuple(texts_of(given).values()) for given, _ in pairs]
    labels = [label for _, label in pairs]
    candidates = _candidates(order, keys, labels)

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

    # An example sees its own label, so it would flatter a test. A class that has no other row is
    # held out all the same, since it then counts as wrong. Copies of a text share their fold.
    shown = {keys[i] for i in drawn}
    unshown_classes = {labels[i] for i in order if keys[i] not in shown}
    tested = [i for i in order if keys[i] not in shown or labels[i] not in unshown_classes]
    by_class = dict.fromkeys(keys[i] for i in sorted(tested, key=labels.__getitem__))
    fold_of = {key: rank % FOLDS for rank, key in enumerate(by_class)}
    folds = np.array([fold_of.get(keys[i], NEVER_HELD) for i in order])
    return Split([pairs[i] for i in drawn], order, folds)


def _candidates(
    order: Sequence[int], keys: Sequence[tuple[str, ...]], labels: Sequence[str]
) -> list[int]:
    """Return one row for each distinct text, with the best to show as examples first.

    A text that recurs goes last, since its copies may disagree on its label. So does a class's only
    row, which teaches least. Of the others the shorter half goes first, as every pass reads them.
    """
    copies, sizes = Counter(keys), Counter(labels)
    lengths = {i: sum(map(len, keys[i])) for i in {keys[i]: i for i in order}.values()}
    median = np.median([*lengths.values()])
    return sorted(
        lengths, key=lambda i: (copies[keys[i]] > 1, sizes[labels[i]] == 1, lengths[i] > median)
    )
