"""The host's copy of one placement's trace. Each pass is read and summed up once."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dllm_fast.decoding.history import History


class NoSoftmax(ValueError):
    pass


def check_softmax(confidence: NDArray[np.float32]) -> None:
    if np.isnan(confidence).any():
        raise NoSoftmax(
            "the model's logits hold NaN or +inf, so there is no answer; check the weights, "
            "and in float16 try bfloat16 or float32"
        )


class Ledger:
    def __init__(self, length: int, total: int, by_tokens: bool) -> None:
        self.total, self.by_tokens = total, by_tokens
        self.passes = self.steps = 0
        self.stopped = False
        self._unmask_step = np.full(length, -1)
        self._token_confidence = np.ones(length)
        self._means = np.empty((2, total))  # a step: over the answer, and over its masks
        self._trace: list[NDArray[np.float32]] = []  # [G] a step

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
        """End early: the last pass stands for all that are skipped."""
        np.copyto(self._token_confidence, self._trace[-1], where=self._unmask_step < 0)
        self._means[:, self.steps] = self._means[0, self.steps - 1], 1
        self.steps, self.stopped = self.steps + 1, True

    @property
    def trace(self) -> NDArray[np.float32]:
        """[steps taken, G]"""
        return np.array(self._trace, np.float32).reshape(-1, len(self._unmask_step))

    @property
    def history(self) -> History:
        """A view, good until the next pass is recorded."""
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

    def closed(self, answer_length: int) -> History:
        """The history of a finished decode. An empty answer has no confidence."""
        history, confidence = self.history, 0.0
        if answer_length:
            means = self.trace[:, :answer_length].mean(1, dtype=np.float64)
            means = np.append(means, means[-1]) if self.stopped else means
            confidence = float(np.average(means, weights=history.steps.weight))
        return dataclasses.replace(history, answer_confidence=confidence)
