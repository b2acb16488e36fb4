"""Computes each method's accuracy and cost from a stored run, and which method to use.

A method picks one placement for each query. A method that needs placements or scores which the run
didn't store is left out.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from dllm_fast.declare import is_function
from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.evaluation.schema import (
    Json,
    Manifest,
    QueryRecord,
    ScoredRecord,
    StoredPlacement,
    confidence,
    contenders,
    is_scored,
    winner,
)
from dllm_fast.evaluation.statistics import (
    VANILLA,
    Verdict,
    by_class,
    by_share_answered,
    judge,
    paired,
    wilson,
)


class AddedScore(NamedTuple):
    """A user's score function, with the position that it picks for each query's id."""

    function: Callable[[Any], float]
    picks: dict[int, int]


@dataclasses.dataclass(frozen=True)
class Results:
    """The data of a run. Its subclass `Run` documents the fields and adds the public calls."""

    folder: Path
    manifest: Manifest = dataclasses.field(repr=False)
    records: list[QueryRecord] = dataclasses.field(repr=False)
    added_scores: Mapping[str, AddedScore] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def settings(self) -> Json:
        return self.manifest["settings"]

    @property
    def scored(self) -> list[ScoredRecord]:
        return [record for record in self.records if is_scored(record)]

    @property
    def exhaustive(self) -> bool:
        """Whether every placement of every query was decoded."""
        every = len(self.settings["positions"]) == self.settings["shots"] + 1
        return every and self.settings["search"]["name"] == "exhaustive"


class Method(NamedTuple):
    """One way of picking a placement for each query, such as Vanilla or Auto-ICL."""

    picks: list[int]  # the position that it answers each scored query from
    settings: Json  # its settings that differ from the run's, in the form that a run stores


def known_positions(run: Results) -> list[int]:
    """Return the positions that every query decoded. A search's survivors are a biased sample."""
    records = run.scored
    every = range(run.settings["shots"] + 1) if records else ()
    return [p for p in every if all(record["placements"][p]["finished"] for record in records)]


def known_scores(run: Results) -> list[str]:
    """Return the scores that every query stored. Version 1 has two, and choices have only one."""
    if run.settings["choices"]:
        return ["average"]
    winners = [*map(winner, run.scored)]
    return [name for name in SCORES if all(confidence(p, name) is not None for p in winners)]


def fixed_places(run: Results) -> dict[int, Method]:
    """Return the methods that always answer from the same position, by that position."""
    alone = {"score": "average", "vote": None, "search": {"name": "exhaustive"}}
    return {
        p: Method([p] * len(run.scored), alone | {"positions": [p]}) for p in known_positions(run)
    }


def routed(run: Results) -> dict[str, Method]:
    """Return the methods that compare placements, by the name of their row in a report."""
    records, settings = run.scored, run.settings
    as_run = Method([record["position"] for record in records], {})
    added = {
        name: Method([picks[record["id"]] for record in records], {"score": score, "vote": None})
        for name, (score, picks) in run.added_scores.items()
    }
    if not run.exhaustive:
        search = settings["search"]["name"]
        if search == "best_first" and len(settings["positions"]) == settings["shots"] + 1:
            return {SCORES[settings["score"]].method: as_run} | added  # best-first is exact
        return {f"Routed ({search.replace('exhaustive', 'shortlist')})": as_run} | added

    found = {
        SCORES[name].method: Method(
            [best(_shortfalls(record, settings, name)) for record in records],
            {"score": name, "vote": None},
        )
        for name in known_scores(run)
    }
    if settings["vote"] is not None:
        return found | added | {"Vote": as_run}
    if is_function(settings["score"]):
        found[settings["score"]] = as_run
    by_task = "text" if settings["task"] == "custom" else settings["task"]
    picks = [_vote(record, settings) for record in records]
    return found | added | {"Vote": Method(picks, {"score": "average", "vote": by_task})}


def grades(run: Results, method: Method) -> list[float]:
    """Return whether a method gets each scored query right."""
    pairs = zip(run.scored, method.picks, strict=True)
    return [bool(record["placements"][position]["correct"]) for record, position in pairs]


def _shortfalls(record: ScoredRecord, settings: Json, score: str) -> dict[int, float]:
    return {p["position"]: 1 - confidence(p, score) for p in contenders(record, settings)}


def _vote(record: ScoredRecord, settings: Json) -> int:
    answers = {p["position"]: p["answer"] for p in record["placements"]}
    return elect(_shortfalls(record, settings, "average"), answers)


def decide(run: Results) -> tuple[Verdict, Method]:
    """Return the run's verdict, and the method that the verdict names."""
    # Earlier candidates win ties, so Vanilla comes first, and fixed places come before routing.
    names = {0: "Prefix"} | {run.settings["shots"]: VANILLA}
    candidates = {names.get(p, f"Position {p}"): m for p, m in reversed(fixed_places(run).items())}
    if len(run.settings["positions"]) > 1:
        candidates |= routed(run)
    verdict = judge({name: grades(run, method) for name, method in candidates.items()})
    return verdict, candidates[verdict.method]


