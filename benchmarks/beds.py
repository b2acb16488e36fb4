"""What the accuracy benchmarks share: a model on a task, its stored runs, and their times."""

import dataclasses
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import dllm_fast
from benchmarks.measure import medians
from dllm_fast import Model, Race, Sampler
from dllm_fast.evaluation import Run, evaluate
from dllm_fast.evaluation.statistics import paired, wilson
from dllm_fast.search import Search
from dllm_fast.search.calibration import COMPARED_SEARCHES, fit
from dllm_fast.search.replay import Replay
from dllm_fast.tasks import get_task

COVERAGE = 0.9
SEARCHES = COMPARED_SEARCHES | {f"race, margin {Race.margin}": Race()}

Column = Sequence[float]  # whether each query was right
Call = Callable[[str, Sequence[tuple[str, str]]], object]  # of a query and its examples


class Shortcut:
    """A sampler, and the shortcut that it is fair to judge it against."""

    def __init__(self, against: str = "exact", **sampler: Any) -> None:
        self.against, self.sampler = against, Sampler(**sampler)


class ExampleSet(NamedTuple):
    examples: Sequence[tuple[str, str]]
    queries: Sequence[Mapping[str, Any]]  # rows with an "input"


@cache
def _load(checkpoint: str) -> Model:
    return dllm_fast.load(checkpoint, "cpu", "float32")


@dataclasses.dataclass(frozen=True)
class Bed:
    """Queries shared out among example sets. Its runs and times are kept in `folder`."""

    folder: Path
    checkpoint: str
    task: str
    sets: Sequence[ExampleSet]

    def run(self, name: str, shortcut: Shortcut) -> Run:
        """Decode what is missing, and read it as one run, whose ids go round the sets."""
        model, records = _load(self.checkpoint), []
        for number, (examples, queries) in enumerate(self.sets):
            out = self.folder / re.sub(r",? ", "-", f"{name} {number} of {len(queries)}")
            run = evaluate(
                model, self.task, out=out, data=queries, examples=examples, sampler=shortcut.sampler
            )
            records += [r | {"id": r["id"] * len(self.sets) + number} for r in run.records]
        return dataclasses.replace(run, records=sorted(records, key=lambda record: record["id"]))

    def by_set(self, run: Run, column: Column) -> list[list[float]]:
        found: list[list[float]] = [[] for _ in self.sets]
        for record, right in zip(run.scored, column, strict=True):
            found[record["id"] % len(self.sets)].append(right)
        return found

    def call(self, function: Callable, shortcut: Shortcut, **settings: Any) -> Call:
        task = get_task(self.task)
        own = {n: getattr(task, n) for n in ("template", "instruction", "stop", "gen_length")}
        model = _load(self.checkpoint)
        return partial(function, model, **{"sampler": shortcut.sampler} | own | settings)

    def calls(self, shortcuts: Mapping[str, Shortcut]) -> dict[str, Call]:
        """Each shortcut's route and, as "NAME, static", its one decode with no final pass."""
        found = {}
        for name, shortcut in shortcuts.items():
            found[name] = self.call(dllm_fast.route, shortcut)
            found[f"{name}, static"] = self.call(dllm_fast.decode, shortcut, score=None)
        return found

    def times(self, calls: Mapping[str, Call], queries: int) -> dict[str, float]:
        """Each call's time over that of "exact, static", on the same queries, one at a time."""
        path = self.folder / "times.json"
        seconds = json.loads(path.read_text()) if path.exists() else {}
        if not calls.keys() <= seconds.keys():  # ratios hold only within one run, so time them all
            seconds = dict.fromkeys(calls, 0.0)
            for i in range(queries):
                examples, rows = self.sets[i % len(self.sets)]
                text = rows[i // len(self.sets)]["input"]
                turn = {name: partial(call, text, examples) for name, call in calls.items()}
                for name, span in medians(turn, "cpu", 1, warm=not i).items():
                    seconds[name] += span
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(seconds))
        return {name: span / seconds["exact, static"] for name, span in seconds.items()}


class Replayed(NamedTuple):
    search: Search
    right: Column
    decodes: float  # of T+1 passes, a query


def searches(run: Run, splits: int = 1) -> dict[str, Replayed]:
    """Every search by Eq. 6, replayed on an exhaustive run's traces.

    The calibrated race takes its margin from each half of the queries and is scored on the other.
    Its results are means over `splits` such halvings, and its `search` is one of those races.
    """
    records, size = run.scored, len(run.scored)
    histories = [run.histories(record) for record in records]
    replays = [Replay(one, "average") for one in histories]

    def replayed(trials: Sequence[tuple[Search, Sequence[int]]]) -> Replayed:
        right, passes = defaultdict(list), []
        for search, queries in trials:
            for i in queries:
                end = replays[i].run(search)
                right[i].append(records[i]["placements"][end.position]["correct"])
                passes.append(end.passes)
        column = [fmean(right[i]) for i in range(size)]
        return Replayed(search, column, fmean(passes) / (run.settings["steps"] + 1))

    rng, races = random.Random(0), []
    for _ in range(splits):
        order = rng.sample(range(size), size)
        for seen, unseen in permutations((order[: size // 2], order[size // 2 :])):
            races.append((fit([histories[i] for i in seen], run.conditions, COVERAGE), unseen))
    found = {name: replayed([(search, range(size))]) for name, search in SEARCHES.items()}
    return found | {f"race, calibrated for {COVERAGE:.0%}": replayed(races)}


def percent(column: Column) -> str:
    return f"{100 * fmean(column):.1f}"


def with_interval(column: Column) -> str:
    low, high = wilson(fmean(column), len(column))
    return f"{percent(column)} ({100 * low:.0f} to {100 * high:.0f})"


def less(ours: Column, theirs: Column) -> str:
    test: Any = paired(ours, theirs)
    return f"{100 * test['difference']:+.1f}, p = {test['p_value']:.2g}"
