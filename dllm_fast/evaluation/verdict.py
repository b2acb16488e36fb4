"""Which method a run supports, and the arguments of `route` that answer by it.

The best of ten equal methods looks better than it is. So its gain is cross-validated, and it
replaces Vanilla only if it passes a test that allows for how many were tried.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.evaluation.methods import Method, fixed_places, grades, routed
from dllm_fast.evaluation.shapes import Json, is_function
from dllm_fast.evaluation.statistics import mcnemar
from dllm_fast.evaluation.store import Run
from dllm_fast.routing.settings import defaults
from dllm_fast.search import SEARCHES

FOLDS, LEVEL = 10, 0.05
VANILLA = "Vanilla"


@dataclasses.dataclass(frozen=True)
class Verdict:
    method: str  # the one to use
    best: str  # the one with the most right answers
    gain: float | None = None  # over Vanilla, of choosing the best on other queries
    p_value: float | None = None  # both are None where there is nothing to compare

    @property
    def beats_vanilla(self) -> bool | None:
        return None if self.gain is None else self.method != VANILLA


def judge(columns: Mapping[str, Sequence[float]]) -> Verdict:
    """`columns` say whether each method got each query right. On a tie, the earlier one wins.

    >>> judge({"Vanilla": [1, 0] * 10, "Prefix": [1, 1] * 10})
    Verdict(method='Prefix', best='Prefix', gain=0.5, p_value=0.0009765625)
    """
    names, right = list(columns), np.array(list(columns.values()), np.int64)  # [methods, queries]
    best = names[right.sum(1).argmax()]
    if VANILLA not in names or len(names) == 1:
        return Verdict(best, best)

    leads = right - right[names.index(VANILLA)]
    folds = np.array([leads[:, fold::FOLDS].sum(1) for fold in range(FOLDS)])  # [folds, methods]
    chosen = (folds.sum(0) - folds).argmax(1)
    gain = float(folds[range(FOLDS), chosen].sum() / right.shape[1])

    # Bonferroni's bound on the one-sided exact test, over the methods that really differ.
    own, rivals = leads[names.index(best)], {row.tobytes() for row in leads if row.any()}
    wins, losses = int((own > 0).sum()), int((own < 0).sum())
    p_value = min(1.0, len(rivals) * mcnemar(wins, losses) / 2) if wins > losses else 1.0
    return Verdict(best if gain > 0 and p_value <= LEVEL else VANILLA, best, gain, p_value)


def _candidates(run: Run) -> dict[str, Method]:
    """Vanilla first, and then the cheaper before the dearer."""
    names = {0: "Prefix"} | {run.settings["shots"]: VANILLA}
    places = {names.get(p, f"Position {p}"): m for p, m in reversed(fixed_places(run).items())}
    return places | (routed(run) if len(run.settings["positions"]) > 1 else {})


def decide(run: Run) -> tuple[Verdict, Method]:
    candidates = _candidates(run)
    verdict = judge({name: grades(run, method) for name, method in candidates.items()})
    return verdict, candidates[verdict.method]


def verdict_summary(run: Run, routed_ratio: float | None) -> Json:
    """`routed_ratio` is the measured time of routing over that of a static decode."""
    verdict, method = decide(run)
    return dataclasses.asdict(verdict) | {
        "beats_vanilla": verdict.beats_vanilla,
        "accuracy": fmean(grades(run, method)),
        "position": method.picks[0] if method.fixed else None,
        "placements": 1 if method.fixed else len(run.settings["positions"]),
        "ratio_to_static": 1.0 if method.fixed else routed_ratio,
    }


def route_arguments(run: Run, functions: Json) -> Json:
    """`functions` stand in for a score or a vote of which the run only has the name."""
    if not run.scored:
        raise ValueError(f"{run.folder} has no scored query, so it has no verdict; resume it")
    verdict, method = decide(run)
    found = {name: run.settings.get(name, value) for name, value in defaults().items()}
    found |= method.settings
    for name in ("score", "vote"):
        if is_function(found[name]):
            if name not in functions:
                raise ValueError(
                    f"the verdict of {run.folder}, {verdict.method}, needs the Python function "
                    f"{found[name]}, which a run can't store; in Python, call like({name}=...)"
                )
            found[name] = functions[name]
    search = dict(found["search"])
    every = len(found["positions"]) == run.settings["shots"] + 1
    return found | {
        "examples": [tuple(example) for example in run.manifest["examples"]],
        "sampler": Sampler(**found["sampler"]),
        "search": SEARCHES[search.pop("name")](**search),
        "positions": None if every else list(found["positions"]),
    }