def _verdict_summary(run: Results, routed_ratio: float | None) -> Json:
    """Return a summary's verdict. `routed_ratio` is routing's time over a static decode's."""
    verdict, method = decide(run)
    fixed = "positions" in method.settings  # such a method needs only one decode
    return dataclasses.asdict(verdict) | {
        "beats_vanilla": verdict.beats_vanilla,
        "accuracy": fmean(grades(run, method)),
        "position": method.picks[0] if fixed else None,
        "placements": 1 if fixed else len(run.settings["positions"]),
        "ratio_to_static": 1.0 if fixed else routed_ratio,
    }


def outcomes(run: Results) -> dict[str, list[float]]:
    """Return whether each method got each scored query right. Random has probabilities instead."""
    records, shots = run.scored, run.settings["shots"]
    if not records:
        return {}
    grid = [[bool(p["correct"]) for p in record["placements"]] for record in records]
    static = {p: grades(run, method) for p, method in fixed_places(run).items()}
    found = {name: static[p] for name, p in (("Vanilla", shots), ("Prefix", 0)) if p in static}
    if run.exhaustive:
        found["Random"] = [fmean(row) for row in grid]
    found |= {f"Position {p}": column for p, column in static.items()}
    if run.exhaustive:
        found["Best static"] = max(reversed(static.values()), key=sum)
    found |= {name: grades(run, method) for name, method in routed(run).items()}
    if run.exhaustive:
        found["Oracle"] = [any(row) for row in grid]
    return found


def _median(values: list[float]) -> float | None:
    return median(values) if values else None


def _costs(records: list[ScoredRecord]) -> Json:
    """Return the times and passes of a query.

    A query's share of a batch is not a latency, so the two kinds of time are never pooled.
    """
    shared = [record["seconds"] for record in records if record.get("shared")]
    alone = [record for record in records if not record.get("shared")]
    timed = [record for record in alone if "static_seconds" in record]
    tokens = sum(winner(record)["answer_length"] for record in records)
    return {
        "seconds": _median([record["seconds"] for record in alone]),
        "shared_queries": len(shared),
        "shared_seconds": _median(shared),
        "forward_passes": fmean(record["forward_passes"] for record in records),
        "answer_tokens_per_second": tokens / sum(record["seconds"] for record in records),
        "static_queries": len(timed),
        "static_seconds": _median([r["static_seconds"] for r in timed]),
        "ratio_to_static": _median([r["seconds"] / r["static_seconds"] for r in timed]),
    }


def choices_summary(run: Results) -> Json | None:
    """Return the results by class of a run with choices, or None for any other run.

    They are the results of the verdict's method, since that method would answer new queries.
    """
    choices, records = run.settings["choices"], run.scored
    if not (choices and records):
        return None
    verdict, method = decide(run)
    answers = [record["placements"][p] for record, p in zip(records, method.picks, strict=True)]

    def truth(record: ScoredRecord, answer: StoredPlacement) -> str | None:
        """Return the true class. A right pick is true, as a grader may accept more than golds."""
        if answer["correct"]:
            return answer["text"]
        return record["gold"] if record["gold"] in set(choices) - {answer["text"]} else None

    picks = [answer["text"] for answer in answers]
    sure = [(answer["probabilities"] or {})[answer["text"]] for answer in answers]
    return {
        "method": verdict.method,
        **by_class(choices, [*map(truth, records, answers)], picks),
        "answered": by_share_answered(sure, grades(run, method)),
    }


def summarize(run: Results) -> Json:
    """Return what `report --json` prints. Accuracies are fractions of the scored queries."""
    records, known = run.scored, known_positions(run)
    found = outcomes(run)
    accuracy = {method: fmean(column) for method, column in found.items()}

    def by_position(score: str) -> list[float | None]:
        return [
            fmean(confidence(record["placements"][p], score) for record in records)
            if p in known
            else None
            for p in range(run.settings["shots"] + 1)
        ]

    ours = next(iter(routed(run))) if "Vanilla" in found else None
    cost = _costs(records) if records else None
    return {
        "run": str(run.folder),
        "verdict": cost and _verdict_summary(run, cost["ratio_to_static"]),
        **{key: run.settings[key] for key in ("task", "model", "shots", "gen_length")},
        **{key: run.settings[key] for key in ("steps", "dtype", "sampler", "search")},
        "quantize": run.manifest["loading"].get("quantize"),
        "own_examples": bool(run.settings["own_examples"]),
        "data": run.manifest["data"]["source"],
        "queries": run.manifest["queries"],
        "scored": len(records),
        "out_of_masks": sum(winner(r).get("finish_reason") == "length" for r in records),
        "failed": [{"id": r["id"], "error": r.get("error")} for r in run.records if "error" in r],
        "accuracy": accuracy,
        "interval": {method: wilson(value, len(records)) for method, value in accuracy.items()},
        "against_vanilla": ours and {"method": ours, **paired(found[ours], found["Vanilla"])},
        "average_confidence": by_position("average"),
        "decoded_confidence": by_position("decoded"),
        "cost": cost,
        "choices": choices_summary(run),
    }
