"""`gen_length="auto"`: its accuracy against each task's set length, and its speed against 256."""

import argparse
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Any

import dllm_fast
from benchmarks.measure import medians
from dllm_fast import Model, RouteResult, Sampler, environment, route_many
from dllm_fast.evaluation.selection import select
from dllm_fast.evaluation.statistics import paired
from dllm_fast.formats.tables import Table, show
from dllm_fast.tasks import Task, get_task
from dllm_fast.tasks.sudoku import with_clues

TASKS = {
    "sudoku": with_clues(5),
    "arithmetic": get_task("arithmetic"),
    "cipher": get_task("cipher"),
}
EXACT, FAST = Sampler(), Sampler(cache="examples", threshold=0.99)
SETS = 3  # of examples, which share the queries out


def answered(
    model: Model, task: Task, queries: int, seed: int, gen_length: Any, sampler: Sampler
) -> list[tuple[bool, int]]:
    """Whether each query of one example set is right, and the length that it used."""
    chosen = select(task, shots=4, limit=queries, seed=seed)
    wording = {name: getattr(task, name) for name in ("template", "instruction", "stop")}
    texts, found = [query.input for query in chosen.queries], []
    results = route_many(model, texts, chosen.examples, gen_length, sampler=sampler, **wording)
    for query, result in zip(chosen.queries, results, strict=True):
        if not isinstance(result, RouteResult):
            raise result
        found.append((task.grade(result.text, query.row), result.gen_length))
    return found


def accuracy(model: Model, names: list[str], queries: int, sampler: Sampler) -> Table:
    rows = []
    for name in names:
        task = TASKS[name]
        fixed, auto = (
            [
                x
                for seed in range(SETS)
                for x in answered(model, task, queries // SETS, seed, length, sampler)
            ]
            for length in (task.gen_length, "auto")
        )
        theirs, ours = ([right for right, _ in found] for found in (fixed, auto))
        test: Any = paired(ours, theirs)
        lengths = sorted(Counter(length for _, length in auto).items())
        rows.append(
            (
                name,
                f"{100 * fmean(theirs):.1f} at {task.gen_length}",
                f"{100 * fmean(ours):.1f}",
                f"{100 * test['difference']:+.1f}, p = {test['p_value']:.2g}",
                ", ".join(f"{length} ({count})" for length, count in lengths),
            )
        )
    columns = ("Task", "Set length", "auto", "Difference", "Lengths used (queries)")
    title = f"Accuracy in percent, {queries // SETS * SETS} queries a task"
    return Table(title, columns, rows, ["Target: within 2 points."])


def speed(model: Model, queries: int, rounds: int) -> Table:
    """The cipher's answers have 8 letters."""
    works = {
        str(length): partial(answered, model, TASKS["cipher"], queries, 0, length, EXACT)
        for length in (256, "auto")
    }
    works["auto"]()
    seconds = medians(works, "cpu", rounds, warm=False)
    rows = [(n, f"{s / queries:.3g}", f"{seconds['256'] / s:.1f}") for n, s in seconds.items()]
    columns = ("gen_length", "Seconds a query", "Times as fast")
    return Table(environment.device_name("cpu"), columns, rows, ["Target: 5."])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--queries", type=int, default=99)
    parser.add_argument("--exact", action="store_true", help="Score with no cache or threshold.")
    parser.add_argument("--timed-queries", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    model = dllm_fast.load("pocket", "cpu")
    if options.tasks:
        show(accuracy(model, options.tasks, options.queries, EXACT if options.exact else FAST))
    if options.timed_queries:
        show(speed(model, options.timed_queries, options.rounds))


if __name__ == "__main__":
    main()
