"""How much of the Oracle's lead each score, search and shortcut keeps, on the constructed model.

The model was built so that placement matters. It shows what a method does then, and not that LLaDA
behaves so. Every decode goes into a stored run, so the same command resumes.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.beds import (
    Bed,
    Call,
    Column,
    ExampleSet,
    Replayed,
    Shortcut,
    less,
    percent,
    searches,
    with_interval,
)
from dllm_fast import environment, route
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import Run
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.formats.tables import Table, markdown
from training import drift

BLOCKS = "blocks of 4"
SHORTCUTS = {
    "exact": Shortcut(),
    "threshold 0.99": Shortcut(threshold=0.99),
    "threshold 0.9": Shortcut(threshold=0.9),
    "examples cache": Shortcut(cache="examples"),
    "block cache": Shortcut(cache="block"),
    BLOCKS: Shortcut(block_length=4),
    f"{BLOCKS}, block cache": Shortcut(BLOCKS, block_length=4, cache="block"),
    f"{BLOCKS}, nested cache": Shortcut(BLOCKS, block_length=4, cache="nested"),
}


def constructed_bed(out: Path, sets: int, queries: int) -> Bed:
    drawn = (drift.example_set(f"test/{number}", queries) for number in range(sets))
    found = [ExampleSet(shown, [{"input": x, "output": y} for x, y in qs]) for shown, qs in drawn]
    return Bed(out / "constructed", str(drift.CHECKPOINT), "cipher", found)


class Lead(NamedTuple):
    """The Oracle's over the best static placement, both decoded exactly."""

    static: Column
    oracle: Column

    def share(self, column: Column) -> str:
        """What `column` keeps of it, with a 95% interval from resampling the queries."""
        gains = np.array([column, self.oracle], float) - self.static
        draws = np.random.default_rng(0).integers(len(column), size=(2000, len(column)))
        kept, lead = gains[:, draws].sum(2)
        if not lead.all():
            return "too few queries"
        low, high = np.percentile(100 * kept / lead, [2.5, 97.5])
        return f"{100 * gains[0].sum() / gains[1].sum():.0f}% ({low:.0f} to {high:.0f})"

    def cells(self, column: Column) -> tuple[str, str, str]:
        return with_interval(column), less(column, self.static), self.share(column)


_LEAD = "Accuracy", "Less best static", "Share"
_ROUTED = {score.method: {"score": name} for name, score in SCORES.items()} | {
    "Vote": {"vote": "cipher"}
}


def best_by_set(bed: Bed, run: Run) -> list[float]:
    """Each example set keeps the one placement that its own queries, in hindsight, like best."""
    found = outcomes(run)
    places = [found[f"Position {p}"] for p in range(drift.SHOTS + 1)]
    chosen = np.argmax([[*map(sum, bed.by_set(run, column))] for column in places], 0)
    return [places[chosen[r["id"] % len(bed.sets)]][i] for i, r in enumerate(run.scored)]


def timed_calls(bed: Bed, replayed: Mapping[str, Replayed]) -> dict[str, Call]:
    live = _ROUTED | {name: {"search": one.search} for name, one in replayed.items()}
    routes = {name: bed.call(route, SHORTCUTS["exact"], **how) for name, how in live.items()}
    return routes | bed.calls(SHORTCUTS)


def tables(bed: Bed, timed_queries: int) -> list[Table]:
    runs = {name: bed.run(name, shortcut) for name, shortcut in SHORTCUTS.items()}
    found = {name: outcomes(run) for name, run in runs.items()}
    exact, replayed = found["exact"], searches(runs["exact"])
    times = {n: f"{x:.2f}" for n, x in bed.times(timed_calls(bed, replayed), timed_queries).items()}
    lead = Lead(exact["Best static"], exact["Oracle"])

    # Vanilla and Prefix are positions, and Random is a chance, which no paired test takes.
    columns = {n: x for n, x in exact.items() if n not in ("Vanilla", "Prefix", "Random")}
    columns["Best static of each example set"] = best_by_set(bed, runs["exact"])
    methods = [(name, *lead.cells(column), times.get(name, "")) for name, column in columns.items()]
    by_search = [
        (name, *lead.cells(one.right), f"{one.decodes:.2f}", times[name])
        for name, one in replayed.items()
    ]
    by_shortcut = [
        (
            name,
            percent(own["Auto-ICL"]),
            less(own["Auto-ICL"], found[SHORTCUTS[name].against]["Auto-ICL"]),
            lead.share(own["Auto-ICL"]),
            times[name],
            percent(own["Best static"]),
            less(own["Auto-ICL"], own["Best static"]),
            times[f"{name}, static"],
        )
        for name, own in found.items()
    ]
    static = "Best static", "Routed less that", "Its time"
    return [
        Table(f"Methods, {len(lead.static)} queries", ("Method", *_LEAD, "Time"), methods),
        Table("Searches", ("Search", *_LEAD, "Decodes", "Time"), by_search),
        Table(
            "Shortcuts", ("Setting", "Routed", "Less exact", "Share", "Time", *static), by_shortcut
        ),
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs")
    add("--sets", type=int, default=10, help="of four examples, each with its own key")
    add("--queries", type=int, default=50, help="for each set")
    add("--timed-queries", type=int, default=10)
    options = parser.parse_args(arguments)
    found = tables(
        constructed_bed(options.out, options.sets, options.queries), options.timed_queries
    )
    print(f"Constructed model, {environment.device_name('cpu')}", *map(markdown, found), sep="\n\n")


if __name__ == "__main__":
    main()
