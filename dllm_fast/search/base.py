"""What a search sees and does. It reads running scores only, so it also replays on stored ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from dllm_fast.decoding.sampler import Sampler

Rounds = Iterator[list[int]]


class Scoreboard(Protocol):
    positions: Sequence[int]
    total: int  # the progress of a whole decode: its steps, and one for the final pass

    def progress(self, position: int) -> int: ...

    def finished(self, position: int) -> bool: ...

    def shortfall(self, position: int, upto: int | None = None) -> float:
        """The score lost so far or by progress `upto`; finally 1 - score. Waits for the GPU."""


@dataclass(frozen=True)
class Conditions:
    """What a calibration holds for."""

    model: str
    fingerprint: str
    shots: int
    gen_length: int
    steps: int
    sampler: Sampler
    score: str
    positions: tuple[int, ...]


class Search(ABC):
    @abstractmethod
    def rounds(self, board: Scoreboard) -> Rounds:
        """Yield the positions that get the next pass. `board` has seen it when this resumes.

        The winner is the best of the placements that have finished at the end.
        """

    def check(self, conditions: Conditions) -> None:  # noqa: B027 (most searches fit anything)
        """Raise a ValueError if this search must not be used under `conditions`."""


def checkpoint(fraction: float, total: int) -> int:
    """The progress after `fraction` of the steps, rounded up."""
    return max(1, math.ceil(round(fraction * (total - 1), 9)))


def advance_to(board: Scoreboard, positions: Sequence[int], progress: int) -> Rounds:
    """Advance `positions` together until each has reached `progress`."""
    while behind := [
        p for p in positions if board.progress(p) < progress and not board.finished(p)
    ]:
        yield behind
