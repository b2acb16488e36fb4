"""What routing, each search and each shortcut do to the pocket model's accuracy.

Every decode goes into a stored run, so the same command resumes, and `dllm-fast report` reads them.
"""

import argparse
import dataclasses
import json
import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import dllm_fast
from benchmarks.measure import medians
from dllm_fast import Model, Race, Sampler, environment
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import Run, read_run
from dllm_fast.evaluation.experiment import Experiment, plan_experiment
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.runner import evaluate
from dllm_fast.evaluation.statistics import paired, wilson
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.routing.programs import decode_one as decode_all
from dllm_fast.search.calibration import SHORTCUTS, fit
from dllm_fast.search.replay import Replay

TASKS: dict[str, dict[str, Any]] = {"sudoku": {"clues": 5}, "arithmetic": {}, "cipher": {}}
SETS = 3  # of examples. They share the queries out, so that no query counts twice.
COVERAGE = 0.9
SAMPLERS = {
    "exact": Sampler(),
    "stop early": Sampler(stop_early=True),
    "threshold 0.99": Sampler(threshold=0.99),
    "threshold 0.9": Sampler(threshold=0.9),
    "examples": Sampler(cache="examples"),
    "examples, refresh 8": Sampler(cache="examples", refresh_every=8),
    "examples, threshold 0.99": Sampler(cache="examples", threshold=0.99),
    "examples, threshold 0.9": Sampler(cache="examples", threshold=0.9),
    "examples, threshold 0.9, stop early": Sampler(
        cache="examples", threshold=0.9, stop_early=True
    ),
    "block": Sampler(cache="block"),
    "block, refresh 4": Sampler(cache="block", refresh_every=4),
    "block of 8": Sampler(cache="block", block_length=8),
    "block of 8, threshold 0.9": Sampler(cache="block", block_length=8, threshold=0.9),
    "block of 8, threshold 0.9, stop early": Sampler(
        cache="block", block_length=8, threshold=0.9, stop_early=True
    ),
}


def jobs(out: Path, task: str, setting: str, queries: int, **source: Any) -> list[Experiment]:
    """A job for each example set. Fewer `queries` are the first of more."""
    found, label = [], Path(source["data"]).stem if "data" in source else task
    for seed in range(SETS):
        folder = out / f"{label}-{setting.replace(',', '').replace(' ', '-')}-{seed}"
        job = plan_experiment(task, folder, {"sampler": SAMPLERS[setting]}, seed=seed, **source)
        share = [q for q in job.selection.queries if q.id < queries and q.id % SETS == seed]
        selection = dataclasses.replace(job.selection, queries=share)
        found += [dataclasses.replace(job, selection=selection)] if share else []
    return found


def pooled(model: Model, parts: Sequence[Experiment]) -> Run:
    """Run what is missing, and read the example sets as one run."""
    records = []
    for job in parts:
        evaluate(job, lambda: model)
        run, ids = read_run(job.folder), {query.id for query in job.selection.queries}
        records += [record for record in run.records if record["id"] in ids]
    return dataclasses.replace(run, records=sorted(records, key=lambda record: record["id"]))


def _with_interval(column: Sequence[float]) -> str:
    low, high = wilson(fmean(column), len(column))
    return f"{100 * fmean(column):.1f} ({100 * low:.0f} to {100 * high:.0f})"


def _less(ours: Sequence[float], theirs: Sequence[float]) -> str:
    test: Any = paired(ours, theirs)
    return f"{100 * test['difference']:+.1f}, p = {test['p_value']:.2g}"


def methods_table(runs: dict[str, Run]) -> Table:
    found = [outcomes(run) for run in runs.values()]
    rows = [("Queries", *(str(len(run.scored)) for run in runs.values()))]
    rows += [(method, *(_with_interval(f[method]) for f in found)) for method in found[0]]
    for other in ("Vanilla", "Decoded confidence"):
        rows.append((f"Auto-ICL less {other}", *(_less(f["Auto-ICL"], f[other]) for f in found)))

    def by_set(run: Run, column: Sequence[float]) -> str:
        pairs = list(zip(run.scored, column, strict=True))
        sets = ([x for record, x in pairs if record["id"] % SETS == s] for s in range(SETS))
        return ", ".join(f"{100 * fmean(right):.0f}" for right in sets)

    vanilla = (by_set(run, f["Vanilla"]) for run, f in zip(runs.values(), found, strict=True))
    return Table("Methods", ("Method", *runs), [*rows, ("Vanilla, by example set", *vanilla)])


def _searches(run: Run, splits: int) -> Iterator[tuple[str, float, float]]:
    """Each search's decodes and accuracy. A calibrated race is scored on unseen queries."""
    queries = [(run.histories(record), record["placements"]) for record in run.scored]

    def score(search: Any, sample: Sequence[Any]) -> tuple[float, float]:
        ends = [(Replay(histories, "average").run(search), graded) for histories, graded in sample]
        decodes = fmean(end.passes for end, _ in ends) / (run.settings["steps"] + 1)
        return decodes, fmean(graded[end.position]["correct"] for end, graded in ends)

    for name, search in (SHORTCUTS | {f"race, margin {Race.margin}": Race()}).items():
        yield name, *score(search, queries)
    rng, half, scores = random.Random(0), len(queries) // 2, []
    for _ in range(splits):
        split = rng.sample(queries, len(queries))
        for seen, unseen in ((split[:half], split[half:]), (split[half:], split[:half])):
            scores.append(score(fit([h for h, _ in seen], run.conditions, COVERAGE), unseen))
    decodes, right = map(fmean, zip(*scores, strict=True))
    yield f"race, calibrated for {COVERAGE:.0%}", decodes, right


