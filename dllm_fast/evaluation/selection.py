"""Read and check a task's rows, and choose a run's examples and queries among them."""

import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_int, check_unicode
from dllm_fast.evaluation.schema import Data
from dllm_fast.formats.records import EXAMPLES, example_keys, own_examples, read_records
from dllm_fast.formats.rows import Record, as_written, listing
from dllm_fast.tasks import Task
from dllm_fast.tasks.task import Source, column, has, permutation

PLAIN_COLUMNS = ("input", "output")
_SHOTS = 4
_MOST_CLASSES = 20
_ROWS_A_CLASS = 2  # on average, or the outputs are answers and not labels

Pairs = list[tuple[str, ...]]  # an input and an output, or a text for each blank
_Read = tuple[Record, Pairs | None, dict[str, str]]  # a row, its own examples, its blanks' texts
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class Query:
    id: int  # the row's index in its source
    input: str
    gold: str  # the output as an example would show it; grading takes `row`
    row: dict[str, Any]  # only the columns that its grader may read
    examples: Pairs | None = None  # its own
    blanks: Mapping[str, str | None] = field(default_factory=dict)  # None where it has no text

    def shown(self, source: str) -> tuple[str, ...]:
        """As an example, for which it needs every blank."""
        if absent := [name for name, text in self.blanks.items() if text is None]:
            raise ValueError(f"{source}, row {self.id} is an example, and lacks {absent[0]!r}")
        return self.input, *(map(str, self.blanks.values()) if self.blanks else [self.gold])


@dataclass
class Dataset:
    name: str
    rows: list[Query] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Reader:
    task: Task
    keys: tuple[str, str]  # of the input and the output, for a task with plain columns
    whole_rows: bool
    with_examples: bool = False  # whether a row's own are read
    blanks: Mapping[str, str] = field(default_factory=dict)  # each one's column
    graded: str | None = None  # the blank that the task's output stands for

    @property
    def _used(self) -> tuple[str, ...]:
        return (*self.task.columns, *self.task.other_columns)

    @property
    def _names(self) -> tuple[str, str]:
        return self.keys if self.task.columns == PLAIN_COLUMNS else self.task.columns

    def given(self, rows: Rows, name: str) -> Dataset:
        if isinstance(rows, str | os.PathLike):
            return self._validated(Path(rows).name, self._of_file(rows), graded=True)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise ValueError(f"{name} must be a file or a list of rows, got {type(rows).__name__}")
        return self._validated(name, self._of_list(rows, name), graded=True)

    def own(self, source: Source, *, graded: bool) -> Dataset:
        place = f"{source.name}, {source.split} row"
        rows = (
            (Record(row, f"{place} {i}"), None, self._texts(row))
            for i, row in enumerate(source.load())
        )
        return self._validated(source.name, rows, graded=graded)

    def _of_file(self, path: str | os.PathLike[str]) -> Iterator[_Read]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self.keys
        for record in read_records(path, keys if plain else self._used):
            if plain:
                values = {"input": record.text(keys[0]), "output": record.text(keys[1])}
            else:
                values = {key: record.value(key) for key in self._used if record.has(key)}
            fields = as_written(record.fields) if self.whole_rows else record.fields
            texts = {n: record.text(key) for n, key in self.blanks.items() if record.has(key)}
            yield Record(fields | values, record.where), self._examples(record), texts

    def _of_list(self, rows: Iterable[Any], name: str) -> Iterator[_Read]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self._names
        for index, row in enumerate(rows):
            where = f"{name}, row {index}"
            if isinstance(row, Sequence) and not isinstance(row, str) and len(row) == 2:
                row = dict(zip(keys, row, strict=True))
            if not isinstance(row, Mapping):
                raise ValueError(f"{where} is no (input, output) pair or mapping: {row!r:.80}")
            try:
                pair = (
                    {"input": column(row, keys[0]), "output": column(row, keys[1])} if plain else {}
                )
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            own = row[EXAMPLES] if self.with_examples and has(row, EXAMPLES) else None
            cell = own if isinstance(own, str) else json.dumps(own, default=_jsonable)
            record = Record({str(key): value for key, value in row.items()} | pair, where)
            yield record, self._examples(Record({EXAMPLES: cell}, where)), self._texts(row)

    def _texts(self, row: Mapping[str, Any]) -> dict[str, str]:
        return {name: column(row, key) for name, key in self.blanks.items() if has(row, key)}

    def _examples(self, record: Record) -> Pairs | None:
        wanted = self.with_examples and EXAMPLES not in map(str.casefold, self._names)
        keys = (self._names[0], *self.blanks.values()) if self.blanks else self._names
        return own_examples(record, *keys) if wanted else None

    def _validated(self, name: str, records: Iterable[_Read], *, graded: bool) -> Dataset:
        """Rows that are only shown skip the check of their gold: a user can't mend the hub's."""
        table = Dataset(name)
        for index, (record, examples, texts) in enumerate(records):
            row = record.fields
            try:
                text, gold = self.task.pair(row)
                check_unicode("the row", text + gold)
                if graded and not self.whole_rows:
                    self.task.check(row)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}") from None
            used = row if self.whole_rows else {key: row[key] for key in self._used if key in row}
            blanks = {
                name: gold if name == self.graded else texts.get(name) for name in self.blanks
            }
            table.rows.append(Query(index, text, gold, used, examples, blanks))
            table.columns.update(row)
        return table


