"""The work of scoring: the log-probabilities of given tokens in given rows. Nothing is decoded."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats, check_softmax
from dllm_fast.decoding.sequence import FirstSlots
from dllm_fast.decoding.token_pool import LogitsConsumer, ScheduledRow, TokenPool
from dllm_fast.engine.budget import GPU_PASS
from dllm_fast.engine.jobs import Passes
from dllm_fast.models.forward.packed_batch import BatchRow, Ints


class ScoringRow(NamedTuple):
    """One row to score, and the callback that receives its scores."""

    batch_rows: tuple[BatchRow, ...]  # the row and, under guidance, its unconditional row
    tokens: Ints  # [n, K]: K candidates at each of the n wanted positions
    consumer: LogitsConsumer
    on_result: Callable[[Floats], object]  # gets the consumer's values, [n, ...]


class LogProbabilities(NamedTuple):
    """A `LogitsConsumer` that gives the log-probability of each candidate token.

    With `best`, two more values follow: the log-probability of the greedy token, and its id.
    """

    candidates: int
    guidance: float
    best: bool
    backend: str | None

    def pack(self, operands: Sequence[Ints]) -> Ints:
        """Under guidance, the indices of the conditional and unconditional logits go along."""
        tokens = np.concatenate(operands, axis=None)
        if not self.guidance:
            return tokens
        counts = np.array([len(own) for own in operands])
        conditional = np.arange(counts.sum()) + (counts.cumsum() - counts).repeat(counts)
        return np.concatenate((tokens, conditional, conditional + counts.repeat(counts)))

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        logits = logits.flatten(0, -2)
        if self.guidance:
            packed, indices = packed[: -len(logits)], packed[-len(logits) :]
            own, unconditional = (logits[half].float() for half in indices.chunk(2))
            mixed = torch.add(own, own - unconditional, alpha=self.guidance, out=unconditional)
            logits = torch.where(own.isneginf(), own, mixed, out=mixed)  # -inf - -inf is NaN
        tokens = packed.view(len(logits), -1)
        if not self.best:
            return ops.log_probability(logits, tokens, self.backend)
        allowed = logits.clone()
        allowed[:, pool.mask_id : pool.mask_id + 1] = -math.inf  # a step never commits the mask
        best = ops.confidence(allowed, self.backend)[1][:, None]
        values = ops.log_probability(logits, torch.cat((tokens, best), 1), self.backend)
        return torch.cat((values, best.float()), 1)


class ScoringWork:
    """A `Work` that scores each of `rows` once, in order.

    It takes rows from the iterable a pass at a time, so its memory doesn't grow with their number.

    Args:
        rows: At least one row.
        most: An upper bound on their number, for reporting progress.
        row_length: The tokens that a row holds. Without slots, those are only the computed ones.
    """

    def __init__(
        self,
        rows: Iterable[ScoringRow],
        most: int,
        row_length: int,
        rows_per_placement: int = 1,
        max_rows: int | None = None,
        cached: bool = False,
    ) -> None:
        self.row_length = row_length
        self.rows_per_placement, self.cached = rows_per_placement, cached
        self._source, self._most, self._max_rows = iter(rows), most, max_rows
        self._pending: list[ScoringRow] = []  # taken from the source, and not yet scored
        self._scored = 0

    def _next(self, count: int) -> list[ScoringRow]:
        self._pending += islice(self._source, max(0, count - len(self._pending)))
        return self._pending[:count]

    def rows_wanted(self, per_pass: int) -> int:
        room = min(self._max_rows or per_pass, min(per_pass, GPU_PASS) // self.row_length)
        return self.rows_per_placement * len(self._next(max(1, room // self.rows_per_placement)))

    def passes(
        self, pool: TokenPool, first_slots: FirstSlots, free_slots: Callable[[int], None]
    ) -> Passes:
        """If this is called again, it goes on from the first row that has not been scored."""
        while rows := self._next(len(first_slots) // self.rows_per_placement):
            slots, scheduled = iter(first_slots), []
            for row in rows:
                batch_rows = tuple(x._replace(first_slot=next(slots)) for x in row.batch_rows)
                scheduled.append(ScheduledRow(batch_rows, row.consumer, row.tokens))
            yield scheduled
            for launched in scheduled:
                values = pool.read(launched)
                check_softmax(values)
                by_position = values.astype(np.float64).reshape(len(launched.operands), -1)
                self._pending.pop(0).on_result(by_position)
                self._scored += 1

    @property
    def fraction_done(self) -> float:
        return self._scored / self._most if self._next(1) else 1.0
