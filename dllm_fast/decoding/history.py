"""What a decode leaves behind for scoring: enough for both scores, and to replay any search."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SCORES = ("average", "decoded")


@dataclass(frozen=True, eq=False)
class History:
    """One placement's confidences, so far.

    Progress is counted in weight. Each step weighs 1 or, under a threshold, as much as the tokens
    that it commits; the final pass weighs 1. Every placement's whole decode weighs `total`.
    """

    step_confidence: NDArray[np.float64]  # [steps so far]: the mean over the answer
    unmask_step: NDArray[np.int64]  # [G]
    token_confidence: NDArray[np.float64]  # [G]: at the step that unmasked the position
    total: int
    by_tokens: bool

    @property
    def weights(self) -> NDArray[np.int64]:
        if not self.by_tokens:
            return np.ones(len(self.step_confidence), np.int64)
        return np.maximum(self._per_step(np.ones(len(self.unmask_step))), 1).astype(np.int64)

    @property
    def pass_ends(self) -> list[int]:
        """The progress after each pass of a whole decode. Idle steps share the next one's pass."""
        return [*self.weights.cumsum()[np.unique(self.unmask_step)].tolist(), self.total]

    def shortfall(self, score: str, upto: int | None = None) -> float:
        """How much of a perfect score has been lost, by progress `upto`. It only grows."""
        weights = self.weights
        if score == "average":
            losses = weights * (1 - self.step_confidence) / self.total
        else:
            losses = self._per_step(1 - self.token_confidence) / len(self.unmask_step)
        progress, lost = np.append(0, weights.cumsum()), np.append(0, losses.cumsum())
        return float(lost[-1] if upto is None else np.interp(upto, progress, lost))

    def _per_step(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        committed, steps = self.unmask_step >= 0, len(self.step_confidence)
        sums = np.bincount(self.unmask_step[committed], values[committed], minlength=steps)
        return sums.astype(np.float64)
