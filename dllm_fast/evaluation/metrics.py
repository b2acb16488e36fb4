"""The methods that a stored run can judge: their accuracies and costs, and which of them to use.

A method that the run can't know is left out.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from dllm_fast.declare import is_function
from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.evaluation.schema import (
    Entry,
    Graded,
    Json,
    Manifest,
    Scored,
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
    function: Callable[[Any], float]
    picks: dict[int, int]  # by query


@dataclasses.dataclass(frozen=True)
class Results:
    """What a run holds. `Run` documents it, and adds the calls that users make."""

    folder: Path
    manifest: Manifest = dataclasses.field(repr=False)
    records: list[Entry] = dataclasses.field(repr=False)
    added_scores: Mapping[str, AddedScore] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def settings(self) -> Json:
        return self.manifest["settings"]

    @property
    def scored(self) -> list[Scored]:
        return [record for record in self.records if is_scored(record)]

    @property
    def exhaustive(self) -> bool:
        # Whether every placement of every query was decoded.
        every = len(self.settings["positions"]) == self.settings["shots"] + 1
        return every and self.settings["search"]["name"] == "exhaustive"


class Method(NamedTuple):
    picks: list[int]  # the position that it answers each scored query from
    settings: Json  # where it differs from the run's own, as a run would store them

    @property
    def fixed(self) -> bool:
        return "positions" in self.settings


def known_positions(run: Results) -> list[int]:
    """Those that every query decoded. A search's survivors would be a biased sample."""
    records = run.scored
    every = range(run.settings["shots"] + 1) if records else ()
    return [p for p in every if all(record["placements"][p]["finished"] for record in records)]


def known_scores(run: Results) -> list[str]:
    """Those that every query stored. Records of version 1 have two, and choices only have one."""
    if run.settings.get("choices"):
        return ["average"]
    winners = [*map(winner, run.scored)]
    return [name for name in SCORES if all(confidence(p, name) is not None for p in winners)]


def fixed_places(run: Results) -> dict[int, Method]:
    alone = {"score": "average", "vote": None, "search": {"name": "exhaustive"}}
    return {
        p: Method([p] * len(run.scored), alone | {"positions": [p]}) for p in known_positions(run)
    }


def routed(run: Results) -> dict[str, Method]:
    """Those that compare placements, by their row in a report."""
    records, settings = run.scored, run.settings
    as_run = Method([record["position"] for record in records], {})
    added = {
        name: Method([picks[record["id"]] for record in records], {"score": score, "vote": None})
        for name, (score, picks) in run.added_scores.items()
    }
    if not run.exhaustive:
        return {_name_of_search(settings): as_run} | added

    found = {
        SCORES[name].method: Method(
            [best(_shortfalls(record, settings, name)) for record in records],
            {"score": name, "vote": None},
        )
        for name in known_scores(run)
    }
    if settings.get("vote") is not None:
        return found | added | {"Vote": as_run}
    if is_function(settings["score"]):
        found[settings["score"]] = as_run
    by_task = "text" if settings["task"] == "custom" else settings["task"]
    vote = Method(
        [_vote(record, settings) for record in records], {"score": "average", "vote": by_task}
    )
    return found | added | {"Vote": vote}


def grades(run: Results, method: Method) -> list[float]:
    pairs = zip(run.scored, method.picks, strict=True)
    return [bool(record["placements"][position]["correct"]) for record, position in pairs]


def _name_of_search(settings: Json) -> str:
    search = settings["search"]["name"]
    if search == "best_first" and len(settings["positions"]) == settings["shots"] + 1:
        return SCORES[settings["score"]].method
    return f"Routed ({search.replace('exhaustive', 'shortlist')})"


def _shortfalls(record: Scored, settings: Json, score: str) -> dict[int, float]:
    return {p["position"]: 1 - confidence(p, score) for p in contenders(record, settings)}


def _vote(record: Scored, settings: Json) -> int:
    answers = {p["position"]: p["answer"] for p in record["placements"]}
    return elect(_shortfalls(record, settings, "average"), answers)


def _candidates(run: Results) -> dict[str, Method]:
    """Vanilla first, and then the cheaper before the dearer."""
    names = {0: "Prefix"} | {run.settings["shots"]: VANILLA}
    places = {names.get(p, f"Position {p}"): m for p, m in reversed(fixed_places(run).items())}
    return places | (routed(run) if len(run.settings["positions"]) > 1 else {})


def decide(run: Results) -> tuple[Verdict, Method]:
    candidates = _candidates(run)
    verdict = judge({name: grades(run, method) for name, method in candidates.items()})
    return verdict, candidates[verdict.method]


def _verdict_summary(run: Results, routed_ratio: float | None) -> Json:
    """`routed_ratio` is the measured time of routing over that of a static decode."""
    verdict, method = decide(run)
    return dataclasses.asdict(verdict) | {
        "beats_vanilla": verdict.beats_vanilla,
        "accuracy": fmean(grades(run, method)),
        "position": method.picks[0] if method.fixed else None,
        "placements": 1 if method.fixed else len(run.settings["positions"]),
        "ratio_to_static": 1.0 if method.fixed else routed_ratio,
    }


def outcomes(run: Results) -> dict[str, list[float]]:
    """For each method, whether each scored query was right; for Random, how likely it is to be."""
    records, shots = run.scored, run.settings["shots"]
    if not records:
        return {}
    grid = [
        [bool(placement["correct"]) for placement in record["placements"]] for record in records
    ]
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


def _costs(records: list[Scored]) -> Json:
    """A share of a batch is no latency, so the two are never pooled or compared."""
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
    """Of the verdict's method, which is how new queries would be answered."""
    choices, records = run.settings["choices"], run.scored
    if not (choices and records):
        return None
    verdict, method = decide(run)
    answers = [record["placements"][p] for record, p in zip(records, method.picks, strict=True)]

    def truth(record: Scored, answer: Graded) -> str | None:
        """The grader has the last word, since a user's may accept more than the gold."""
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
    """What `dllm-fast report --json` prints. Accuracies are fractions of the scored queries."""
    records, found, known = run.scored, outcomes(run), known_positions(run)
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
        "failed": [{"id": r["id"], "error": r.get("error")} for r in run.records if "error" in r],
        "accuracy": accuracy,
        "interval": {method: wilson(value, len(records)) for method, value in accuracy.items()},
        "against_vanilla": ours and {"method": ours, **paired(found[ours], found["Vanilla"])},
        "average_confidence": by_position("average"),
        "decoded_confidence": by_position("decoded"),
        "cost": cost,
        "choices": choices_summary(run),
    }