def searches_table(runs: dict[str, Run], splits: int = 2) -> Table:
    columns = zip(*(_searches(run, splits) for run in runs.values()), strict=True)
    rows = [
        (cells[0][0], *(f"{100 * right:.1f} at {decodes:.2f}" for _, decodes, right in cells))
        for cells in columns
    ]
    return Table("Searches: accuracy at decodes", ("Search", *runs), rows)


def time_settings(model: Model, out: Path, task: str, queries: int) -> dict[str, float]:
    """Each setting's routing time over one exact static decode's, on the same queries."""
    path = out / f"{task}-times.json"
    if not path.exists():
        works = {}
        for name in SAMPLERS:
            parts = jobs(out, task, name, queries, **TASKS[task])
            works[name] = [j.request(model, q) for j in parts for q in j.selection.queries]
        works["static"] = [request.under(request.settings.static()) for request in works["exact"]]
        seconds = dict.fromkeys(works, 0.0)
        for i in range(queries):
            turn = {name: partial(decode_all, requests[i]) for name, requests in works.items()}
            for name, span in medians(turn, model.device, 1, warm=not i).items():
                seconds[name] += span
        path.write_text(json.dumps({name: x / seconds["static"] for name, x in seconds.items()}))
    return json.loads(path.read_text())


def shortcuts_table(task: str, runs: dict[str, Run], times: dict[str, float]) -> Table:
    exact, rows = outcomes(runs["exact"])["Auto-ICL"], []
    for name, run in runs.items():
        found, settings = outcomes(run), run.settings
        places = (fmean(found[f"Position {p}"]) for p in range(settings["shots"] + 1))
        decodes = fmean(r["forward_passes"] for r in run.scored) / (settings["steps"] + 1)
        routed = f"{100 * fmean(found['Auto-ICL']):.1f}", _less(found["Auto-ICL"], exact)
        by_place = " ".join(f"{100 * x:.0f}" for x in places)
        rows.append((name, f"{times[name]:.2f}", f"{decodes:.2f}", by_place, *routed))
    columns = "Setting", "Time", "Decodes", "By placement", "Routed", "Less exact"
    return Table(f"Shortcuts on {task}, {len(exact)} queries", columns, rows)


def plot(runs: dict[str, dict[str, Run]], times: dict[str, dict[str, float]], path: Path) -> None:
    from dllm_fast.analysis.figures import style

    with style.house_style():
        subject = "pocket model, five placements, routed by Eq. 6"
        figure = style.canvas("Time against accuracy", subject, width=10, height=4.8)
        for axes, task in zip(figure.subplots(1, len(runs)), runs, strict=True):
            for index, (name, run) in enumerate(runs[task].items()):
                right = 100 * fmean(outcomes(run)["Auto-ICL"])
                look = style.look(index) | {"linestyle": "none", "markersize": 7}
                axes.plot(times[task][name], right, label=name, **look)
            vanilla = 100 * fmean(outcomes(runs[task]["exact"])["Vanilla"])
            axes.plot(1, vanilla, "k+", markersize=12, label="one exact static decode")
            axes.set(title=task, xlabel="Time over one exact static decode", xlim=(0, None))
            style.percent_axis(axes)
            axes.grid(alpha=0.3)
        style.legend(figure, axes, columns=4)
        figure.savefig(path, dpi=100)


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
        return f"{100 * fmean(wins):.0f} of {len(wins)}" if wins else ""

    def committed(history: Any) -> float:
        """The part of Eq. 6 that comes from positions already unmasked."""
        steps = range(len(history.step_confidence))
        masks = [(history.unmask_step >= step).mean() for step in steps]
        return -fmean(history.steps.doubt - masks * history.steps.masked_doubt)

    values = {name: lambda h, s=score: -s.shortfall(h) for name, score in SCORES.items()}
    values["average, over unmasked positions alone"] = committed
    rows = [(n, *(ranks_right(run, value) for run in runs.values())) for n, value in values.items()]
    return Table("Right above wrong, in percent of queries with both", ("Score", *runs), rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs, and for shortcuts.png")
    add("--queries", type=int, default=500, help="a task, for the methods and the searches")
    add("--shortcut-queries", type=int, default=99)
    add("--timed-queries", type=int, default=3)
    add(
        "--confirm", nargs="*", default=[], choices=SAMPLERS, help="shortcuts to run on all queries"
    )
    add("--sudoku", type=Path, nargs="*", default=[], help="more Sudoku files, such as Dream's")
    options = parser.parse_args(arguments)
    model, out = dllm_fast.load("pocket", "cpu"), options.out

    def runs_of(setting: str, queries: int) -> dict[str, Run]:
        return {t: pooled(model, jobs(out, t, setting, queries, **how)) for t, how in TASKS.items()}

    exact = runs_of("exact", options.queries)
    files = {
        path.stem: pooled(model, jobs(out, "sudoku", "exact", options.queries, data=path))
        for path in options.sudoku
    }
    tables = [methods_table(exact | files), scores_table(exact), searches_table(exact)]
    by_setting = {name: runs_of(name, options.shortcut_queries) for name in SAMPLERS}
    by_task = {task: {name: runs[task] for name, runs in by_setting.items()} for task in TASKS}
    times = {task: time_settings(model, out, task, options.timed_queries) for task in TASKS}
    tables += [shortcuts_table(task, by_task[task], times[task]) for task in TASKS]
    whole = {name: runs_of(name, options.queries) for name in options.confirm}
    for task in TASKS if whole else ():
        runs = {"exact": exact[task]} | {name: runs[task] for name, runs in whole.items()}
        tables.append(shortcuts_table(task, runs, times[task]))
    plot(by_task, times, out / "shortcuts.png")
    print(environment.device_name("cpu"), *map(markdown, tables), sep="\n\n")


if __name__ == "__main__":
    main()
