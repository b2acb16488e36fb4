"""What a search sees and does. It reads running scores only, so it also replays on stored ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

from dllm_fast.declare import values_of
from dllm_fast.decoding.sampler import Decoding, Sampler

Rounds = Iterator[list[int]]


class Scoreboard(Protocol):
    positions: Sequence[int]
    total: int  # the progress of a whole decode: its steps, and one for the final pass
    room: int  # how many placements the cache holds at once

    def progress(self, position: int) -> int: ...

    def finished(self, position: int) -> bool: ...

    def shortfall(self, position: int, upto: int | None = None) -> float:
        """The score lost by progress `upto`, or else so far. Waits for the GPU.

        Finally that is 1 - score, and `CUT_OFF` more for an answer that can't win for that reason.
        """

    def leap(self, positions: Sequence[int], progress: int) -> None:
        """Skip to `progress` if the passes up to it are already known, as in a replay."""

    def keep(self, positions: Sequence[int]) -> None:
        """No other placement will get another pass, so what it holds can go."""


@dataclass(frozen=True, kw_only=True)
class Conditions(Decoding):
    """What a calibration holds for."""

    model: str
    fingerprint: str
    dtype: str = ""
    shots: int
    constraint: str | None = None  # "schema" or "regex", under which traces have other steps
    # Known, once a request is checked:
    steps: int
    score: str
    positions: tuple[int, ...]

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        """From JSON. A setting that it doesn't name is at its default."""
        known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        known["sampler"] = Sampler(**values_of(Sampler, Sampler) | stored["sampler"])
        known["positions"] = tuple(stored["positions"])
        return cls(**known)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"sampler": values_of(self.sampler, Sampler)}


class Search(ABC):
    @abstractmethod
    def rounds(self, board: Scoreboard) -> Rounds:
        """Yield the positions that get the next pass. `board` has seen it when this resumes.

        The winner is the best of the placements that have finished at the end.
        """

    def check(self, conditions: Conditions) -> None:  # noqa: B027 (most searches fit anything)
        """Raise a ValueError if this search must not be used under `conditions`."""
