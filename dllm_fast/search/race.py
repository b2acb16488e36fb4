"""Drop placements as they fall behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dllm_fast.checks import check_real
from dllm_fast.search.base import Rounds, Scoreboard, Search, advance_to, checkpoint

CHECKPOINTS = tuple(i / 16 for i in range(1, 16))


def deficits(shortfalls: Mapping[int, float]) -> dict[int, float]:
    """How far each placement trails the leader."""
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
        alive = list(board.positions)
        for cut in self.cuts(board.total):
            yield from advance_to(board, alive, cut)
            behind = deficits({p: board.shortfall(p, cut) for p in alive})
            alive = [p for p in alive if behind[p] <= self.margin]
            board.keep(alive)
        yield from advance_to(board, alive, board.total)
