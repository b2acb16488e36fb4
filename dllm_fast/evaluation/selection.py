"""Reads and checks a task's rows, and draws a run's examples and queries from them."""

import hashlib
import json
import os
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_int, check_unicode
from dllm_fast.evaluation.schema import Data, Json
from dllm_fast.formats.records import (
    EXAMPLES,
    OVERRIDE_COLUMNS,
    columns_of,
    common_system,
    example_keys,
    own_examples,
    own_settings,
    read_records,
    system_of,
)
from dllm_fast.formats.rows import (
    Input,
    Number,
    Pairs,
    Record,
    as_written,
    columns_among,
    folded,
    listing,
    texts_of,
    with_columns,
)
from dllm_fast.prompts.wording import check_columns
from dllm_fast.tasks import Task
from dllm_fast.tasks.classes import classes_among, covering
from dllm_fast.tasks.task import Source, column, has, permutation

PLAIN_COLUMNS = ("input", "output")
_SHOTS = 4

# A row as its task reads it, the same row as a file would have it, and the texts of its blanks.
_RawRow = tuple[Record, Record, dict[str, str]]
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class Query:
    """One row of a task's data, which may serve as a query or as an example."""

    id: int  # the row's index in its source
    input: str
    gold: str  # the output as an example would show it; grading takes `row`
    row: dict[str, Any]  # only the columns that its grader may read
    examples: Pairs | None = None  # the row's own examples
    blanks: Mapping[str, str | None] = field(default_factory=dict)  # None for an absent text
    columns: Mapping[str, str] = field(default_factory=dict)  # the others that the template names
    system: str = ""  # the row's system message

    @property
    def shown(self) -> Input:
        """The input with the template's other columns, which is what a prompt shows of a query."""
        return with_columns(self.input, self.columns)

    def as_example(self, source: str) -> tuple[Any, ...]:
        """Return the row as an example, or raise if it lacks the text of a blank."""
        if absent := [name for name, text in self.blanks.items() if text is None]:
            raise ValueError(f"{source}, row {self.id} is an example, and lacks {absent[0]!r}")
        return self.shown, *(map(str, self.blanks.values()) if self.blanks else [self.gold])


@dataclass
class Dataset:
    """The checked rows of one source."""

    name: str
    rows: list[Query] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    """Reads a file, a list or one of a task's own splits into a `Dataset`."""

    task: Task
    keys: tuple[str, str]  # the input's and the output's column, for a task with plain columns
    whole_rows: bool  # whether to keep every column, for a user's grader
    with_examples: bool = False  # whether a row's own examples are read
    blanks: Mapping[str, str] = field(default_factory=dict)  # the column of each blank
    graded: str | None = None  # the blank that the task's output stands for
    names: Collection[str] = ()  # what else the template has in braces
    settings: Mapping[str, Any] | None = None  # the run's, if a row's own are to be checked

    @property
    def _used(self) -> tuple[str, ...]:
        return (*self.task.columns, *self.task.other_columns)

    @property
    def _names(self) -> tuple[str, str]:
        return self.keys if self.task.columns == PLAIN_COLUMNS else self.task.columns

    def read(self, rows: Rows, name: str) -> Dataset:
        """Read a user's file or list. `name` is what errors call a list."""
        if isinstance(rows, str | os.PathLike):
            return self._validated(Path(rows).name, self._of_file(rows), graded=True)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise ValueError(f"{name} must be a file or a list of rows, got {type(rows).__name__}")
        return self._validated(name, self._of_list(rows, name), graded=True)

    def read_split(self, source: Source, *, graded: bool) -> Dataset:
        place = f"{source.name}, {source.split} row"
        rows = (
            (Record(row, f"{place} {i}"), self._as_in_file(row, f"{place} {i}"), self._texts(row))
            for i, row in enumerate(source.load())
        )
        return self._validated(source.name, rows, graded=graded)

    def _of_file(self, path: str | os.PathLike[str]) -> Iterator[_RawRow]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self.keys
        for record in read_records(path, keys if plain else self._used):
            if plain:
                values = {"input": record.text(keys[0]), "output": record.text(keys[1])}
            else:
                values = {key: record.value(key) for key in self._used if record.has(key)}
            fields = as_written(record.fields) if self.whole_rows else record.fields
            texts = {n: record.text(key) for n, key in self.blanks.items() if record.has(key)}
            yield Record(fields | values, record.where), record, texts

    def _of_list(self, rows: Iterable[Any], name: str) -> Iterator[_RawRow]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self._names
        renamed = {"input": keys[0], "output": keys[1]} if plain else {}
        for index, row in enumerate(rows):
            where = f"{name}, row {index}"
            if isinstance(row, Sequence) and not isinstance(row, str) and len(row) == 2:
                row = dict(zip(keys, row, strict=True))
            if not isinstance(row, Mapping):
                raise ValueError(f"{where} is no (input, output) pair or mapping: {row!r:.80}")
            try:
                pair = {ours: column(row, key) for ours, key in renamed.items()}
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            record = Record({str(key): value for key, value in row.items()} | pair, where)
            yield record, self._as_in_file(row, where), self._texts(row)

    def _as_in_file(self, row: Mapping[str, Any], where: str) -> Record:
        """Return a row's own examples and settings, and the template's columns, as in JSON."""
        own = [key for key in OVERRIDE_COLUMNS if has(row, key)]
        keys = [*own, *(key for key in row if columns_among(self.names, [key]))]
        text = json.dumps({str(key): row[key] for key in keys}, default=_jsonable)
        return Record(folded(json.loads(text, parse_int=Number, parse_float=Number).items()), where)

    def _texts(self, row: Mapping[str, Any]) -> dict[str, str]:
        return {name: column(row, key) for name, key in self.blanks.items() if has(row, key)}

    def _examples(self, record: Record) -> Pairs | None:
        wanted = self.with_examples and EXAMPLES not in map(str.casefold, self._names)
        keys = (self._names[0], *self.blanks.values()) if self.blanks else self._names
        return own_examples(record, keys, self.names) if wanted else None

    def _check_settings(self, record: Record) -> None:
        """Raise if a row asks for other settings than the run's, since a run stores one set."""
        if self.settings is None or self.whole_rows:  # a user's grader may read such columns
            return
        used = [*self._names, *self.blanks.values(), *self.names]
        for name, value in own_settings(record, used).items():
            if value != self.settings.get(name):
                raise ValueError(
                    f"{record.where}: the row brings its own {name:.40}, and a run has the same "
                    "for all its rows; use route --queries, or rename the column to leave it out"
                )

    def _validated(self, name: str, records: Iterable[_RawRow], *, graded: bool) -> Dataset:
        """Check each row, and return the rows as a `Dataset`.

        Golds are checked only if the rows will be `graded`. A task's train split is only shown, and
        a user couldn't mend its rows on the hub.
        """
        table = Dataset(name)
        for index, (record, source, texts) in enumerate(records):
            row = record.fields
            try:
                text, gold = self.task.pair(row)
                check_unicode("the row", text + gold)
                if graded and not self.whole_rows:
                    self.task.check(row)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}") from None
            used = row if self.whole_rows else {key: row[key] for key in self._used if key in row}
            blanks = {n: gold if n == self.graded else texts.get(n) for n in self.blanks}
            self._check_settings(source)
            examples, columns = self._examples(source), columns_of(source, self.names)
            system = system_of(source, self.names)
            table.rows.append(Query(index, text, gold, used, examples, blanks, columns, system))
        return table


