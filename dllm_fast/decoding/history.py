"""What a decode leaves behind: enough for every score, and to replay any search."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Steps(NamedTuple):
    """Consecutive steps of one placement, an entry each. A doubt is 1 - confidence."""

    weight: NDArray[np.int64]
    doubt: Floats  # the mean over the answer
    masked_doubt: Floats  # the mean over the positions still masked; 0 with none
    commit_doubt: Floats  # the sum over the positions that the step commits
    worst_doubt: Floats  # the most among those


@dataclass(frozen=True, eq=False)
class History:
    """One placement's confidences, so far.

    Progress is counted in weight. Each step weighs 1 or, under a threshold, as much as the tokens
    that it commits; the final pass weighs 1. Every placement's whole decode weighs `total`.

    A decode that `stopped` early has no final pass. Its last step takes the weight of those that
    it skips, and stands in for the final pass too.
    """

    step_confidence: Floats  # [steps so far]: the mean over the answer
    unmask_step: NDArray[np.int64]  # [G]
    token_confidence: Floats  # [G]: at the step that unmasked the position, or else at the stop
    total: int
    by_tokens: bool
    masked_confidence: Floats | None = None  # [steps so far]; runs of version 1 have none
    answer_confidence: float | None = None  # known once the answer's end is
    stopped: bool = False

    @functools.cached_property
    def steps(self) -> Steps:
        return self.since(0, 0)

    def since(self, first: int, progress: int) -> Steps:
        """The steps from `first` on, given the `progress` before it."""
        doubt = 1 - self.step_confidence[first:]
        masked = np.full_like(doubt, np.nan)
        if self.masked_confidence is not None:
            masked = 1 - self.masked_confidence[first:]
        fresh = self.unmask_step >= first
        at, doubts = self.unmask_step[fresh] - first, 1 - self.token_confidence[fresh]
        weight = np.maximum(np.bincount(at, minlength=len(doubt)) * self.by_tokens, 1)
        summed, worst = np.zeros((2, len(doubt)))
        np.add.at(summed, at, doubts)
        np.maximum.at(worst, at, doubts)
        if self.stopped and len(doubt):
            weight[-2] += self.total - progress - weight.sum()
            summed[-2] += (1 - self.token_confidence[self.unmask_step < 0]).sum()
        return Steps(weight, doubt, masked, summed, worst)

    @property
    def pass_ends(self) -> list[int]:
        """The progress after each pass of a whole decode. Idle steps share the next one's pass."""
        busy = np.unique(self.unmask_step[self.unmask_step >= 0])
        ends = self.steps.weight.cumsum()[busy].tolist()
        return [*(ends[:-1] if self.stopped else ends), self.total]
