"""The exact search."""

from dataclasses import dataclass
from itertools import takewhile

from dllm_fast.checks import check_int
from dllm_fast.decoding.scores import SCORES
from dllm_fast.search.base import Conditions, Rounds, Scoreboard, Search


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