def _jsonable(value: Any) -> Any:
    """Convert a value that `json` can't write, such as the array in which pandas holds a list."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class Selection:
    """The examples and queries of a run, and where they came from."""

    examples: Pairs  # the examples of each query that brings none
    shots: int
    queries: list[Query]  # in the source's order
    draw: Json  # the limit and the two seeds, for the manifest
    identity: Data  # identifies the queries' source
    system: str  # the system message of those examples
    pool: Pairs  # the rows whose classes the examples should cover
    own_digest: str | None  # a digest of the examples that the rows bring, if any are used
    keys: tuple[str, str]
    golds: frozenset[str]  # of every row, in the sample or not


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
    names: Collection[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Selection:
    """Draw `shots` ordered examples by `example_seed`, and at most `limit` queries by `seed`.

    Queries come from `data`, else the task's test split. Examples come from `pool`, else `data`,
    else the task's train split. If their outputs are classes, they cover as many as they can.
    Given `examples`, none are drawn. No query has an example's input.
    A row of `data` that brings its own examples uses them, or the first `shots` of them.

    `whole_rows` is for a user's grader, which may read any column and accept any gold. An example
    needs a column for each of `blanks`, and a query needs only the column of the `graded` blank.
    `names` are what else the template has in braces. Given the run's `settings`, a row of `data`
    that asks for other settings is refused.

    >>> from dllm_fast.tasks import get_task
    >>> selection = select(get_task("countdown"), shots=2, limit=5)
    >>> len(selection.examples), len(selection.queries)
    (2, 5)
    """
    task = task.seeded(seed)
    keys = input_key, output_key
    if examples is not None:
        drawing = {"pool": pool, "shots": shots, "example_seed": example_seed}
        if clash := [name for name, value in drawing.items() if value is not None]:
            raise ValueError(f"examples are taken as they are, so {clash[0]} can't apply; drop one")
    if shots is not None:
        check_int("shots", shots, 0)
    if limit is not None:
        check_int("limit", limit, 1)
    if task.columns != PLAIN_COLUMNS and keys not in (PLAIN_COLUMNS, task.columns):
        raise ValueError(
            f"input_key and output_key don't apply to {task.name}, whose columns are "
            f"{task.columns[0]!r} and {task.columns[1]!r}; rename the file's columns"
        )
    columns = dict(zip(blanks, example_keys(*keys, blanks)[1:], strict=False))
    gold_key = output_key if graded is None else columns[graded]
    reader = Reader(
        task, (input_key, gold_key), whole_rows, blanks=columns, graded=graded, names=names
    )
    if data is not None:
        table = replace(reader, with_examples=shots != 0, settings=settings).read(data, "data")
    elif task.test is not None:
        table = reader.read_split(task.test, graded=True)
    else:
        raise ValueError(f"the {task.name} task has no data of its own; give it a data file")

    own = [row.examples for row in table.rows]
    shown = table
    if examples is not None:
        shown = reader.read(examples, "examples")
    elif pool is not None:
        shown = reader.read(pool, "pool")
    elif data is None and task.train is not None and shots != 0:
        shown = reader.read_split(task.train, graded=False)
    given = shown.rows if examples is not None and None in own else None
    shots = _count_shots(table, shots, given)
    if None not in own and shown is not table:
        raise ValueError(
            f"every row of {table.name} brings its own examples, so those of {shown.name} would "
            "not be used; drop one of the two"
        )
    if None not in own and example_seed is not None:
        warnings.warn(
            f"every row of {table.name} brings its own examples, so example_seed draws none",
            stacklevel=1,
        )
    example_seed = seed if example_seed is None else example_seed
    drawn = given
    if drawn is None:
        choices = (settings or {}).get("choices")
        drawn = _draw_examples(shown, shots if None in own else 0, example_seed, choices)
    shared = [row.as_example(shown.name) for row in drawn]

    rows = [replace(r, examples=r.examples[:shots]) if r.examples else r for r in table.rows]
    _check_rows(table.name, rows, {f"{shown.name}, row {row.id}": row.shown for row in drawn})
    queries = _draw_queries(rows, shared, limit, seed)
    if not queries:
        raise ValueError(
            f"the {shots} examples leave no row of {table.name} to score; "
            "use fewer shots or a separate pool"
        )
    digest = _digest(
        [[r.row, r.columns, r.system] if r.columns or r.system else r.row for r in rows]
    )
    return Selection(
        examples=shared,
        shots=shots,
        queries=queries,
        draw={"limit": limit, "seed": seed, "example_seed": example_seed},
        identity={"source": table.name, "rows": len(rows), "digest": digest},
        system=common_system(shown.name, (row.system for row in drawn)),
        pool=[(row.input, row.gold) for row in (shown if examples is None else table).rows],
        own_digest=_digest(own)[:16] if any(own) else None,
        keys=keys,
        golds=frozenset(row.gold for row in rows),
    )


def _count_shots(table: Dataset, asked: int | None, given: list[Query] | None) -> int:
    """Return the number of examples of each query, or raise if the rows disagree on it.

    A run compares placements across its queries, so every query needs the same number.
    """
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


def _draw_examples(
    table: Dataset, shots: int, seed: int, choices: Sequence[str] | None
) -> list[Query]:
    """Return rows from the start of a shuffle that cover the classes. More shots only add rows."""
    examples: dict[Hashable, Query] = {}
    for index in permutation(len(table.rows), f"examples/{seed}"):
        examples.setdefault(_key(table.rows[index].shown), table.rows[index])
    if len(examples) < shots:
        raise ValueError(
            f"shots is {shots}, but {table.name} has only {len(examples)} distinct inputs; "
            "use fewer shots or a larger pool"
        )
    rows, classes = list(examples.values()), classes_among((r.gold for r in table.rows), choices)
    return [rows[i] for i in covering([row.gold for row in rows], classes, shots)]


def _key(given: Input) -> Hashable:
    return frozenset(texts_of(given).items())


def _check_rows(name: str, rows: list[Query], common: dict[str, Input]) -> None:
    """Raise if a row is among its own examples, or if anything lacks a column of the template."""
    inputs = common | {f"{name}, row {row.id}": row.shown for row in rows}
    for row in rows:
        for i, (given, *_) in enumerate(row.examples or ()):
            if given == row.shown:
                raise ValueError(
                    f"{name}, row {row.id} is its own example {i}, which gives its answer away; "
                    "replace that example, or remove the row"
                )
            inputs[f"{name}, row {row.id}, example {i}"] = given
    check_columns(inputs)


def _draw_queries(rows: list[Query], shared: Pairs, limit: int | None, seed: int) -> list[Query]:
    """Return a sample of the rows, without those whose input is among the `shared` examples.

    The shuffle comes before those rows are dropped, so that other examples move the sample least.
    """
    inputs = {_key(x) for x, *_ in shared}
    given_away = {row.id for row in rows if row.examples is None and _key(row.shown) in inputs}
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
    """Warn if the `drawn` examples show no row of some class.

    The classes are the `choices`. With no choices they are the outputs of `pool`, provided that
    those are few and recur.
    """
    outputs = [output for *_, output in pool]
    classes, shown = classes_among(outputs, choices), {output for *_, output in drawn}
    if drawn and (absent := [name for name in classes if name not in shown]):
        cure = "use more shots" if set(absent) & set(outputs) else "add examples of them"
        warnings.warn(
            f"the {len(drawn):,} examples miss {len(absent):,} of the {len(classes):,} classes "
            f"({listing(absent)}), which the model may then seldom answer; {cure}",
            stacklevel=1,
        )
