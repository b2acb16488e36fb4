"""A stored run's accuracies and costs. A method that the run can't know is left out."""

from statistics import fmean, median

from dllm_fast.evaluation.methods import fixed_places, grades, known_positions, routed
from dllm_fast.evaluation.statistics import paired, wilson
from dllm_fast.evaluation.store import Json, Run
from dllm_fast.evaluation.verdict import verdict_summary


def outcomes(run: Run) -> dict[str, list[float]]:
    """For each method, whether each scored query was right; for Random, how likely it is to be."""
    records, shots = run.scored, run.settings["shots"]
    if not records:
        return {}
    grid = [[placement["correct"] for placement in record["placements"]] for record in records]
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


def _costs(records: list[Json]) -> Json:
    """A share of a batch is no latency, so the two are never pooled or compared."""
    shared = [record["seconds"] for record in records if record.get("shared")]
    alone = [record for record in records if not record.get("shared")]
    timed = [record for record in alone if "static_seconds" in record]
    tokens = sum(record["placements"][record["position"]]["answer_length"] for record in records)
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


def summarize(run: Run) -> Json:
    """What `dllm-fast report --json` prints. Accuracies are fractions of the scored queries."""
    records, found, known = run.scored, outcomes(run), known_positions(run)
    accuracy = {method: fmean(column) for method, column in found.items()}

    def by_position(key: str) -> list[float | None]:
        return [
            fmean(record["placements"][p][key] for record in records) if p in known else None
            for p in range(run.settings["shots"] + 1)
        ]

    ours = next(iter(routed(run))) if "Vanilla" in found else None
    cost = _costs(records) if records else None
    return {
        "run": str(run.folder),
        "verdict": cost and verdict_summary(run, cost["ratio_to_static"]),
        **{key: run.settings[key] for key in ("task", "model", "shots", "gen_length")},
        "data": run.manifest["data"]["source"],
        "queries": run.manifest["queries"],
        "scored": len(records),
        "failed": [{"id": r["id"], "error": r["error"]} for r in run.records if "error" in r],
        "accuracy": accuracy,
        "interval": {method: wilson(value, len(records)) for method, value in accuracy.items()},
        "against_vanilla": ours and {"method": ours, **paired(found[ours], found["Vanilla"])},
        "average_confidence": by_position("average_confidence"),
        "decoded_confidence": by_position("decoded_confidence"),
        "cost": cost,
    }
