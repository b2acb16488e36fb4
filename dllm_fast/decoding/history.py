"""The confidences that a decode records, which suffice to score it and to replay a search."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_fast.decoding.flaws import Flaw

Floats = NDArray[np.float64]


class Steps(NamedTuple):
    """Arrays with one value for each of some consecutive steps. A doubt is 1 - confidence."""

    weight: NDArray[np.int64]
    doubt: Floats  # the mean over the answer
    masked_doubt: Floats  # the mean over the positions still masked; 0 with none
    commit_doubt: Floats  # the sum over the positions that the step commits
    worst_doubt: Floats  # the most among those


@dataclass(frozen=True, eq=False)
class History:
    """One placement's confidences, so far.

    Progress is counted in weight. Each step weighs 1 or, under a threshold or a grammar, as much
    as the tokens that it commits; the final pass weighs 1. Every whole decode weighs `total`.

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
    flaw: Flaw | None = None  # known once the decode has finished

    @functools.cached_property
    def steps(self) -> Steps:
        return self.since(0, 0)

    def since(self, first: int, progress: int) -> Steps:
        """Return the steps from `first` on, given the `progress` before that step."""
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


class NoSoftmax(ValueError):
    """Raised when a model's logits hold NaN or +inf."""


def check_softmax(confidence: NDArray[np.float32]) -> None:
    if np.isnan(confidence).any():
        raise NoSoftmax(
            "the model's logits hold NaN or +inf, so there is no answer; check the weights, "
            "and in float16 try bfloat16 or float32"
        )


class TraceRecorder:
    """Records one placement's trace on the host, and keeps the means that scores need."""

    def __init__(self, length: int, total: int, by_tokens: bool) -> None:
        self.total, self.by_tokens = total, by_tokens
        self.passes = self.steps = 0
        self.stopped = False
        self._unmask_step = np.full(length, -1)
        self._token_confidence = np.ones(length)
        self._means = np.empty((2, total))  # for each step: over the answer, and over its masks
        self._trace: list[NDArray[np.float32]] = []  # [G] for each step

    def record(
        self, trace: NDArray[np.float32], steps: Sequence[int], unmask_step: NDArray[np.int64]
    ) -> None:
        """Add passes, [n, G], given the step that each took and `unmask_step` after the last."""
        check_softmax(trace)
        self._unmask_step = unmask_step
        for narrow, step in zip(trace, steps, strict=True):
            confidence = narrow.astype(np.float64)
            masked = confidence[(unmask_step < 0) | (unmask_step >= step)]
            served = slice(self.steps, step + 1)  # idle steps have the input of the next busy one
            self._means[0, served] = confidence.sum() / len(confidence)
            self._means[1, served] = masked.sum() / len(masked) if len(masked) else 1
            np.copyto(self._token_confidence, confidence, where=unmask_step == step)
            self._trace += [narrow] * (step + 1 - self.steps)
            self.passes, self.steps = self.passes + 1, step + 1

    def stop(self) -> None:
        """End the trace early. The last pass stands for all the passes that are skipped."""
        np.copyto(self._token_confidence, self._trace[-1], where=self._unmask_step < 0)
        self._means[:, self.steps] = self._means[0, self.steps - 1], 1
        self.steps, self.stopped = self.steps + 1, True

    @property
    def trace(self) -> NDArray[np.float32]:
        """Each position's confidence at each step so far, [steps, G]."""
        return np.array(self._trace, np.float32).reshape(-1, len(self._unmask_step))

    @property
    def history(self) -> History:
        """The history so far. It is a view, which is valid until the next pass is recorded."""
        means, masked_means = self._means[:, : self.steps]
        return History(
            step_confidence=means,
            unmask_step=self._unmask_step,
            token_confidence=self._token_confidence,
            total=self.total,
            by_tokens=self.by_tokens,
            masked_confidence=masked_means,
            stopped=self.stopped,
        )

    def closed(self, columns: Sequence[int], flaw: Flaw | None) -> History:
        """Return a finished decode's history. Its answer is in `columns`, and scores 0 if empty."""
        history, confidence = self.history, 0.0
        if columns and flaw != "empty":
            means = self.trace.take(columns, 1).mean(1, dtype=np.float64)
            means = np.append(means, means[-1]) if self.stopped else means
            confidence = float(np.average(means, weights=history.steps.weight))
        return dataclasses.replace(history, answer_confidence=confidence, flaw=flaw)
