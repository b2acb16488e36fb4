"""Computes intervals and tests for accuracies, and the verdict among methods.

The best of ten equal methods looks better than it is. So its gain is cross-validated, and it
replaces Vanilla only if it passes a test that allows for how many methods were tried.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

FOLDS, LEVEL = 10, 0.05
VANILLA = "Vanilla"
_Z = NormalDist().inv_cdf(0.975)


def wilson(mean: float, n: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which errs on the wide side for a mean of fractions."""
    centre = (mean + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n * n)) / (1 + _Z**2 / n)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def mcnemar(wins: int, losses: int) -> float:
    """Return the exact two-sided p-value that a fair coin splits disagreements so unevenly."""
    n = wins + losses
    tail, ways = 0, 1  # `ways` is n choose i
    for i in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (n - i) // (i + 1)
    return min(1.0, 2 * tail / 2**n)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """Compare two methods' grades on the same queries.

    The interval is Agresti and Min's, for the difference in accuracy.
    """
    wins = sum(a > b for a, b in zip(ours, theirs, strict=True))
    losses = sum(a < b for a, b in zip(ours, theirs, strict=True))
    n = len(ours) + 2  # half an observation is added to each of the four outcomes
    centre = (wins - losses) / n
    half = _Z * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / n) / n
    return {
        "wins": wins,
        "losses": losses,
        "difference": (wins - losses) / len(ours),
        "interval": (max(-1.0, centre - half), min(1.0, centre + half)),
        "p_value": mcnemar(wins, losses),
    }


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Which method a run recommends. With nothing to compare, `gain` and `p_value` are None."""

    method: str  # the method to use
    best: str  # the method with the most right answers
    gain: float | None = None  # over Vanilla, of choosing the best method on other queries
    p_value: float | None = None

    @property
    def beats_vanilla(self) -> bool | None:
        return None if self.gain is None else self.method != VANILLA


def judge(columns: Mapping[str, Sequence[float]]) -> Verdict:
    """Return the verdict, given whether each method got each query right.

    On a tie, the earlier method wins.

    >>> judge({"Vanilla": [1, 0] * 10, "Prefix": [1, 1] * 10})
    Verdict(method='Prefix', best='Prefix', gain=0.5, p_value=0.0009765625)
    """
    names = list(columns)
    right = np.array(list(columns.values()), np.int64)  # [methods, queries]
    best = names[right.sum(1).argmax()]
    if VANILLA not in names or len(names) == 1:
        return Verdict(best, best)

    leads = right - right[names.index(VANILLA)]
    folds = np.array([leads[:, fold::FOLDS].sum(1) for fold in range(FOLDS)])  # [folds, methods]
    chosen = (folds.sum(0) - folds).argmax(1)
    gain = float(folds[range(FOLDS), chosen].sum() / right.shape[1])

    # Bonferroni's bound on the one-sided exact test, over the methods that really differ.
    own = leads[names.index(best)]
    rivals = {row.tobytes() for row in leads if row.any()}
    wins, losses = int((own > 0).sum()), int((own < 0).sum())
    p_value = min(1.0, len(rivals) * mcnemar(wins, losses) / 2) if wins > losses else 1.0
    return Verdict(best if gain > 0 and p_value <= LEVEL else VANILLA, best, gain, p_value)


def by_class(
    classes: Sequence[str], truths: Sequence[str | None], picks: Sequence[str]
) -> dict[str, Any]:
    """Return each class's counts, and a confusion table.

    The table has a column for each pick and a row for each true class. Its last row is for a truth
    of None, which means none of the `classes`.

    >>> by_class("ab", "aab", "abb")["classes"]["a"]
    {'queries': 2, 'picked': 1, 'right': 1, 'precision': 1.0, 'recall': 0.5}
    """
    counts = Counter(zip(truths, picks, strict=True))
    due, picked = Counter(truths), Counter(picks)

    def counted(name: str) -> dict[str, Any]:
        right = counts[name, name]
        return {
            "queries": due[name],
            "picked": picked[name],
            "right": right,
            "precision": right / picked[name] if picked[name] else None,
            "recall": right / due[name] if due[name] else None,
        }

    return {
        "classes": {name: counted(name) for name in classes},
        "confusion": [[counts[truth, pick] for pick in classes] for truth in (*classes, None)],
    }


def by_share_answered(sure: Sequence[float], right: Sequence[float]) -> list[dict[str, Any]]:
    """Return the accuracy on all queries, on the surest nine tenths, and so on down to a tenth.

    Each point is a threshold that a user could apply, so equally sure queries stay together.

    >>> [(p["answered"], p["accuracy"]) for p in by_share_answered([0.9, 0.6, 0.6], [1, 1, 0])]
    [(3, 0.6666666666666666), (1, 1.0)]
    """
    ranked, points = sorted(sure, reverse=True), []
    tenths = (ranked[(len(ranked) * tenth - 1) // 10] for tenth in range(10, 0, -1))
    for threshold in dict.fromkeys(tenths):
        kept = [x for p, x in zip(sure, right, strict=True) if p >= threshold]
        accuracy = sum(kept) / len(kept)
        points.append(
            {
                "threshold": threshold,
                "answered": len(kept),
                "share": len(kept) / len(sure),
                "accuracy": accuracy,
                "interval": wilson(accuracy, len(kept)),
            }
        )
    return points
