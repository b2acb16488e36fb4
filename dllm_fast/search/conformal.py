"""Split conformal prediction of the race margin, and the cost of each search on the same traces.

A query's score is the furthest that its winner ever trails at a checkpoint. A new query is
exchangeable with the n seen, so its score is at most their ceil((n+1) coverage)-th smallest with
probability `coverage` or more. Dropping placements only makes the leader weaker, so with that
score as the margin the winner survives at least as often.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from statistics import fmean

from dllm_fast.checks import check_real
from dllm_fast.decoding.scores import SCORES
from dllm_fast.search.base import Conditions, Search
from dllm_fast.search.beam import Beam
from dllm_fast.search.best_first import BestFirst
from dllm_fast.search.calibrated import Calibration, Tradeoff
from dllm_fast.search.exhaustive import Exhaustive
from dllm_fast.search.race import CHECKPOINTS, Race, deficits
from dllm_fast.search.replay import Histories, replay, winner

SHORTCUTS: dict[str, Search] = {
    "exhaustive": Exhaustive(),
    "best_first": BestFirst(),
    **{
        f"beam, keep {keep} after 1/{part}": Beam(keep, 1 / part)
        for keep in (1, 2)
        for part in (16, 4, 2)
    },
}


def shortcuts(score: str) -> dict[str, Search]:
    """Those that can route by `score`."""
    exact = SCORES[score].only_grows
    return {k: search for k, search in SHORTCUTS.items() if exact or search != BestFirst()}


def conformal_rank(queries: int, coverage: float) -> int:
    """Which smallest score is the margin; an error if there are too few."""
    check_real("coverage", coverage, 0, 1, open_low=True)
    if coverage == 1:
        raise ValueError("no number of queries gives coverage 1; best_first is the exact search")
    exact = Fraction(str(coverage))  # in floats, 10 * 0.7 would round up to 8
    rank = math.ceil((queries + 1) * exact)
    if rank > queries:
        raise ValueError(
            f"too few queries: coverage {coverage:g} needs at least "
            f"{math.ceil(exact / (1 - exact))}, got {queries}; add queries or lower the coverage"
        )
    return rank


def check_placements(conditions: Conditions) -> None:
    if len(conditions.positions) < 2:
        raise ValueError("one placement leaves a search nothing to choose; give examples")


def furthest_behind(histories: Histories, score: str, checkpoints: Sequence[float]) -> float:
    champion = winner(histories, score)
    curves = {p: SCORES[score].curve(history) for p, history in histories.items()}
    return max(
        deficits({p: curve.at(cut) for p, curve in curves.items()})[champion]
        for cut in Race(checkpoints=checkpoints).cuts(histories[champion].total)
    )


def fit_race(
    queries: Sequence[Histories],
    score: str,
    coverage: float,
    checkpoints: Sequence[float] = CHECKPOINTS,
) -> Race:
    rank = conformal_rank(len(queries), coverage)
    scores = sorted(furthest_behind(histories, score, checkpoints) for histories in queries)
    return Race(scores[rank - 1], checkpoints)


def tradeoff(name: str, search: Search, queries: Sequence[Histories], score: str) -> Tradeoff:
    outcomes = [(replay(search, histories, score), histories) for histories in queries]
    return Tradeoff(
        name,
        fmean(outcome.passes / h[outcome.position].total for outcome, h in outcomes),
        fmean(outcome.position == winner(h, score) for outcome, h in outcomes),
    )


def fit(
    queries: Sequence[Histories],
    conditions: Conditions,
    coverage: float,
    checkpoints: Sequence[float] = CHECKPOINTS,
) -> Calibration:
    check_placements(conditions)
    score = conditions.score
    race = fit_race(queries, score, coverage, checkpoints)
    searches = shortcuts(score) | {"race, calibrated": race}
    tradeoffs = tuple(tradeoff(name, search, queries, score) for name, search in searches.items())
    return Calibration(
        race.margin, tuple(race.checkpoints), coverage, len(queries), conditions, tradeoffs
    )
