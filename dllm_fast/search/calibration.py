"""Calibrates a race's margin by split conformal prediction, and saves and loads the result.

A query's score is the furthest that its winner ever trails at a checkpoint. A new query is
exchangeable with the n seen, so its score is at most their ceil((n+1) coverage)-th smallest with
probability `coverage` or more. Dropping placements only makes the leader weaker, so with that
score as the margin the winner survives at least as often.
"""

import dataclasses
import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, Self

from dllm_fast.checks import check_choice, check_real
from dllm_fast.decoding.scores import SCORES, best
from dllm_fast.formats.files import check_replaceable, write_whole
from dllm_fast.models.identity import differing_part
from dllm_fast.search.base import Conditions, Rounds, Scoreboard, Search
from dllm_fast.search.replay import Histories, Replay
from dllm_fast.search.searches import CHECKPOINTS, Beam, BestFirst, Exhaustive, Race, deficits

FORMAT, VERSION = "dllm-fast calibration", 3
_FIRST_ROUND = 0.7  # roughly the share of `fit`'s time that its first round of replays takes

COMPARED_SEARCHES: dict[str, Search] = {
    "exhaustive": Exhaustive(),
    "best_first": BestFirst(),
    **{
        f"beam, keep {keep} after 1/{part}": Beam(keep, 1 / part)
        for keep in (1, 2)
        for part in (16, 4, 2)
    },
}


@dataclass(frozen=True)
class Tradeoff:
    """A search's mean cost in decodes of T+1 passes, and how often it agrees with exhaustive."""

    search: str
    decodes: float
    agreement: float


@dataclass(frozen=True)
class Calibration(Search):
    """What `calibrate` returns. Pass it, or the path that it was saved to, as `search=`.

    Attributes:
        margin: The race's margin.
        checkpoints: The race's checkpoints.
        coverage: How often the exhaustive winner survives, on average over like queries.
        queries: How many queries it was calibrated on.
        conditions: The model and settings that it holds for. Any others are refused.
        tradeoffs: Each search's `decodes` and `agreement` on those queries.
    """

    margin: float
    checkpoints: tuple[float, ...]
    coverage: float
    queries: int
    conditions: Conditions
    tradeoffs: tuple[Tradeoff, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoints", Race(self.margin, self.checkpoints).checkpoints)

    def rounds(self, board: Scoreboard) -> Rounds:
        return Race(self.margin, self.checkpoints).rounds(board)

    def check(self, conditions: Conditions) -> None:
        then, now = self.conditions, conditions
        if part := differing_part(then.model, then.fingerprint, now.model, now.fingerprint):
            raise ValueError(
                f"this calibration is for model {then.model}, and {now.model or 'this one'} "
                f"differs in its {part}; use the same model, or calibrate again"
            )
        given = _comparable(now)
        for name, value in _comparable(then).items():
            unknown = name == "dtype" and not (value and given[name])
            if given[name] != value and not unknown:
                raise ValueError(
                    f"this calibration is for {name} {value!r}, not {given[name]!r}; "
                    "use the same settings, or calibrate again"
                )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the calibration's file."""
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration to `path`. The only file that it replaces is a calibration."""
        check_destination(path)
        text = json.dumps(self.to_dict(), indent=1, default=lambda number: number.item())  # numpy's
        write_whole(path, text + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            data = json.loads(Path(path).read_bytes())
            if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
                raise ValueError("it was not written by dllm-fast calibrate")
            if (version := data.pop("version")) not in range(1, VERSION + 1):
                raise ValueError(
                    f"it has version {version!r}, and this release reads up to {VERSION}"
                )
            conditions = Conditions.read(data.pop("conditions"))
            check_choice("score", conditions.score, SCORES)
            tradeoffs = tuple(Tradeoff(**row) for row in data.pop("tradeoffs"))
            return cls(**data, conditions=conditions, tradeoffs=tradeoffs)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is no usable calibration: {cause}") from error


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse to save a calibration over any other kind of file."""
    check_replaceable(path, rb'\{\s*"format": "%b"' % FORMAT.encode(), "calibration")


def _comparable(conditions: Conditions) -> dict[str, object]:
    """Return the settings that must match between a calibration and a query, by name."""
    flat: dict[str, Any] = {"shots": conditions.shots}  # first, since the positions depend on it
    flat |= dataclasses.asdict(conditions)
    flat |= {f"sampler {name}": value for name, value in flat.pop("sampler").items()}
    del flat["model"], flat["fingerprint"]
    del flat["sampler seed"]  # queries under another seed are still exchangeable
    return flat


class Queries(Protocol):
    """The decodes of some queries, which can be counted and read more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Histories]: ...


def conformal_rank(queries: int, coverage: float) -> int:
    """Return k, where the k-th smallest score is the margin. Raise if the queries are too few."""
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


def check_conditions(conditions: Conditions) -> None:
    if conditions.gen_length == "auto":
        raise ValueError('a calibration holds for one length, so gen_length can\'t be "auto"')
    if len(conditions.positions) < 2:
        warnings.warn("one placement leaves a search nothing to choose or to save", stacklevel=1)


def _furthest_behind(query: Replay, checkpoints: Sequence[float]) -> float:
    """Return the furthest that the exhaustive winner trails the leader at any checkpoint."""
    winner = best(query.finals)
    return max(
        deficits({p: query.shortfall(p, cut) for p in query.positions})[winner]
        for cut in Race(checkpoints=checkpoints).cuts(query.total)
    )


def _trial(search: Search, query: Replay) -> tuple[float, bool]:
    """Return a search's cost in decodes, and whether it finds the exhaustive winner."""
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
    """Calibrate a race on these decodes, and measure each search on them.

    This reads `queries` twice, since the race needs its margin first, and holds one query at a
    time.
    """
    check_conditions(conditions)
    rank = conformal_rank(len(queries), coverage)
    exact = SCORES[conditions.score].only_grows  # or else best_first can't route by this score
    searches = {name: x for name, x in COMPARED_SEARCHES.items() if exact or x != BestFirst()}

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
