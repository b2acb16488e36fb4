"""Placements being decoded: what each one's next pass computes, and what comes of it.

Under a fixed schedule the host knows each row's progress, so nothing here waits for the device
until someone asks for a `ledger`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.ledger import Ledger
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.schedule import Pass
from dllm_fast.decoding.step import Patch, Stepper
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Row


class Inputs(NamedTuple):
    """Of one pass. Guidance twins, whose prompt is masked, follow the placements' own rows."""

    input_ids: Tensor  # [B, L]
    positions: Tensor  # [B, n]: the answer positions to predict
    window: Tensor | None  # [B, W]: the positions to compute, or None for all


class Reach(NamedTuple):
    """What a row's next pass computes."""

    whole: bool
    columns: range  # the answer positions that it predicts


@dataclass
class Cursor:
    """How far one row has come."""

    masks: int
    passes: int = 0
    progress: int = 0  # in the weight of `History`
    forward_passes: int = 0
    stopped: bool = False
    settled: int = 0  # leading positions that are committed; kept for `stop_early` only
    refreshed: int | None = None  # the latest whole pass
    refreshed_block: int = 0


class DecodeState:
    """R rows of one length L, each with G answer positions and at its own pass of `plan`."""

    def __init__(
        self,
        model: Model,
        rows: Sequence[Row],
        plan: Sequence[Pass],
        sampler: Sampler,
        ending: Ending,
        backend: str | None,
    ) -> None:
        self.mask_id, self.plan, self.sampler, self.ending = model.mask_id, plan, sampler, ending
        self.length, self.total = len(rows[0].answer), plan[-1].step + 1
        self.block_length = sampler.block_length or self.length
        self.by_tokens = sampler.threshold is not None
        self.stepper = Stepper(model, rows, sampler, ending.end_ids, backend)

        self.input_ids = torch.tensor([row.ids for row in rows], device=model.device)  # [R, L]
        spans = [range(row.query.start, row.answer.stop) for row in rows]
        self.query_and_answer = torch.tensor(spans, device=model.device)
        self.answer = self.query_and_answer[:, -self.length :]  # [R, G]
        self.tokens = self.answer.new_full(self.answer.shape, model.mask_id)
        self.unmask_step = torch.full_like(self.tokens, -1)
        shape = len(rows), len(plan), self.length
        self.trace = self.answer.new_empty(shape, dtype=torch.float32)  # [R, passes, G]
        self.cursors = [Cursor(self.length) for _ in rows]
        self._ledgers = [Ledger(self.length, self.total, self.by_tokens) for _ in rows]

    def guided(self, rows: Sequence[int]) -> list[int]:
        """Those of `rows` whose next pass needs a twin with the prompt masked."""
        return [row for row in rows if self.sampler.guidance and self.cursors[row].masks]

    def reach(self, row: int) -> Reach:
        at, cache, every = self.cursors[row], self.sampler.cache, self.sampler.refresh_every
        if cache is None or at.refreshed is None or (every and at.passes - at.refreshed >= every):
            return Reach(True, range(self.length))
        if cache == "examples":
            return Reach(False, range(self.length))
        if not at.masks or self._block(at) != at.refreshed_block:
            return Reach(True, range(self.length))
        start = at.refreshed_block * self.block_length
        return Reach(False, range(start, min(start + self.block_length, self.length)))

    def _block(self, at: Cursor) -> int:
        return (self.length - at.masks) // self.block_length

    def inputs(self, rows: Sequence[int]) -> Inputs:
        """For the next pass of `rows`, whose reaches differ in nothing but their offsets."""
        every = [*rows, *self.guided(rows)]
        reaches = [self.reach(row) for row in every]
        spans = zip(every, (reach.columns for reach in reaches), strict=True)
        positions = torch.stack([self.answer[row, span.start : span.stop] for row, span in spans])
        window = None
        if not reaches[0].whole:
            by_block = self.sampler.cache == "block"
            window = positions if by_block else _pick(self.query_and_answer, every)
        return Inputs(self._token_rows(every, len(rows), self.tokens), positions, window)

    def refill_inputs(self, rows: Sequence[int]) -> Inputs:
        """The latest whole pass of `rows` over again, to rebuild their keys and values.

        Each window pass rewrites all of its window, so nothing that came since is needed.
        """
        every, tokens = [*rows, *self.guided(rows)], self.tokens.clone()
        for row in rows:
            then = self.plan[self.cursors[row].refreshed or 0].step
            tokens[row].masked_fill_(self.unmask_step[row] >= then, self.mask_id)
        positions = _pick(self.answer, every)[:, :1]
        return Inputs(self._token_rows(every, len(rows), tokens), positions, None)

    def _token_rows(self, every: Sequence[int], own: int, tokens: Tensor) -> Tensor:
        input_ids = _pick(self.input_ids, every)
        if len(every) > own:
            input_ids[own:] = self.mask_id
        return input_ids.scatter_(1, _pick(self.answer, every), _pick(tokens, every))

    def count_pass(self, rows: Sequence[int]) -> None:
        for row in (*rows, *self.guided(rows)):
            self.cursors[row].forward_passes += 1

    def advance(self, rows: Sequence[int], logits: Tensor) -> None:
        """Take one step of each of `rows`, given the logits for their `inputs`."""
        own, twins = logits[: len(rows)], logits[len(rows) :]
        for run in self._runs(rows):
            guided = len(self.guided(run))
            self._step(run, own[: len(run)], twins[:guided] if guided else None)
            own, twins = own[len(run) :], twins[guided:]

        left = (self.unmask_step < 0).sum(1).tolist() if self.by_tokens else None
        for row in rows:
            at = self.cursors[row]
            if self.reach(row).whole:
                at.refreshed, at.refreshed_block = at.passes, self._block(at)
            done = self.plan[at.passes]
            at.passes += 1
            if left is None:
                at.masks -= done.commits
                at.progress = done.step + 1
            else:
                at.progress += max(1, at.masks - left[row])
                at.masks = left[row]
        if self.sampler.stop_early:
            self._stop_ended(rows)

    def _runs(self, rows: Sequence[int]) -> Iterator[range]:
        """Neighbouring rows at the same pass. They step as one slice, with no index tensor."""
        phases = [(self.cursors[r].passes, self.cursors[r].masks > 0, self.reach(r)) for r in rows]
        first = 0
        for i in range(1, len(rows) + 1):
            if i == len(rows) or rows[i] != rows[i - 1] + 1 or phases[i] != phases[first]:
                yield range(rows[first], rows[i - 1] + 1)
                first = i

    def _step(self, run: range, logits: Tensor, unconditional: Tensor | None) -> None:
        at, predicted = self.cursors[run.start], self.reach(run.start).columns
        rows, columns = slice(run.start, run.stop), slice(predicted.start, predicted.stop)
        trace = self.trace[rows, at.passes]
        if len(predicted) < self.length:  # the other positions keep their latest confidence
            trace.copy_(self.trace[rows, at.passes - 1])
        views = self.tokens[rows, columns], self.unmask_step[rows, columns], trace[:, columns]
        patch = Patch(rows, columns, *views)
        if at.masks:
            self.stepper.step(patch, logits, unconditional, self.plan[at.passes])
        else:
            self.stepper.score(patch, logits)

    def _stop_ended(self, rows: Sequence[int]) -> None:
        tokens, unmask_step = torch.stack([self.tokens, self.unmask_step]).cpu().numpy()
        for row in rows:
            at = self.cursors[row]
            if at.masks and (settled := int(np.argmax(unmask_step[row] < 0))) > at.settled:
                at.settled = settled
                if self.ending.reached(tokens[row, :settled].tolist()):
                    at.stopped, at.progress = True, self.total

    def ledger(self, row: int) -> Ledger:
        """Up to date. Waits for the device, and raises if any logits so far had no softmax."""
        at, ledger = self.cursors[row], self._ledgers[row]
        if ledger.passes < at.passes:
            fresh = slice(ledger.passes, at.passes)
            ledger.record(
                self.trace[row, fresh].cpu().numpy(),
                [done.step for done in self.plan[fresh]],
                self.unmask_step[row].cpu().numpy().copy(),
            )
            if at.stopped:
                ledger.stop()
        return ledger


def _pick(x: Tensor, rows: Sequence[int]) -> Tensor:
    """`x[rows]`, without sending an index to the device."""
    return torch.stack([x[row] for row in rows])
