"""Read and check a task's rows, and choose a run's examples and queries among them."""

import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_int, check_unicode
from dllm_fast.evaluation.schema import Data
from dllm_fast.formats.records import read_records
from dllm_fast.formats.rows import Record, as_written, listing
from dllm_fast.tasks import Task
from dllm_fast.tasks.task import Source, column, permutation

PLAIN_COLUMNS = ("input", "output")

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class Query:
    id: int  # the row's index in its source
    input: str
    gold: str  # the output as an example would show it; grading takes `row`
    row: dict[str, Any]  # only the columns that its grader may read


@dataclass
class Dataset:
    name: str
    rows: list[Query] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)
    whole_digest: str = ""


@dataclass(frozen=True)
class Reader:
    task: Task
    keys: tuple[str, str]  # of the input and the output, for a task with plain columns
    whole_rows: bool

    @property
    def _used(self) -> tuple[str, ...]:
        return (*self.task.columns, *self.task.other_columns)

    def given(self, rows: Rows, name: str) -> Dataset:
        if isinstance(rows, str | os.PathLike):
            return self._validated(Path(rows).name, self._of_file(rows), graded=True)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise ValueError(f"{name} must be a file or a list of rows, got {type(rows).__name__}")
        return self._validated(name, self._of_list(rows, name), graded=True)

    def own(self, source: Source, *, graded: bool) -> Dataset:
        place = f"{source.name}, {source.split} row"
        rows = (Record(row, f"{place} {index}") for index, row in enumerate(source.load()))
        return self._validated(source.name, rows, graded=graded)

    def _of_file(self, path: str | os.PathLike[str]) -> Iterator[Record]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self.keys
        for record in read_records(path, keys if plain else self._used):
            if plain:
                values = {"input": record.text(keys[0]), "output": record.text(keys[1])}
            else:
                values = {key: record.value(key) for key in self._used if record.has(key)}
            fields = as_written(record.fields) if self.whole_rows else record.fields
            yield Record(fields | values, record.where)

    def _of_list(self, rows: Iterable[Any], name: str) -> Iterator[Record]:
        plain = self.task.columns == PLAIN_COLUMNS
        keys = self.keys if plain else self.task.columns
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
            yield Record({str(key): value for key, value in row.items()} | pair, where)

    def _validated(self, name: str, records: Iterable[Record], *, graded: bool) -> Dataset:
        """Rows that are only shown skip the check of their gold: a user can't mend the hub's."""
        table, whole = Dataset(name), hashlib.sha256(b"[")
        for index, record in enumerate(records):
            row = record.fields
            try:
                text, gold = self.task.pair(row)
                check_unicode("the row", text + gold)
                if graded and not self.whole_rows:
                    self.task.check(row)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}") from None
            used = row if self.whole_rows else {key: row[key] for key in self._used if key in row}
            table.rows.append(Query(index, text, gold, used))
            table.columns.update(row)
            content = json.dumps(row, sort_keys=True, default=repr)
            whole.update(b", " * bool(index) + content.encode())
        whole.update(b"]")
        table.whole_digest = whole.hexdigest()
        return table


_SHOTS = 4


@dataclass(frozen=True)
class Selection:
    examples: list[tuple[str, str]]
    queries: list[Query]  # in the source's order
    identity: Data  # of the queries' source
    columns: frozenset[str] = frozenset()  # of the examples' source, used or not
    whole_digest: str = ""  # counts unused columns too, as the digest of a version 1 run does
    pool: Sequence[tuple[str, str]] = ()  # what the examples stand for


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
) -> Selection:
    """Draw `shots` ordered examples by `example_seed`, and at most `limit` queries by `seed`.

    Queries come from `data`, else the task's test split. Examples come from `pool`, else `data`,
    else the task's train split. Given `examples`, none are drawn. No query has an example's input.
    `whole_rows` is for a grader that is not the task's: it may read any column, and take any gold.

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
    shots = _SHOTS if shots is None else shots
    _check_arguments(task, shots, limit, keys)
    read = Reader(task, keys, whole_rows)
    if data is not None:
        table = read.given(data, "data")
    elif task.test is not None:
        table = read.own(task.test, graded=True)
    else:
        raise ValueError(f"the {task.name} task has no data of its own; give it a data file")

    if examples is not None:
        shown = read.given(examples, "examples")
        pairs, behind = _pairs(shown), _pairs(table)
    else:
        shown = table
        if pool is not None:
            shown = read.given(pool, "pool")
        elif data is None and task.train is not None and shots:
            shown = read.own(task.train, graded=False)
        pairs = _draw_examples(shown, shots, seed if example_seed is None else example_seed)
        behind = _pairs(shown)

    queries = _draw_queries(table.rows, dict(pairs), limit, seed)
    if not queries:
        raise ValueError(
            f"the {len(pairs)} examples leave no row of {table.name} to score; "
            "use fewer shots or a separate pool"
        )
    columns = frozenset(shown.columns)
    return Selection(pairs, queries, _identity(table), columns, table.whole_digest, behind)


def _pairs(table: Dataset) -> list[tuple[str, str]]:
    return [(row.input, row.gold) for row in table.rows]


def _check_arguments(task: Task, shots: int, limit: int | None, keys: tuple[str, str]) -> None:
    check_int("shots", shots, 0)
    if limit is not None:
        check_int("limit", limit, 1)
    if task.columns != PLAIN_COLUMNS and keys not in (PLAIN_COLUMNS, task.columns):
        raise ValueError(
            f"input_key and output_key don't apply to {task.name}, whose columns are "
            f"{task.columns[0]!r} and {task.columns[1]!r}; rename the file's columns"
        )


def _draw_examples(table: Dataset, shots: int, seed: int) -> list[tuple[str, str]]:
    """The start of one shuffle, so that more shots only add examples."""
    examples: dict[str, str] = {}
    for index in permutation(len(table.rows), f"examples/{seed}"):
        if len(examples) == shots:
            break
        examples.setdefault(table.rows[index].input, table.rows[index].gold)
    if len(examples) < shots:
        raise ValueError(
            f"shots is {shots}, but {table.name} has only {len(examples)} distinct inputs; "
            "use fewer shots or a larger pool"
        )
    return list(examples.items())


def _draw_queries(
    rows: list[Query], examples: dict[str, str], limit: int | None, seed: int
) -> list[Query]:
    """Shuffle first and drop the examples after, so that other examples move the sample least."""
    order = permutation(len(rows), f"queries/{seed}")
    sample = [index for index in order if rows[index].input not in examples][:limit]
    return [rows[index] for index in sorted(sample)]


def _identity(table: Dataset) -> Data:
    content = json.dumps([query.row for query in table.rows], sort_keys=True, default=repr)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return {"source": table.name, "rows": len(table.rows), "digest": digest}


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
