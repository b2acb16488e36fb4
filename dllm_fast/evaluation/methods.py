"""The ways of choosing a placement that a stored run can judge, and that `route` can repeat."""

from typing import NamedTuple

from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.evaluation.shapes import Json, is_function
from dllm_fast.evaluation.store import Run


class Method(NamedTuple):
    picks: list[int]  # the position that it answers each scored query from
    settings: Json  # where it differs from the run's own, as a run would store them

    @property
    def fixed(self) -> bool:
        return "positions" in self.settings


def known_positions(run: Run) -> list[int]:
    """Those that every query decoded. A search's survivors would be a biased sample."""
    records = run.scored
    every = range(run.settings["shots"] + 1) if records else ()
    return [p for p in every if all(record["placements"][p]["finished"] for record in records)]


def known_scores(run: Run) -> list[str]:
    """Those that every query stored. Records of version 1 have two, and choices only have one."""
    if run.settings.get("choices"):
        return ["average"]
    firsts = [record["placements"][0] for record in run.scored]
    return [name for name in SCORES if all(f"{name}_confidence" in first for first in firsts)]


def fixed_places(run: Run) -> dict[int, Method]:
    alone = {"score": "average", "vote": None, "search": {"name": "exhaustive"}}
    return {
        p: Method([p] * len(run.scored), alone | {"positions": [p]}) for p in known_positions(run)
    }


def routed(run: Run) -> dict[str, Method]:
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
            [best(_shortfalls(record, name)) for record in records], {"score": name, "vote": None}
        )
        for name in known_scores(run)
    }
    if settings.get("vote") is not None:
        return found | added | {"Vote": as_run}
    if is_function(settings["score"]):
        found[settings["score"]] = as_run
    by_task = "text" if settings["task"] == "custom" else settings["task"]
    vote = Method([*map(_vote, records)], {"score": "average", "vote": by_task})
    return found | added | {"Vote": vote}


def grades(run: Run, method: Method) -> list[float]:
    pairs = zip(run.scored, method.picks, strict=True)
    return [record["placements"][position]["correct"] for record, position in pairs]


def _name_of_search(settings: Json) -> str:
    search = settings["search"]["name"]
    if search == "best_first" and len(settings["positions"]) == settings["shots"] + 1:
        return SCORES[settings["score"]].method
    return f"Routed ({search.replace('exhaustive', 'shortlist')})"


def _shortfalls(record: Json, score: str) -> dict[int, float]:
    return {p["position"]: 1 - p[f"{score}_confidence"] for p in record["placements"]}


def _vote(record: Json) -> int:
    answers = {p["position"]: p["answer"] for p in record["placements"]}
    return elect(_shortfalls(record, "average"), answers)
