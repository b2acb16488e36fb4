"""Shared examples and `fast` on the two small models, on the queries of their own benchmarks.

Results are kept in a folder, so the same command resumes.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import dllm_fast
from benchmarks.accuracy import TASKS, pocket_bed
from benchmarks.beds import Bed, Shortcut, percent
from benchmarks.placement import constructed_bed
from dllm_fast import Sampler, environment
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.tasks import get_task

SETTINGS: dict[str, dict[str, Any]] = {
    "fast": {"fast": True},
    "shared examples": {"sampler": Sampler(share_examples=True)},
    "exact": {},
}


def routed(bed: Bed, name: str) -> list[bool]:
    """Whether each query is right."""
    task, kept = (
        get_task(bed.task),
        bed.folder / f"{name}, {sum(len(s.queries) for s in bed.sets)}.json",
    )
    if not kept.exists():
        right, call = [], bed.call(dllm_fast.route_many, Shortcut(), **SETTINGS[name])
        for examples, rows in bed.sets:
            for row, result in zip(rows, call([r["input"] for r in rows], examples), strict=True):
                if isinstance(result, Exception):
                    raise result
                right.append(task.grade(result.text, row))
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(right))
    return json.loads(kept.read_text())


def times(bed: Bed, names: list[str], queries: int) -> dict[str, float]:
    """Of lone calls, which find the examples that an earlier one has prefilled."""
    calls, call = {}, partial(bed.call, shortcut=Shortcut())
    for name in dict.fromkeys([*names, "exact"]):
        calls[f"{name}, static"] = call(dllm_fast.decode, score=None, **SETTINGS[name])
    calls |= {name: call(dllm_fast.route, **SETTINGS[name]) for name in names}
    for examples, rows in bed.sets[:queries]:
        call(dllm_fast.route, fast=True)(rows[0]["input"], examples)
    return bed.times(calls, queries)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path)
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS)[:2])
    add("--queries", type=int, default=500, help="a task")
    add("--timed-queries", type=int, default=12)
    options = parser.parse_args(arguments)
    out, names, queries = options.out, options.settings, options.queries
    beds = {task: pocket_bed(out, task, queries) for task in TASKS}
    beds["constructed"] = constructed_bed(out, min(10, queries), max(1, queries // 10))
    rows = []
    for task, bed in beds.items():
        spans = times(bed, names, options.timed_queries) if options.timed_queries else {}
        for name in names:
            timed = (f"{spans[n]:.2f}" if spans else "" for n in (name, f"{name}, static"))
            rows.append((task, name, percent(routed(bed, name)), *timed))
    columns = "Task", "Setting", "Routed", "Time over one exact static decode", "One placement's"
    print(markdown(Table(environment.device_name("cpu"), columns, rows)))


if __name__ == "__main__":
    main()
