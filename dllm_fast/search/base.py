"""The interface of a search. It reads only running scores, so it can replay stored decodes too."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

from dllm_fast.decoding.flaws import Flaw
from dllm_fast.decoding.sampler import Decoding, complete_sampler

Rounds = Iterator[list[int]]


class Scoreboard(Protocol):
    """What a search sees of one query's placements, whether they are live or replayed."""

    positions: Sequence[int]
    total: int  # the progress of a whole decode: its steps, and one for the final pass
    room: int  # how many placements the cache holds at once

    def progress(self, position: int) -> int: ...

    def finished(self, position: int) -> bool: ...

    def shortfall(self, position: int, upto: int | None = None) -> float:
        """Return the score lost by progress `upto`, or else so far. This waits for the device.

        A finished placement's shortfall is 1 - score, plus its `penalty`.
        """

    def flaw(self, position: int) -> Flaw | None:
        """Return what is wrong with a finished placement's answer, if anything is."""

    def leap(self, positions: Sequence[int], progress: int) -> None:
        """Skip to `progress` if the passes up to it are already known, as in a replay."""

    def keep(self, positions: Sequence[int]) -> None:
        """Declare that only these placements get the next passes, so other slots can be freed."""


@dataclass(frozen=True, kw_only=True)
class Conditions(Decoding):
    """The model and the settings for which a calibration holds."""

    model: str
    fingerprint: str
    dtype: str = ""
    shots: int
    constraint: str | None = None  # "schema" or "regex", which change the steps of a trace
    # `Decoding` lets these be None, but here they are resolved.
    steps: int
    score: str
    positions: tuple[int, ...]

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        """Read conditions from their stored JSON. A setting that is missing takes its default."""
        known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        known["sampler"] = complete_sampler(stored["sampler"])
        known["positions"] = tuple(stored["positions"])
        return cls(**known)


class Search(ABC):
    """A rule for which placements get the next pass."""

    @abstractmethod
    def rounds(self, board: Scoreboard) -> Rounds:
        """Yield the positions that get the next pass. On resuming, `board` shows that pass.

        The winner is the best of the placements that have finished at the end.
        """

    def check(self, conditions: Conditions) -> None:  # noqa: B027 (most searches fit anything)
        """Raise a ValueError if this search must not be used under `conditions`."""
