"""Work that decodes nothing: the log-probabilities of given tokens, in given rows."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats, check_softmax
from dllm_fast.decoding.pool import Entry, Pool, Reducer
from dllm_fast.models.forward.flat import Ints, Line


class Question(NamedTuple):
    line: Line
    tokens: Ints  # [n, K]: K candidates at each of the line's n wanted positions


class _LogProbabilities(NamedTuple):
    candidates: int
    backend: str | None

    def pack(self, operands: Sequence[Ints]) -> Ints:
        return np.concatenate(operands)

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        return ops.log_probability(logits, packed.view(*logits.shape[:-1], -1), self.backend)


class Weighing:
    """A `Work` that takes as many rows a pass as it is given."""

    twins, cached = 1, False
    reducer: Callable[[int, str | None], Reducer] = _LogProbabilities

    def __init__(
        self, questions: Sequence[Question], backend: str | None, max_rows: int | None
    ) -> None:
        self._questions, self._backend, self._max_rows = questions, backend, max_rows
        self.length = max(len(question.line.ids) for question in questions)
        self._entries: list[Entry] = []

    def rows(self, per_pass: int) -> int:
        return max(
            1, min(len(self._questions), self._max_rows or per_pass, per_pass // self.length)
        )

    def passes(
        self, pool: Pool, leases: Sequence[int | None], give_back: Callable[[int], None]
    ) -> Generator[list[Entry], None, None]:
        self._pool, self._entries = pool, []
        for start in range(0, len(self._questions), len(leases)):
            entries = [
                Entry((line,), self.reducer(tokens.shape[1], self._backend), tokens)
                for line, tokens in self._questions[start : start + len(leases)]
            ]
            yield entries
            self._entries += entries

    @property
    def share_done(self) -> float:
        return len(self._entries) / len(self._questions)

    def answers(self) -> list[Floats]:
        """For each question, [n, K]. Waits for the device."""
        found = [self._pool.read(entry).reshape(entry.operands.shape) for entry in self._entries]
        for values in found:
            check_softmax(values)
        return [values.astype(np.float64) for values in found]