def _jsonable(value: Any) -> Any:
    """pandas holds a cell's list as an array."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class Selection:
    examples: Pairs  # of the queries that bring none
    shots: int
    queries: list[Query]  # in the source's order
    identity: Data  # of the queries' source
    columns: frozenset[str] = frozenset()  # of the examples' source, used or not
    pool: Sequence[tuple[str, ...]] = ()  # what the examples stand for
    own_digest: str | None = None  # of the examples that the rows bring, if any are used
    keys: tuple[str, str] = PLAIN_COLUMNS


def select(
    task: Task,
    *,
    data: Rows | None = None,
    pool: Rows | None = None,
    examples: Rows | None = None,
    shots: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    input_key: str = "input",
    output_key: str = "output",
    whole_rows: bool = False,
    blanks: Collection[str] = (),
    graded: str | None = None,
) -> Selection:
    """Draw `shots` ordered examples by `example_seed`, and at most `limit` queries by `seed`.

    Queries come from `data`, else the task's test split. Examples come from `pool`, else `data`,
    else the task's train split. Given `examples`, none are drawn. No query has an example's input.
    A row of `data` that brings its own examples uses those, or the first `shots` of them.
    `whole_rows` is for a grader that is not the task's: it may read any column, and take any gold.
    An example has a column for each of `blanks`, and a query needs only the `graded` one's.

    >>> from dllm_fast.tasks import get_task
    >>> selection = select(get_task("countdown"), shots=2, limit=5)
    >>> len(selection.examples), len(selection.queries)
    (2, 5)
    """
    task, keys = task.seeded(seed), (input_key, output_key)
    if examples is not None:
        drawing = {"pool": pool, "shots": shots, "example_seed": example_seed}
        if clash := [name for name, value in drawing.items() if value is not None]:
            raise ValueError(f"examples are taken as they are, so {clash[0]} can't apply; drop one")
    _check_arguments(task, shots, limit, keys)
    columns = dict(zip(blanks, example_keys(*keys, blanks)[1:], strict=False))
    gold_key = output_key if graded is None else columns[graded]
    read = Reader(task, (input_key, gold_key), whole_rows, blanks=columns, graded=graded)
    if data is not None:
        table = replace(read, with_examples=shots != 0).given(data, "data")
    elif task.test is not None:
        table = read.own(task.test, graded=True)
    else:
        raise ValueError(f"the {task.name} task has no data of its own; give it a data file")

    own = [row.examples for row in table.rows]
    shown = table
    if examples is not None:
        shown = read.given(examples, "examples")
    elif pool is not None:
        shown = read.given(pool, "pool")
    elif data is None and task.train is not None and shots != 0:
        shown = read.own(task.train, graded=False)
    shared = (
        [row.shown(shown.name) for row in shown.rows]
        if examples is not None and None in own
        else None
    )
    shots = _count_shots(table, shots, shared)
    if None not in own and (shown is not table or example_seed is not None):
        warnings.warn(
            f"every row of {table.name} brings its own examples, so no others are used",
            stacklevel=1,
        )
    if shared is None:
        drawn_by = seed if example_seed is None else example_seed
        shared = _draw_examples(shown, shots if None in own else 0, drawn_by)

    queries = _draw_queries(_cut_to(table.rows, shots), shared, limit, seed)
    if not queries:
        raise ValueError(
            f"the {shots} examples leave no row of {table.name} to score; "
            "use fewer shots or a separate pool"
        )
    return Selection(
        examples=shared,
        shots=shots,
        queries=queries,
        identity={
            "source": table.name,
            "rows": len(table.rows),
            "digest": _digest([row.row for row in table.rows]),
        },
        columns=frozenset(shown.columns),
        pool=_pairs(shown if examples is None else table),
        own_digest=_digest(own)[:16] if any(own) else None,
        keys=keys,
    )


def _count_shots(table: Dataset, asked: int | None, given: Pairs | None) -> int:
    """A run compares placements across its queries, so all must have as many examples."""
    counts = {len(row.examples): row.id for row in reversed(table.rows) if row.examples is not None}
    unasked = max(counts, default=_SHOTS) if given is None else len(given)
    shots = unasked if asked is None else asked
    if odd := [n for n in counts if n < shots or (n > shots and asked is None)]:
        raise ValueError(
            f"{table.name}, row {counts[min(odd)]} brings {min(odd)} examples, and every query of "
            f"this run needs {shots}; give each as many, or pass --shots {min(counts)} to use the "
            "first of each"
        )
    return shots


def _cut_to(rows: list[Query], shots: int) -> list[Query]:
    return [r if r.examples is None else replace(r, examples=r.examples[:shots]) for r in rows]


def _pairs(table: Dataset) -> Pairs:
    return [(row.input, row.gold) for row in table.rows]


def _check_arguments(
    task: Task, shots: int | None, limit: int | None, keys: tuple[str, str]
) -> None:
    if shots is not None:
        check_int("shots", shots, 0)
    if limit is not None:
        check_int("limit", limit, 1)
    if task.columns != PLAIN_COLUMNS and keys not in (PLAIN_COLUMNS, task.columns):
        raise ValueError(
            f"input_key and output_key don't apply to {task.name}, whose columns are "
            f"{task.columns[0]!r} and {task.columns[1]!r}; rename the file's columns"
        )


def _draw_examples(table: Dataset, shots: int, seed: int) -> Pairs:
    """The start of one shuffle, so that more shots only add examples."""
    examples: dict[str, Query] = {}
    for index in permutation(len(table.rows), f"examples/{seed}"):
        if len(examples) == shots:
            break
        examples.setdefault(table.rows[index].input, table.rows[index])
    if len(examples) < shots:
        raise ValueError(
            f"shots is {shots}, but {table.name} has only {len(examples)} distinct inputs; "
            "use fewer shots or a larger pool"
        )
    return [row.shown(table.name) for row in examples.values()]


def _draw_queries(rows: list[Query], shared: Pairs, limit: int | None, seed: int) -> list[Query]:
    """Shuffle first and drop the examples after, so that other examples move the sample least."""
    given_away = {row.id for row in rows if any(x == row.input for x, *_ in row.examples or ())}
    if given_away:
        warnings.warn(
            f"{len(given_away):,} of {len(rows):,} rows are among their own examples, as row "
            f"{min(given_away)} is, and are not scored",
            stacklevel=1,
        )
    inputs = {x for x, *_ in shared}
    given_away |= {row.id for row in rows if row.examples is None and row.input in inputs}
    order = permutation(len(rows), f"queries/{seed}")
    sample = [index for index in order if index not in given_away][:limit]
    return [rows[index] for index in sorted(sample)]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()


def warn_of_missing_classes(
    drawn: Sequence[tuple[str, ...]],
    pool: Iterable[tuple[str, ...]],
    choices: Sequence[str] | None = None,
) -> None:
    """The classes are the `choices` or else, if they are few and recur, the outputs of `pool`."""
    counts = Counter(output for *_, output in pool)
    labels = len(counts) <= _MOST_CLASSES and counts.total() >= _ROWS_A_CLASS * len(counts)
    classes = list(choices or (counts if labels else ()))
    shown = {output for *_, output in drawn}
    if drawn and (absent := [name for name in classes if name not in shown]):
        warnings.warn(
            f"the {len(drawn):,} examples miss {len(absent):,} of the {len(classes):,} classes "
            f"({listing(absent)}), which the model may then seldom answer; use more shots, another "
            "seed, or examples of your own",
            stacklevel=1,
        )
