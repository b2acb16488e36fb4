"""Decides which runs an analysis may pool, and which queries and placements it looks at.

Runs are pooled if they differ in only one respect, and then only on the queries that they share.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dllm_fast.evaluation.metrics import known_positions
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.schema import Json, ScoredRecord
from dllm_fast.models.identity import differing_part

Varied = Sequence[str]  # the keys of `conditions` in which the runs of one group may differ
EXAMPLES: Varied = ("examples", "own_examples")
SHOTS: Varied = (*EXAMPLES, "shots")
LENGTH: Varied = ("gen_length", "steps")
TASK: Varied = (
    *("task", "data", "template", "separator", "instruction", "stop"),
    *EXAMPLES,
    *LENGTH,
)


def conditions(run: Run) -> Json:
    """Return everything about a run that can change a query's answers.

    The weights and the data are identified by their content, and not by their names.
    """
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
    """Group the runs that have scored queries, so that a group's runs differ only in `varied`.

    `held` returns anything else that a group's runs must share. The order of the runs is kept.
    """
    scored = [run for run in runs if run.scored]
    # An earlier release's fingerprint has fewer parts, so it goes by the fullest that matches it.
    known = sorted((run.settings["fingerprint"] for run in scored), key=len, reverse=True)
    groups = defaultdict(list)
    for run in scored:
        rest = {key: value for key, value in conditions(run).items() if key not in varied}
        if own := run.settings["fingerprint"]:
            same = next(other for other in known if not differing_part("", own, "", other))
            rest |= {"model": same, "fingerprint": same}
        groups[json.dumps(rest, sort_keys=True), held(run)].append(run)
    return list(groups.values())


def distinct(runs: Iterable[Run], value: Callable[[Run], Hashable]) -> list[Run]:
    """Keep one run for each `value`: the first of the runs with the most scored queries."""
    chosen: dict[Hashable, Run] = {}
    for run in runs:
        best = chosen.setdefault(value(run), run)
        if len(run.scored) > len(best.scored):
            chosen[value(run)] = run
    return list(chosen.values())


def series(groups: Iterable[list[Run]], value: Callable[[Run], Hashable]) -> list[list[Run]]:
    """Return the groups that span at least two `value`s, with one run for each value.

    Each run is cut down to the queries that all runs of its group have scored.
    """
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
    """Return a sentence that names the queries and folders that a series was computed from."""
    folders = ", ".join(str(run.folder) for run in runs)
    return f"On the {len(runs[0].scored):,} queries scored in each of {folders}."


def spread(records: list[ScoredRecord], most: int) -> list[ScoredRecord]:
    """Return at most `most` records, evenly spaced, since data sets are often sorted by subject."""
    count = min(most, len(records))
    return [records[i * len(records) // count] for i in range(count)]


def grades_vary(run: Run, positions: list[int]) -> bool:
    """Return whether these placements gave both right and wrong answers."""
    return len({r["placements"][p]["correct"] for r in run.scored for p in positions}) > 1


def landmarks(run: Run) -> dict[int, str]:
    """Return labels for the prefix, middle and trailing placements that every query decoded."""
    shots = run.settings["shots"]
    names = {shots // 2: "Middle"} | {0: "Prefix"} | {shots: "Trailing" if shots else "No examples"}
    return {p: f"{names[p]} (p = {p})" for p in known_positions(run) if p in names}


def disagreements(run: Run) -> list[ScoredRecord]:
    """Return the records whose finished placements disagree.

    Records that differ in their grade come before records that differ only in their answer.
    """

    def differ(record: ScoredRecord, key: str) -> bool:
        return len({p.get(key) for p in record["placements"] if p["finished"]}) > 1

    found = [r for r in run.scored if differ(r, "correct") or differ(r, "answer")]
    return sorted(found, key=lambda record: not differ(record, "correct"))
