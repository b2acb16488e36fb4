"""What routing, each search and each shortcut do to the pocket model's accuracy.

Every decode goes into a stored run, so the same command resumes, and `dllm-fast report` reads them.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.beds import Bed, ExampleSet, Shortcut, less, percent, searches, with_interval
from dllm_fast import environment
from dllm_fast.evaluation import Run
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.selection import select
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.tasks import get_task, sudoku

TASKS: dict[str, dict[str, Any]] = {"sudoku": {"clues": 5}, "arithmetic": {}, "cipher": {}}
SETS = 3  # of examples. They share the queries out, so that no query counts twice.
SHOTS = 4
BLOCKS = "blocks of 8"
SHORTCUTS = {
    "exact": Shortcut(),
    "stop early": Shortcut(stop_early=True),
    "threshold 0.99": Shortcut(threshold=0.99),
    "threshold 0.9": Shortcut(threshold=0.9),
    "examples cache": Shortcut(cache="examples"),
    "block cache": Shortcut(cache="block"),
    "block cache, refresh 4": Shortcut(cache="block", refresh_every=4),
    BLOCKS: Shortcut(block_length=8),
    f"{BLOCKS}, block cache": Shortcut(BLOCKS, block_length=8, cache="block"),
    f"{BLOCKS}, nested cache": Shortcut(BLOCKS, block_length=8, cache="nested"),
}


def pocket_bed(out: Path, name: str, queries: int, data: Path | None = None) -> Bed:
    """The first `queries` of a task, or of a file of its rows."""
    clues = TASKS[name].get("clues")
    task, sets = sudoku.with_clues(clues) if clues else get_task(name), []
    for seed in range(SETS):
        chosen = select(task, data=data, shots=SHOTS, seed=seed)
        share = [q.row for q in chosen.queries if q.id < queries and q.id % SETS == seed]
        sets.append(ExampleSet(chosen.examples, share))
    return Bed(out / (data.stem if data else name), "pocket", name, sets)


def methods_table(beds: dict[str, Bed], runs: dict[str, Run]) -> Table:
    found = [outcomes(run) for run in runs.values()]
    rows = [("Queries", *(str(len(run.scored)) for run in runs.values()))]
    rows += [(method, *(with_interval(f[method]) for f in found)) for method in found[0]]
    for other in ("Vanilla", "Decoded confidence"):
        rows.append((f"Auto-ICL less {other}", *(less(f["Auto-ICL"], f[other]) for f in found)))
    by_set = (beds[n].by_set(runs[n], f["Vanilla"]) for n, f in zip(runs, found, strict=True))
    vanilla = (", ".join(f"{100 * fmean(right):.0f}" for right in sets) for sets in by_set)
    return Table("Methods", ("Method", *runs), [*rows, ("Vanilla, by example set", *vanilla)])


def searches_table(runs: dict[str, Run]) -> Table:
    found = [searches(run, splits=2) for run in runs.values()]
    rows = [
        (name, *(f"{percent(f[name].right)} at {f[name].decodes:.2f}" for f in found))
        for name in found[0]
    ]
    return Table("Searches: accuracy at decodes", ("Search", *runs), rows)


def shortcuts_table(task: str, runs: dict[str, Run], times: dict[str, float]) -> Table:
    """A route is set against the exact one with the same blocks, and beside its static decode."""
    found, rows = {name: outcomes(run) for name, run in runs.items()}, []
    for name, own in found.items():
        routed, exact = own["Auto-ICL"], found[SHORTCUTS[name].against]["Auto-ICL"]
        static = percent(own["Vanilla"]), f"{times[f'{name}, static']:.2f}"
        rows.append((name, percent(routed), f"{times[name]:.2f}", less(routed, exact), *static))
    columns = "Setting", "Routed", "Time", "Less exact", "Static", "Its time"
    return Table(f"Shortcuts on {task}, {len(routed)} queries", columns, rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs")
    add("--queries", type=int, default=500, help="a task, for the methods and the searches")
    add("--shortcut-queries", type=int, default=99)
    add("--timed-queries", type=int, default=15)
    add("--confirm", nargs="*", default=[], choices=SHORTCUTS, help="to run on all queries too")
    add("--sudoku", type=Path, nargs="*", default=[], help="more Sudoku files, such as Dream's")
    options = parser.parse_args(arguments)
    out = options.out

    beds = {task: pocket_bed(out, task, options.queries) for task in TASKS}
    beds |= {path.stem: pocket_bed(out, "sudoku", options.queries, path) for path in options.sudoku}
    exact = {name: bed.run("exact", SHORTCUTS["exact"]) for name, bed in beds.items()}
    own = {task: exact[task] for task in TASKS}
    tables = [methods_table(beds, exact), searches_table(own)]

    for task in TASKS:
        bed = pocket_bed(out, task, options.shortcut_queries)
        runs = {name: bed.run(name, shortcut) for name, shortcut in SHORTCUTS.items()}
        times = bed.times(bed.calls(SHORTCUTS), options.timed_queries)
        tables.append(shortcuts_table(task, runs, times))
        if options.confirm:
            names = ["exact", *(SHORTCUTS[n].against for n in options.confirm), *options.confirm]
            whole = {name: beds[task].run(name, SHORTCUTS[name]) for name in names}
            tables.append(shortcuts_table(task, whole, times))
    print(environment.device_name("cpu"), *map(markdown, tables), sep="\n\n")


if __name__ == "__main__":
    main()
