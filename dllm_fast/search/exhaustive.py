"""Auto-ICL as published."""

from dataclasses import dataclass

from dllm_fast.search.base import Rounds, Scoreboard, Search, advance_to


@dataclass(frozen=True)
class Exhaustive(Search):
    """Decode every placement, as one batch. It reads no score, so it never waits for the GPU."""

    def rounds(self, board: Scoreboard) -> Rounds:
        return advance_to(board, board.positions, board.total)
