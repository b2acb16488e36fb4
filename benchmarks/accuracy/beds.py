"""The two small models on their tasks: the queries, their exact runs, and other ways to answer."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import dllm_fast
from benchmarks.accuracy.grades import Grades, kept
from benchmarks.measure import finished
from dllm_fast import Model, Race
from dllm_fast.evaluation import Run, evaluate
from dllm_fast.evaluation.selection import select
from dllm_fast.search import Search
from dllm_fast.search.calibration import COMPARED_SEARCHES, fit
from dllm_fast.search.replay import Replay
from dllm_fast.tasks import Task, get_task, sudoku
from training import drift

SHOTS = 4
SEARCHES = COMPARED_SEARCHES | {f"race, margin {Race.margin}": Race()}
_POCKET_SETS, _CONSTRUCTED_SETS = 3, 10  # of examples


class ExampleSet(NamedTuple):
    examples: Sequence[tuple[str, str]]
    queries: Sequence[Mapping[str, Any]]  # rows with an "input"


@dataclasses.dataclass(frozen=True)
class Bed:
    """A model and a task, whose queries are shared out among example sets.

    No query counts twice. Its answers are kept in `folder`, and graded in the order of the sets.
    """

    folder: Path
    model: Model
    task: Task
    sets: Sequence[ExampleSet]

    @classmethod
    def of(cls, name: str, queries: int, device: str, runs: Path) -> "Bed":
        """Return the bed of one of the pocket model's tasks, or the one named "constructed"."""
        sets = []
        if name == "constructed":
            checkpoint, task = str(drift.CHECKPOINT), get_task("cipher")
            count = min(_CONSTRUCTED_SETS, queries)
            for number in range(count):
                share = len(range(number, queries, count))
                shown, asked = drift.example_set(f"test/{number}", share)
                sets.append(ExampleSet(shown, [{"input": x, "output": y} for x, y in asked]))
        else:
            checkpoint, task = (
                "pocket",
                sudoku.with_clues(5) if name == "sudoku" else get_task(name),
            )
            for seed in range(min(_POCKET_SETS, queries)):
                chosen = select(task, shots=SHOTS, seed=seed)
                own = range(seed, queries, _POCKET_SETS)
                rows = [query.row for query in chosen.queries if query.id in own]
                sets.append(ExampleSet(chosen.examples, rows))
        model = dllm_fast.load(checkpoint, device, "float32")
        return cls(runs / f"{name} of {queries} on {device}", model, task, sets)

    def exact_run(self) -> Run:
        """Route every query exactly, and return the sets' runs as one."""
        records = []
        for number, (examples, queries) in enumerate(self.sets):
            out = self.folder / f"exact {number}"
            run = evaluate(self.model, self.task.name, out=out, data=queries, examples=examples)
            records += sorted(run.records, key=lambda record: record["id"])
        return dataclasses.replace(run, records=[x | {"id": i} for i, x in enumerate(records)])

    def grades(self, name: str, **settings: Any) -> Grades:
        """Return whether `route` gets each query right under `settings`, which `name` names."""
        task = self.task
        settings |= {x: getattr(task, x) for x in ("template", "instruction", "stop", "gen_length")}

        def answer() -> list[bool]:
            right = []
            for examples, rows in self.sets:
                texts = [row["input"] for row in rows]
                results = finished(dllm_fast.route_many(self.model, texts, examples, **settings))
                right += [task.grade(x.text, row) for x, row in zip(results, rows, strict=True)]
            return right

        return kept(self.folder / f"{name}.json", answer)


class Replayed(NamedTuple):
    grades: Grades
    decodes: float  # of T+1 passes, for the average query


def searches(run: Run, coverage: float) -> dict[str, Replayed]:
    """Replay every search on an exhaustive run's traces.

    The calibrated race takes its margin from each half of the queries, and is scored on the other.
    """
    records, size = run.scored, len(run.scored)
    histories = [run.histories(record) for record in records]
    replays = [Replay(one, "average") for one in histories]

    def replayed(trials: Sequence[tuple[Search, Sequence[int]]]) -> Replayed:
        right, passes = {}, []
        for search, queries in trials:
            for i in queries:
                end = replays[i].run(search)
                right[i] = records[i]["placements"][end.position]["correct"]
                passes.append(end.passes)
        return Replayed(
            [right[i] for i in range(size)], fmean(passes) / (run.settings["steps"] + 1)
        )

    order = random.Random(0).sample(range(size), size)
    races = [
        (fit([histories[i] for i in seen], run.conditions, coverage), unseen)
        for seen, unseen in permutations((order[: size // 2], order[size // 2 :]))
    ]
    found = {name: replayed([(search, range(size))]) for name, search in SEARCHES.items()}
    return found | {f"race, calibrated for {coverage:.0%}": replayed(races)}
