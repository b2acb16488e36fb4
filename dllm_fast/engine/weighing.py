"""Work that decodes nothing: the log-probabilities of given tokens, in given rows."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats, check_softmax
from dllm_fast.decoding.pool import Entry, Pool, Reducer
from dllm_fast.engine.budget import GPU_PASS
from dllm_fast.models.forward.flat import Ints, Line


class Question(NamedTuple):
    lines: tuple[Line, ...]  # a row and, under guidance, its twin
    tokens: Ints  # [n, K]: K candidates at each of the n wanted positions
    reducer: Reducer
    take: Callable[[Floats], object]  # gets the reducer's results, [n, ...]


class LogProbabilities(NamedTuple):
    """Those of the candidates. With `best`, also that of a greedy step's token, then its id."""

    candidates: int
    guidance: float
    best: bool
    backend: str | None

    def pack(self, operands: Sequence[Ints]) -> Ints:
        """The candidates and, under guidance, which logits are the rows' and which the twins'."""
        tokens = np.concatenate(operands, axis=None)
        if not self.guidance:
            return tokens
        counts = np.array([len(own) for own in operands])
        rows = np.arange(counts.sum()) + (counts.cumsum() - counts).repeat(counts)
        return np.concatenate((tokens, rows, rows + counts.repeat(counts)))

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        logits = logits.flatten(0, -2)
        if self.guidance:
            packed, rows = packed[: -len(logits)], packed[-len(logits) :]
            own, twins = (logits[part].float() for part in rows.chunk(2))
            mixed = torch.add(own, own - twins, alpha=self.guidance, out=twins)
            logits = torch.where(own.isneginf(), own, mixed, out=mixed)  # -inf - -inf is NaN
        tokens = packed.view(len(logits), -1)
        if not self.best:
            return ops.log_probability(logits, tokens, self.backend)
        allowed = logits.clone()
        allowed[:, pool.mask_id : pool.mask_id + 1] = -math.inf  # a step never commits the mask
        best = ops.confidence(allowed, self.backend)[1][:, None]
        values = ops.log_probability(logits, torch.cat((tokens, best), 1), self.backend)
        return torch.cat((values, best.float()), 1)


class Weighing:
    """A `Work` that draws its questions a pass at a time, so that memory follows the pass.

    It has at least one question, and at most `most`. Each is answered once, in order.
    """

    def __init__(
        self,
        questions: Iterable[Question],
        most: int,
        length: int,
        twins: int = 1,
        max_rows: int | None = None,
        cached: bool = False,
    ) -> None:
        """`length` is what a row holds: without a lease, only the tokens that it computes."""
        self.length, self.twins, self.cached = length, twins, cached
        self._source, self._most, self._max_rows = iter(questions), most, max_rows
        self._drawn: list[Question] = []  # and not yet answered
        self._answered = 0

    def _next(self, count: int) -> list[Question]:
        self._drawn += islice(self._source, max(0, count - len(self._drawn)))
        return self._drawn[:count]

    def rows(self, per_pass: int) -> int:
        room = min(self._max_rows or per_pass, min(per_pass, GPU_PASS) // self.length)
        return self.twins * len(self._next(max(1, room // self.twins)))

    def passes(
        self, pool: Pool, leases: Sequence[int | None], give_back: Callable[[int], None]
    ) -> Generator[list[Entry], None, None]:
        """Started again, it goes on from the first question that has no answer."""
        while questions := self._next(len(leases) // self.twins):
            free, entries = iter(leases), []
            for asked in questions:
                lines = tuple(line._replace(lease=next(free)) for line in asked.lines)
                entries.append(Entry(lines, asked.reducer, asked.tokens))
            yield entries
            for entry in entries:
                values = pool.read(entry)
                check_softmax(values)
                self._drawn.pop(0).take(values.astype(np.float64).reshape(len(entry.operands), -1))
                self._answered += 1

    @property
    def share_done(self) -> float:
        return self._answered / self._most if self._next(1) else 1.0
