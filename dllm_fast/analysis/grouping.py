"""Which runs an analysis may pool, and which of their queries and placements it looks at.

Runs are pooled if they differ in one respect, and then on the queries that they share.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dllm_fast.evaluation.metrics import known_positions
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.schema import Json, Scored

Varied = Sequence[str]
EXAMPLES: Varied = ("examples", "own_examples")
SHOTS: Varied = (*EXAMPLES, "shots")
LENGTH: Varied = ("gen_length", "steps")
TASK: Varied = (
    *("task", "data", "template", "separator", "instruction", "stop"),
    *EXAMPLES,
    *LENGTH,
)


def conditions(run: Run) -> Json:
    """All that can change a query's answers. Weights and data count by content, not by name."""
    found: Json = run.settings | {
        "model": run.settings["fingerprint"] or run.settings["model"],
        "data": run.manifest["data"]["digest"],
        "examples": run.manifest["examples"],
    }
    ignored = ["limit", "seed", "example_seed", "attention", "traces"]
    ignored += ["tokenization"]  # some older runs say "whole", which is how every new run is made
    if run.exhaustive:  # both scores are stored, and the positions follow from the shots
        ignored += ["score", "positions"]
    if not found["sampler"]["temperature"] and found["sampler"]["order"] != "random":
        found["sampler"] = found["sampler"] | {"seed": None}
    return {key: value for key, value in found.items() if key not in ignored}


def families(
    runs: Iterable[Run], varied: Varied, held: Callable[[Run], Hashable] = lambda run: None
) -> list[list[Run]]:
    """The runs that have scores, grouped so that each group differs only in `varied`.

    `held` is anything else that a group must share. The order of the runs is kept.
    """
    groups = defaultdict(list)
    for run in runs:
        if run.scored:
            rest = {key: value for key, value in conditions(run).items() if key not in varied}
            groups[json.dumps(rest, sort_keys=True), held(run)].append(run)
    return list(groups.values())


def distinct(runs: Iterable[Run], value: Callable[[Run], Hashable]) -> list[Run]:
    """One run for each `value`: the one with the most scored queries, else the first."""
    chosen: dict[Hashable, Run] = {}
    for run in runs:
        rival = chosen.setdefault(value(run), run)
        if len(run.scored) > len(rival.scored):
            chosen[value(run)] = run
    return list(chosen.values())


def series(groups: Iterable[list[Run]], value: Callable[[Run], Hashable]) -> list[list[Run]]:
    """The groups that span two `value`s or more, cut down to the queries that all have scored."""
    found = []
    for group in groups:
        runs = distinct(group, value)
        shared = set.intersection(*({record["id"] for record in run.scored} for run in runs))
        if len(runs) > 1 and shared:
            found.append([_only(run, shared) for run in runs])
    return found


def _only(run: Run, ids: set[int]) -> Run:
    return dataclasses.replace(run, records=[r for r in run.records if r["id"] in ids])


def task_name(run: Run) -> str:
    task = run.settings["task"]
    return run.manifest["data"]["source"] if task == "custom" else task


def subject(run: Run) -> str:
    return f"{task_name(run)}, {run.settings['model']}"


def describe(run: Run) -> str:
    return "{}, {shots} shots, length {gen_length}".format(subject(run), **run.settings)


def provenance(runs: Sequence[Run]) -> str:
    """A sentence on what a series was computed from."""
    folders = ", ".join(str(run.folder) for run in runs)
    return f"On the {len(runs[0].scored):,} queries scored in each of {folders}."


def spread(records: list[Scored], most: int) -> list[Scored]:
    """At most `most`, evenly spaced: data sets are often sorted by subject."""
    count = min(most, len(records))
    return [records[i * len(records) // count] for i in range(count)]


def grades_vary(run: Run, positions: list[int]) -> bool:
    """Whether these placements gave both right and wrong answers."""
    return len({r["placements"][p]["correct"] for r in run.scored for p in positions}) > 1


def landmarks(run: Run) -> dict[int, str]:
    """The prefix, middle and trailing placements, as far as every query decoded them."""
    shots = run.settings["shots"]
    names = {shots // 2: "Middle"} | {0: "Prefix"} | {shots: "Trailing" if shots else "No examples"}
    return {p: f"{names[p]} (p = {p})" for p in known_positions(run) if p in names}


def disagreements(run: Run) -> list[Scored]:
    """Records whose finished placements differ: first in their grade, then only in their answer."""

    def differ(record: Scored, key: str) -> bool:
        return len({p.get(key) for p in record["placements"] if p["finished"]}) > 1

    found = [r for r in run.scored if differ(r, "correct") or differ(r, "answer")]
    return sorted(found, key=lambda record: not differ(record, "correct"))
