"""Split conformal prediction of the race margin, and the cost of each search on the same traces.

A query's score is the furthest that its winner ever trails at a checkpoint. A new query is
exchangeable with the n seen, so its score is at most their ceil((n+1) coverage)-th smallest with
probability `coverage` or more. Dropping placements only makes the leader weaker, so with that
score as the margin the winner survives at least as often.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from statistics import fmean
from typing import Protocol

from dllm_fast.checks import check_real
from dllm_fast.decoding.scores import SCORES, best
from dllm_fast.search.base import Conditions, Search
from dllm_fast.search.beam import Beam
from dllm_fast.search.best_first import BestFirst
from dllm_fast.search.calibrated import Calibration, Tradeoff
from dllm_fast.search.exhaustive import Exhaustive
from dllm_fast.search.race import CHECKPOINTS, Race, deficits
from dllm_fast.search.replay import Histories, Replay

_FIRST_ROUND = 0.7  # about its share of `fit`'s time

SHORTCUTS: dict[str, Search] = {
    "exhaustive": Exhaustive(),
    "best_first": BestFirst(),
    **{
        f"beam, keep {keep} after 1/{part}": Beam(keep, 1 / part)
        for keep in (1, 2)
        for part in (16, 4, 2)
    },
}


class Queries(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Histories]: ...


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
        warnings.warn("one placement leaves a search nothing to choose or to save", stacklevel=1)


def furthest_behind(histories: Histories, score: str, checkpoints: Sequence[float]) -> float:
    return _furthest_behind(Replay(histories, score), checkpoints)


def _furthest_behind(query: Replay, checkpoints: Sequence[float]) -> float:
    champion = best(query.finals)
    return max(
        deficits({p: query.shortfall(p, cut) for p in query.positions})[champion]
        for cut in Race(checkpoints=checkpoints).cuts(query.total)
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


def _trial(search: Search, query: Replay) -> tuple[float, bool]:
    """Its cost in decodes, and whether it finds the exhaustive winner."""
    outcome = query.run(search)
    return outcome.passes / query.total, outcome.position == best(query.finals)


def _mean(name: str, trials: Iterable[tuple[float, bool]]) -> Tradeoff:
    return Tradeoff(name, *map(fmean, zip(*trials, strict=True)))


def tradeoff(name: str, search: Search, queries: Sequence[Histories], score: str) -> Tradeoff:
    return _mean(name, (_trial(search, Replay(histories, score)) for histories in queries))


def fit(
    queries: Queries,
    conditions: Conditions,
    coverage: float,
    checkpoints: Sequence[float] = CHECKPOINTS,
    progress: Callable[[float], object] | None = None,
) -> Calibration:
    """Goes through `queries` twice, since the race needs its margin, and holds one at a time."""
    check_placements(conditions)
    rank, searches = conformal_rank(len(queries), coverage), shortcuts(conditions.score)

    def replays(start: float, end: float) -> Iterator[Replay]:
        for done, histories in enumerate(queries, 1):
            yield Replay(histories, conditions.score)
            if progress is not None:
                progress(start + (end - start) * done / len(queries))

    behind, trials = [], defaultdict(list)
    for query in replays(0, _FIRST_ROUND):
        behind.append(_furthest_behind(query, checkpoints))
        for name, search in searches.items():
            trials[name].append(_trial(search, query))
    race = Race(sorted(behind)[rank - 1], checkpoints)
    trials["race, calibrated"] = [_trial(race, query) for query in replays(_FIRST_ROUND, 1)]
    tradeoffs = tuple(_mean(name, found) for name, found in trials.items())
    return Calibration(
        race.margin, tuple(race.checkpoints), coverage, len(queries), conditions, tradeoffs
    )
