"""Choose a run's examples and queries."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_unicode
from dllm_fast.evaluation.tasks import Task
from dllm_fast.evaluation.tasks.draws import permutation
from dllm_fast.evaluation.tasks.sources import Source
from dllm_fast.formats.records import read_records
from dllm_fast.formats.rows import Record

_PLAIN_COLUMNS = ("input", "output")


@dataclass(frozen=True)
class Query:
    id: int  # the row's index in its source
    input: str
    gold: str  # the output as an example would show it; grading takes `row`
    row: dict[str, Any]  # only the columns that the task reads


@dataclass(frozen=True)
class Selection:
    examples: list[tuple[str, str]]
    queries: list[Query]  # in the source's order
    identity: dict[str, Any]  # the name, row count and digest of the queries' source
    columns: frozenset[str] = frozenset()  # of the examples' source, used or not
    whole_digest: str = ""  # counts unused columns too, as the digest of a version 1 run does


@dataclass
class _Table:
    name: str
    rows: list[Query] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)
    whole_digest: str = ""


def select(
    task: Task,
    *,
    data: str | os.PathLike[str] | None = None,
    pool: str | os.PathLike[str] | None = None,
    shots: int = 4,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    input_key: str = "input",
    output_key: str = "output",
) -> Selection:
    """Draw `shots` ordered examples by `example_seed`, and at most `limit` queries by `seed`.

    Queries come from `data`, else the task's test split. Examples come from `pool`, else `data`,
    else the task's train split. No query has the input of an example.

    >>> from dllm_fast.evaluation.tasks import get_task
    >>> selection = select(get_task("countdown"), shots=2, limit=5)
    >>> len(selection.examples), len(selection.queries)
    (2, 5)
    """
    task, keys = task.seeded(seed), (input_key, output_key)
    _check_arguments(task, shots, limit, keys)
    if data is not None:
        table = _read(task, data, keys)
    elif task.test is not None:
        table = _load(task, task.test, graded=True)
    else:
        raise ValueError(f"the {task.name} task has no data of its own; give it a data file")

    if pool is not None:
        shown = _read(task, pool, keys)
    elif data is None and task.train is not None and shots:
        shown = _load(task, task.train, graded=False)
    else:
        shown = table

    examples = _draw_examples(shown.rows, shots, seed if example_seed is None else example_seed)
    if len(examples) < shots:
        raise ValueError(
            f"shots is {shots}, but {shown.name} has only {len(examples)} distinct inputs; "
            "use fewer shots or a larger pool"
        )
    queries = _draw_queries(table.rows, examples, limit, seed)
    if not queries:
        raise ValueError(
            f"the {shots} examples leave no row of {table.name} to score; "
            "use fewer shots or a separate pool"
        )
    columns = frozenset(shown.columns)
    return Selection(list(examples.items()), queries, _identity(table), columns, table.whole_digest)


def _check_arguments(task: Task, shots: int, limit: int | None, keys: tuple[str, str]) -> None:
    if not isinstance(shots, int) or shots < 0:
        raise ValueError(f"shots must be a whole number, 0 or more; got {shots!r}")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ValueError(f"limit must be a whole number, 1 or more; got {limit!r}")
    if task.columns != _PLAIN_COLUMNS and keys not in (_PLAIN_COLUMNS, task.columns):
        raise ValueError(
            f"input_key and output_key don't apply to {task.name}, whose columns are "
            f"{task.columns[0]!r} and {task.columns[1]!r}; rename the file's columns"
        )


def _read(task: Task, path: str | os.PathLike[str], keys: tuple[str, str]) -> _Table:
    plain, used = task.columns == _PLAIN_COLUMNS, (*task.columns, *task.other_columns)

    def rows() -> Iterator[Record]:
        for record in read_records(path, keys if plain else used):
            if plain:
                values = {"input": record.text(keys[0]), "output": record.text(keys[1])}
            else:
                values = {key: record.value(key) for key in used if record.has(key)}
            yield Record(record.fields | values, record.where)

    return _validated(task, Path(path).name, rows(), graded=True)


def _load(task: Task, source: Source, *, graded: bool) -> _Table:
    place = f"{source.name}, {source.split} row"
    rows = (Record(row, f"{place} {index}") for index, row in enumerate(source.load()))
    return _validated(task, source.name, rows, graded=graded)


def _validated(task: Task, name: str, records: Iterable[Record], *, graded: bool) -> _Table:
    """Rows that are only shown skip the check of their gold: a user can't mend the hub's."""
    table, whole = _Table(name), hashlib.sha256(b"[")
    for index, record in enumerate(records):
        row = record.fields
        try:
            text, gold = task.pair(row)
            check_unicode("the row", text + gold)
            if graded:
                task.check(row)
        except ValueError as error:
            raise ValueError(f"{record.where}: {error}") from None
        used = {key: row[key] for key in (*task.columns, *task.other_columns) if key in row}
        table.rows.append(Query(index, text, gold, used))
        table.columns.update(row)
        whole.update(b", " * bool(index) + json.dumps(row, sort_keys=True, default=repr).encode())
    whole.update(b"]")
    table.whole_digest = whole.hexdigest()
    return table


def _draw_examples(candidates: list[Query], shots: int, seed: int) -> dict[str, str]:
    """The start of one shuffle, so that more shots only add examples."""
    examples: dict[str, str] = {}
    for index in permutation(len(candidates), f"examples/{seed}"):
        if len(examples) == shots:
            break
        examples.setdefault(candidates[index].input, candidates[index].gold)
    return examples


def _draw_queries(
    rows: list[Query], examples: dict[str, str], limit: int | None, seed: int
) -> list[Query]:
    """Shuffle first and drop the examples after, so that other examples move the sample least."""
    order = permutation(len(rows), f"queries/{seed}")
    sample = [index for index in order if rows[index].input not in examples][:limit]
    return [rows[index] for index in sorted(sample)]


def _identity(table: _Table) -> dict[str, Any]:
    content = json.dumps([query.row for query in table.rows], sort_keys=True, default=repr)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return {"source": table.name, "rows": len(table.rows), "digest": digest}
