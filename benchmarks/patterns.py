"""What a pattern does to the pocket model's accuracy, and how much of that is its order."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import pocket_bed
from benchmarks.beds import less, percent
from dllm_fast import Sampler, load, route_many
from dllm_fast.formats.tables import Table, show
from dllm_fast.tasks import get_task

PATTERNS = {
    "cipher": r"[A-Z]{8}",
    "arithmetic": r"[0-9](\n[-+*][0-9]=[0-9])+\n#### [0-9]",
    "sudoku": r"[1-4]{4}(\n[1-4]{4}){3}",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=90)
    parser.add_argument("--tasks", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    options, model, rows = parser.parse_args(arguments), load("pocket", "cpu"), []
    for name in options.tasks:
        task, sets = get_task(name), pocket_bed(Path(), name, options.queries).sets
        own = {n: getattr(task, n) for n in ("template", "instruction", "stop", "gen_length")}
        asked = [(row, examples) for examples, share in sets for row in share]
        inputs = [{"input": row["input"], "examples": examples} for row, examples in asked]
        sides = {  # a pattern stops where its answer ends, so they all do
            "free": {"sampler": Sampler(stop_early=True)},
            "free, from the left": {"sampler": Sampler(stop_early=True, order="left")},
            "pattern": {"regex": PATTERNS[name]},
        }
        right = {}
        for side, settings in sides.items():
            results = list(route_many(model, inputs, positions=[-1], score=None, **own, **settings))
            pairs = zip(results, asked, strict=True)
            right[side] = [task.grade(result.text, row) for result, (row, _) in pairs]
            passes = fmean(result.forward_passes for result in results)
            change = "" if side == "free" else less(right[side], right["free"])
            rows.append((name, side, percent(right[side]), change, f"{passes:.1f}"))
    columns = "Task", "Decode", "Right, %", "Against free", "Passes"
    show(Table(f"The query last, {options.queries} queries a task", columns, rows))


if __name__ == "__main__":
    main()
