"""The four searches: exhaustive, best-first, beam and race."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from dllm_fast.checks import check_int, check_real
from dllm_fast.decoding.flaws import needs_another
from dllm_fast.decoding.scores import SCORES
from dllm_fast.search.base import Conditions, Rounds, Scoreboard, Search

CHECKPOINTS = tuple(i / 16 for i in range(1, 16))


def checkpoint(fraction: float, total: int) -> int:
    """Return the progress after `fraction` of the steps, rounded up."""
    return max(1, math.ceil(round(fraction * (total - 1), 9)))


def advance_to(board: Scoreboard, positions: Sequence[int], progress: int) -> Rounds:
    """Advance `positions` until each has reached `progress`, together as far as room allows."""
    board.leap(positions, progress)
    behind = list(positions)
    while behind := [p for p in behind if board.progress(p) < progress and not board.finished(p)]:
        yield behind[: board.room]


def finish(board: Scoreboard, kept: Sequence[int], dropped: Sequence[int]) -> Rounds:
    """Finish the `kept` placements. While no answer is sound, finish the `dropped` in turn.

    A model is very sure of the padding after an empty answer, so a search tends to keep just those.
    """
    board.keep(kept)
    yield from advance_to(board, kept, board.total)
    for position in dropped:
        if not needs_another(board.flaw(p) for p in board.positions if board.finished(p)):
            return
        board.keep([position])
        yield from advance_to(board, [position], board.total)


@dataclass(frozen=True)
class Exhaustive(Search):
    """Decode every placement, as Auto-ICL does. It reads no score, so never waits for the GPU."""

    def rounds(self, board: Scoreboard) -> Rounds:
        return advance_to(board, board.positions, board.total)


@dataclass(frozen=True)
class BestFirst(Search):
    """Always advance the placement with the least shortfall. It finds the exhaustive winner.

    Shortfall only grows, so once a finished placement has the least, no other can pass it.

    Attributes:
        width: Placements advanced at once, for where one row would not fill the device.

    >>> BestFirst(width=2)
    BestFirst(width=2)
    """

    width: int = 1

    def __post_init__(self) -> None:
        check_int("width", self.width, 1)

    def check(self, conditions: Conditions) -> None:
        if conditions.score is not None and not SCORES[conditions.score].only_grows:
            raise ValueError(
                f"best_first isn't exact for score {conditions.score!r}, whose shortfall can fall "
                "when the answer's end is found; use another search or another score"
            )

    def rounds(self, board: Scoreboard) -> Rounds:
        shortfalls = dict.fromkeys(board.positions, 0.0)
        while True:
            ranked = sorted(shortfalls, key=lambda p: (shortfalls[p], -p))
            contenders = list(takewhile(lambda p: not board.finished(p), ranked[: self.width]))
            if not contenders:
                return
            yield contenders
            shortfalls.update({p: board.shortfall(p) for p in contenders})


@dataclass(frozen=True)
class Beam(Search):
    """Keep the best `keep` placements after the fraction `after` of the steps. Not exact.

    >>> Beam(keep=1, after=1 / 16)
    Beam(keep=1, after=0.0625)
    """

    keep: int = 2
    after: float = 0.25

    def __post_init__(self) -> None:
        check_int("keep", self.keep, 1)
        check_real("after", self.after, 0, 1, open_low=True)

    def rounds(self, board: Scoreboard) -> Rounds:
        cut = checkpoint(self.after, board.total)
        yield from advance_to(board, board.positions, cut)
        ranked = sorted(board.positions, key=lambda p: (board.shortfall(p, cut), -p))
        yield from finish(board, ranked[: self.keep], ranked[self.keep :])


def deficits(shortfalls: Mapping[int, float]) -> dict[int, float]:
    """Return how far each placement trails the leader."""
    least = min(shortfalls.values())
    return {position: shortfall - least for position, shortfall in shortfalls.items()}


@dataclass(frozen=True)
class Race(Search):
    """At each checkpoint, drop the placements that trail the leader by more than `margin`.

    Not exact: `calibrate` finds the margin that keeps the winner as often as you ask.

    Attributes:
        margin: In units of the final score: 0.02 drops a placement that has already lost 0.02
            more of it than the leader has.
        checkpoints: Fractions of the steps.

    >>> Race(margin=0.01, checkpoints=[0.5, 0.25])
    Race(margin=0.01, checkpoints=(0.25, 0.5))
    """

    margin: float = 0.02
    checkpoints: Sequence[float] = CHECKPOINTS

    def __post_init__(self) -> None:
        check_real("margin", self.margin, 0)
        if not isinstance(self.checkpoints, Sequence) or not self.checkpoints:
            raise ValueError(f"checkpoints must be a list of fractions, got {self.checkpoints!r}")
        for fraction in self.checkpoints:
            check_real("a checkpoint", fraction, 0, 1, open_low=True)
        object.__setattr__(self, "checkpoints", tuple(sorted(self.checkpoints)))

    def cuts(self, total: int) -> list[int]:
        return sorted({checkpoint(fraction, total) for fraction in self.checkpoints})

    def rounds(self, board: Scoreboard) -> Rounds:
        alive, dropped = list(board.positions), list[int]()
        for cut in self.cuts(board.total):
            yield from advance_to(board, alive, cut)
            behind = deficits({p: board.shortfall(p, cut) for p in alive})
            ranked = sorted(alive, key=lambda p: (behind[p], -p))
            dropped = [p for p in ranked if behind[p] > self.margin] + dropped
            alive = [p for p in alive if behind[p] <= self.margin]
            board.keep(alive)
        yield from finish(board, alive, dropped)
