"""A stored run's accuracies and costs. A method that the run can't know is left out."""

from statistics import fmean, median

from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.evaluation.statistics import paired, wilson
from dllm_fast.evaluation.store import Json, Run


def _shortfalls(record: Json, score: str) -> dict[int, float]:
    return {p["position"]: 1 - p[f"{score}_confidence"] for p in record["placements"]}


def _vote(record: Json) -> int:
    answers = {p["position"]: p["answer"] for p in record["placements"]}
    return elect(_shortfalls(record, "average"), answers)


def known_positions(run: Run) -> list[int]:
    """Those that every query decoded. A search's survivors would be a biased sample."""
    records = run.scored
    every = range(run.settings["shots"] + 1) if records else ()
    return [p for p in every if all(record["placements"][p]["finished"] for record in records)]


def known_scores(run: Run) -> list[str]:
    """Those that every query stored. Records of version 1 have two."""
    firsts = [record["placements"][0] for record in run.scored]
    return [name for name in SCORES if all(f"{name}_confidence" in first for first in firsts)]


def outcomes(run: Run) -> dict[str, list[float]]:
    """For each method, whether each scored query was right; for Random, how likely it is to be."""
    records, settings, shots = run.scored, run.settings, run.settings["shots"]
    if not records:
        return {}
    grid = [[placement["correct"] for placement in record["placements"]] for record in records]

    def picking(positions: list[int]) -> list[float]:
        return [row[position] for row, position in zip(grid, positions, strict=True)]

    static = {p: picking([p] * len(grid)) for p in known_positions(run)}
    found = {name: static[p] for name, p in (("Vanilla", shots), ("Prefix", 0)) if p in static}
    if run.exhaustive:
        found["Random"] = [fmean(row) for row in grid]
    found |= {f"Position {p}": column for p, column in static.items()}
    if run.exhaustive:
        found["Best static"] = max(reversed(static.values()), key=sum)
        for name in known_scores(run):
            found[SCORES[name].method] = picking([best(_shortfalls(r, name)) for r in records])
        found["Vote"] = picking([_vote(record) for record in records])
        found["Oracle"] = [any(row) for row in grid]
    else:
        search = settings["search"]["name"]
        exact = search == "best_first" and len(settings["positions"]) == shots + 1
        name = (
            SCORES[settings["score"]].method
            if exact
            else f"Routed ({search.replace('exhaustive', 'shortlist')})"
        )
        found[name] = picking([record["position"] for record in records])
    return found


def _costs(records: list[Json]) -> Json:
    timed = [record for record in records if "static_seconds" in record]
    tokens = sum(record["placements"][record["position"]]["answer_length"] for record in records)
    return {
        "seconds": median(record["seconds"] for record in records),
        "forward_passes": fmean(record["forward_passes"] for record in records),
        "answer_tokens_per_second": tokens / sum(record["seconds"] for record in records),
        "static_queries": len(timed),
        "static_seconds": median(r["static_seconds"] for r in timed) if timed else None,
        "ratio_to_static": median(r["seconds"] / r["static_seconds"] for r in timed)
        if timed
        else None,
    }


def summarize(run: Run) -> Json:
    """What `dllm-fast report --json` prints. Accuracies are fractions of the scored queries."""
    records, found, known = run.scored, outcomes(run), known_positions(run)
    accuracy = {method: fmean(column) for method, column in found.items()}

    def by_position(key: str) -> list[float | None]:
        return [
            fmean(record["placements"][p][key] for record in records) if p in known else None
            for p in range(run.settings["shots"] + 1)
        ]

    routed = "Auto-ICL" if "Auto-ICL" in found else next(reversed(found), "Vanilla")
    comparable = "Vanilla" in found
    return {
        "run": str(run.folder),
        **{key: run.settings[key] for key in ("task", "model", "shots", "gen_length")},
        "data": run.manifest["data"]["source"],
        "queries": run.manifest["queries"],
        "scored": len(records),
        "failed": [{"id": r["id"], "error": r["error"]} for r in run.records if "error" in r],
        "accuracy": accuracy,
        "interval": {method: wilson(value, len(records)) for method, value in accuracy.items()},
        "against_vanilla": (
            {"method": routed, **paired(found[routed], found["Vanilla"])} if comparable else None
        ),
        "average_confidence": by_position("average_confidence"),
        "decoded_confidence": by_position("decoded_confidence"),
        "cost": _costs(records) if records else None,
    }
