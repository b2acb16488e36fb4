"""Choose a run's examples and queries."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dllm_fast.evaluation.reading import PLAIN_COLUMNS, Query, Reader, Rows, Table
from dllm_fast.tasks import Task
from dllm_fast.tasks.draws import permutation

_SHOTS = 4


@dataclass(frozen=True)
class Selection:
    examples: list[tuple[str, str]]
    queries: list[Query]  # in the source's order
    identity: dict[str, Any]  # the name, row count and digest of the queries' source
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


def _pairs(table: Table) -> list[tuple[str, str]]:
    return [(row.input, row.gold) for row in table.rows]


def _check_arguments(task: Task, shots: int, limit: int | None, keys: tuple[str, str]) -> None:
    if not isinstance(shots, int) or shots < 0:
        raise ValueError(f"shots must be a whole number, 0 or more; got {shots!r}")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ValueError(f"limit must be a whole number, 1 or more; got {limit!r}")
    if task.columns != PLAIN_COLUMNS and keys not in (PLAIN_COLUMNS, task.columns):
        raise ValueError(
            f"input_key and output_key don't apply to {task.name}, whose columns are "
            f"{task.columns[0]!r} and {task.columns[1]!r}; rename the file's columns"
        )


def _draw_examples(table: Table, shots: int, seed: int) -> list[tuple[str, str]]:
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


def _identity(table: Table) -> dict[str, Any]:
    content = json.dumps([query.row for query in table.rows], sort_keys=True, default=repr)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return {"source": table.name, "rows": len(table.rows), "digest": digest}
