"""Intervals and tests for accuracies."""

import math
from collections.abc import Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson(mean: float, n: int) -> tuple[float, float]:
    """Wilson's 95% interval. For a mean of values between 0 and 1 it errs on the wide side."""
    centre = (mean + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n * n)) / (1 + _Z**2 / n)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p-value that a fair coin splits the disagreements so unevenly."""
    n, tail, ways = wins + losses, 0, 1
    for i in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (n - i) // (i + 1)
    return min(1.0, 2 * tail / 2**n)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, object]:
    """Two methods on the same queries. The interval is Agresti and Min's, for the difference."""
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
