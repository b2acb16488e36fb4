"""What routing, each search and each shortcut do to the pocket model's accuracy.

Every decode goes into a stored run, so the same command resumes, and `dllm-fast report` reads them.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.beds import Bed, ExampleSet, Shortcut, less, percent, searches, with_interval
from dllm_fast import environment
from dllm_fast.decoding.scores import SCORES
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
    "examples cache, refresh 8": Shortcut(cache="examples", refresh_every=8),
    "examples cache, threshold 0.99": Shortcut(cache="examples", threshold=0.99),
    "examples cache, threshold 0.9": Shortcut(cache="examples", threshold=0.9),
    "examples cache, threshold 0.9, stop early": Shortcut(
        cache="examples", threshold=0.9, stop_early=True
    ),
    "block cache": Shortcut(cache="block"),
    "block cache, refresh 4": Shortcut(cache="block", refresh_every=4),
    BLOCKS: Shortcut(block_length=8),
    f"{BLOCKS}, block cache": Shortcut(BLOCKS, block_length=8, cache="block"),
    f"{BLOCKS}, nested cache": Shortcut(BLOCKS, block_length=8, cache="nested"),
    f"{BLOCKS}, block cache, threshold 0.9": Shortcut(
        BLOCKS, block_length=8, cache="block", threshold=0.9
    ),
    f"{BLOCKS}, block cache, threshold 0.9, stop early": Shortcut(
        BLOCKS, block_length=8, cache="block", threshold=0.9, stop_early=True
    ),
}

Points = Mapping[str, tuple[float, float]]  # each setting's time and accuracy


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


def scores_table(runs: dict[str, Run]) -> Table:
    """How often each score ranks a right placement above a wrong one of the same query."""

    def ranks_right(run: Run, value: Any) -> str:
        wins = []
        for record in run.scored:
            histories, graded = run.histories(record), record["placements"]
            right, wrong = (
                [value(histories[p]) for p in histories if graded[p]["correct"] == grade]
                for grade in (True, False)
            )
            if right and wrong:
                wins.append(fmean((a > b) + (a == b) / 2 for a in right for b in wrong))
        return f"{fmean(wins):.0%} of {len(wins)} queries" if wins else ""

    def committed(history: Any) -> float:
        """The part of Eq. 6 that comes from positions already unmasked."""
        steps = range(len(history.step_confidence))
        masks = [(history.unmask_step >= step).mean() for step in steps]
        return -fmean(history.steps.doubt - masks * history.steps.masked_doubt)

    values = {name: lambda h, s=score: -s.shortfall(h) for name, score in SCORES.items()}
    values["average, over unmasked positions alone"] = committed
    rows = [(n, *(ranks_right(run, value) for run in runs.values())) for n, value in values.items()]
    return Table("Right above wrong, on queries with both", ("Score", *runs), rows)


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


def plot(routed: Mapping[str, Points], static: Mapping[str, Points], path: Path) -> None:
    """A line joins each setting's route to its static decode, the small end."""
    from dllm_fast.analysis.figures import style

    with style.house_style():
        subject = "pocket model. Large: five placements, routed by Eq. 6. Small: the query last"
        figure = style.canvas("Time against accuracy", subject, width=11, height=6)
        for axes, task in zip(figure.subplots(1, len(routed)), routed, strict=True):
            for index, (name, point) in enumerate(routed[task].items()):
                look = style.look(index) | {"linestyle": "none"}
                ends = zip(point, static[task][name], strict=True)
                axes.plot(*ends, color=look["color"], linewidth=0.6, alpha=0.5)
                axes.plot(*static[task][name], **look | {"markersize": 3})
                axes.plot(*point, label=name, **look | {"markersize": 7})
            axes.set(title=task, xlabel="Time over one exact static decode", xscale="log")
            axes.set_xticks([0.1, 0.3, 1, 3], ["0.1", "0.3", "1", "3"])
            axes.minorticks_off()
            style.percent_axis(axes)
            axes.grid(alpha=0.3)
        style.legend(figure, axes, columns=3)
        figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs, and for shortcuts.png")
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
    tables = [methods_table(beds, exact), scores_table(own), searches_table(own)]

    routed, static = {}, {}
    for task in TASKS:
        bed = pocket_bed(out, task, options.shortcut_queries)
        runs = {name: bed.run(name, shortcut) for name, shortcut in SHORTCUTS.items()}
        times = bed.times(bed.calls(SHORTCUTS), options.timed_queries)
        tables.append(shortcuts_table(task, runs, times))
        if options.confirm:
            names = ["exact", *(SHORTCUTS[n].against for n in options.confirm), *options.confirm]
            whole = {name: beds[task].run(name, SHORTCUTS[name]) for name in names}
            tables.append(shortcuts_table(task, whole, times))
        right = {name: run.summary()["accuracy"] for name, run in runs.items()}
        routed[task] = {n: (times[n], 100 * right[n]["Auto-ICL"]) for n in runs}
        static[task] = {n: (times[f"{n}, static"], 100 * right[n]["Vanilla"]) for n in runs}
    plot(routed, static, out / "shortcuts.png")
    print(environment.device_name("cpu"), *map(markdown, tables), sep="\n\n")


if __name__ == "__main__":
    main()
