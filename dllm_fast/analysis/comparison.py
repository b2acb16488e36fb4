"""Which runs may be compared: those that differ in one respect, on the queries that they share."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dllm_fast.evaluation.store import Json, Run

Varied = Sequence[str]
EXAMPLES: Varied = ("examples", "example_seed")
SHOTS: Varied = ("examples", "shots")
LENGTH: Varied = ("gen_length", "steps")
TASK: Varied = (
    *("task", "data", "template", "separator", "instruction", "stop"),
    *EXAMPLES,
    *LENGTH,
)


def _conditions(run: Run) -> Json:
    """All that can change a query's answers. Weights and data count by content, not by name."""
    found = run.settings | {
        "model": run.settings["fingerprint"] or run.settings["model"],
        "data": run.manifest["data"]["digest"],
        "examples": run.manifest["examples"],
    }
    idle = ["limit", "seed", "attention", "traces"]
    if run.exhaustive:  # both scores are stored, and the positions follow from the shots
        idle += ["score", "positions"]
    if not found["sampler"]["temperature"] and found["sampler"]["order"] != "random":
        found["sampler"] = found["sampler"] | {"seed": None}
    return {key: value for key, value in found.items() if key not in idle}


def families(
    runs: Iterable[Run], varied: Varied, held: Callable[[Run], Hashable] = lambda run: None
) -> list[list[Run]]:
    """The runs that have scores, grouped so that each group differs only in `varied`.

    `held` is anything else that a group must share. The order of the runs is kept.
    """
    groups = defaultdict(list)
    for run in runs:
        if run.scored:
            rest = {key: value for key, value in _conditions(run).items() if key not in varied}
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
