"""The scores that can pick a winner, and how they pick it.

A score is 1 minus its shortfall, which is how much of a perfect score the steps have lost.
"""

from __future__ import annotations  # --help lists the scores, and must not wait for numpy

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dllm_fast.decoding.history import Floats, History, Steps


class Curve(NamedTuple):
    """A decode's progress and shortfall at the start, and after each step."""

    progress: list[int]
    lost: list[float]

    def at(self, progress: int) -> float:
        """Return the shortfall at this progress. A step's loss is spread evenly over its weight."""
        i = bisect.bisect(self.progress, progress) - 1
        if i + 1 == len(self.progress):
            return self.lost[i]
        share = (progress - self.progress[i]) / (self.progress[i + 1] - self.progress[i])
        return self.lost[i] + share * (self.lost[i + 1] - self.lost[i])


@dataclass(frozen=True)
class Score:
    """A way to turn a trace into one number: each step has a loss, and `fold` combines them."""

    method: str  # the name of its row in a report
    loss: Callable[[Steps, History], Floats]  # returns the loss of each step
    fold: Callable[[float, float], float] = operator.add
    # Returns the score of a finished decode, in place of the folded losses. It may be higher.
    final: Callable[[History], float | None] | None = None
    needs_final_pass: bool = False

    @property
    def only_grows(self) -> bool:
        """Whether a placement's shortfall can never fall, which best-first search relies on."""
        return self.final is None

    def curve(self, history: History) -> Curve:
        weights, losses = history.steps.weight, self.loss(history.steps, history)
        return Curve(
            list(accumulate(weights.tolist(), initial=0)),
            list(accumulate(losses.tolist(), self.fold, initial=0.0)),
        )

    def shortfall(self, history: History) -> float:
        """Return the shortfall of a finished decode."""
        final = None if self.final is None else self.final(history)
        return self.curve(history).lost[-1] if final is None else 1 - final


def _whole_trace(steps: Steps, history: History) -> Floats:
    return steps.weight * steps.doubt / history.total


SCORES = {
    "average": Score("Auto-ICL", _whole_trace, needs_final_pass=True),  # Eq. 6
    "decoded": Score(  # Eq. 8
        "Decoded confidence", lambda steps, history: steps.commit_doubt / len(history.unmask_step)
    ),
    # Until the answer's end is known, all G positions count as its tokens.
    "answer": Score(
        "Answer confidence",
        _whole_trace,
        final=lambda history: history.answer_confidence,
        needs_final_pass=True,
    ),
    "masked": Score(
        "Masked confidence",
        lambda steps, history: steps.weight * steps.masked_doubt / (history.total - 1),
    ),
    "least": Score("Least confidence", lambda steps, _: steps.worst_doubt, max),
}


class RunningShortfall:
    """Tracks the shortfall of a growing history. An update reads only the new steps."""

    def __init__(self, score: Score) -> None:
        self.score = score
        self.steps, self.progress, self.lost = 0, 0, 0.0

    def update(self, history: History) -> float:
        fresh = history.since(self.steps, self.progress)
        losses = self.score.loss(fresh, history).tolist()
        self.lost = functools.reduce(self.score.fold, losses, self.lost)  # in the order of `curve`
        self.steps += len(fresh.weight)
        self.progress += int(fresh.weight.sum())
        return self.lost


def best(shortfalls: Mapping[int, float]) -> int:
    """Return the position with the least shortfall. The larger position wins a tie (Eq. 7)."""
    return min(shortfalls, key=lambda position: (shortfalls[position], -position))


def elect(shortfalls: Mapping[int, float], answers: Mapping[int, Hashable | None]) -> int:
    """Return the best position among those whose answer has the highest sum of scores."""
    groups: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for position, shortfall in shortfalls.items():
        if answers[position] is not None:
            groups[answers[position]][position] = shortfall
    deficits = {best(group): sum(group.values()) - len(group) for group in groups.values()}
    return best(deficits or shortfalls)
