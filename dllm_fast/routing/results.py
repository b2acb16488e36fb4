"""What routing returns, and how the winner is chosen."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllm_fast.decoding.history import History

Extract = Callable[[str], Hashable | None]


@dataclass(frozen=True)
class Placement:
    """The decode of one placement. It owns all that it holds.

    Attributes:
        position: How many examples stand before the query.
        text: The answer up to its first EOS or stop string, stripped. Empty if unfinished, or if
            the model has no tokenizer.
        finished: False if the search dropped or never started it.
        average_confidence: The mean of the trace (Eq. 6). None if unfinished or not scored.
        decoded_confidence: The mean confidence at unmasking (Eq. 8). None if unfinished.
        input_ids: The row, with its masks.
        tokens: All G answer positions, uncut.
        unmask_step: The step that committed each of them, or -1.
        answer_length: How many of `tokens` make up the answer. Count throughput in these.
        forward_passes: Rows that went through the model for this placement.
        trace: [steps + 1, G]: the largest probability at each position, in each step reached.
    """

    position: int
    text: str
    finished: bool
    average_confidence: float | None
    decoded_confidence: float | None
    input_ids: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    unmask_step: list[int] = field(repr=False)
    answer_length: int
    forward_passes: int
    trace: NDArray[np.float32] = field(repr=False, compare=False)
    _history: History = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "_history"}
        return public | {"trace": self.trace.tolist()}


@dataclass(frozen=True)
class RouteResult:
    """The winner's `position`, and all N+1 `placements`, indexed by position."""

    position: int
    placements: list[Placement]

    @property
    def text(self) -> str:
        return self.placements[self.position].text

    @property
    def forward_passes(self) -> int:
        """Rows that went through the model: a pass over five placements counts five."""
        return sum(placement.forward_passes for placement in self.placements)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        return {
            "text": self.text,
            "position": self.position,
            "forward_passes": self.forward_passes,
            "placements": [placement.to_dict() for placement in self.placements],
        }


def best(shortfalls: Mapping[int, float]) -> int:
    """The position with the least shortfall; on a tie, the larger (Eq. 7)."""
    return min(shortfalls, key=lambda position: (shortfalls[position], -position))


def elect(shortfalls: Mapping[int, float], answers: Mapping[int, Hashable | None]) -> int:
    """The best position among those whose answer has the most confidence behind it."""
    camps: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for position, shortfall in shortfalls.items():
        if answers[position] is not None:
            camps[answers[position]][position] = shortfall
    deficits = {best(camp): sum(camp.values()) - len(camp) for camp in camps.values()}
    return best(deficits or shortfalls)


def choose(placements: list[Placement], score: str, vote: Extract | None) -> RouteResult:
    shortfalls = {p.position: p._history.shortfall(score) for p in placements if p.finished}
    if vote is None:
        return RouteResult(best(shortfalls), placements)
    answers = {position: vote(placements[position].text) for position in shortfalls}
    return RouteResult(elect(shortfalls, answers), placements)


def read_answer(
    tokens: list[int],
    end_ids: Sequence[int],
    stop: Sequence[str],
    decode: Callable[[list[int]], str] | None,
) -> tuple[str, int]:
    """The text before the first end token or stop string, and how many tokens spell it."""
    length = next((i for i, token in enumerate(tokens) if token in end_ids), len(tokens))
    if decode is None:
        return "", length
    text = decode(tokens[:length])
    if cuts := [text.index(string) for string in stop if string in text]:
        text = text[: min(cuts)]
        length = bisect.bisect(
            range(length), False, key=lambda n: decode(tokens[:n]).startswith(text)
        )
    return text.strip(), length
