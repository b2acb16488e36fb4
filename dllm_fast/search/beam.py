"""One cut, at a fixed cost."""

from dataclasses import dataclass

from dllm_fast.checks import check_int, check_real
from dllm_fast.search.base import Rounds, Scoreboard, Search, advance_to, checkpoint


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
        board.keep(ranked[: self.keep])
        yield from advance_to(board, ranked[: self.keep], board.total)
