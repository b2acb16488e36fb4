"""Placements being decoded, and the one step that every search, sampler and backend goes through.

Under a fixed schedule the host knows each row's progress, so nothing here waits for the device
until someone asks for a `history`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.draws import row_generator, sample_step
from dllm_fast.decoding.history import History
from dllm_fast.decoding.sampler import Sampler, is_greedy
from dllm_fast.decoding.schedule import Pass
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH, NO_THRESHOLD, Rule, Step
from dllm_fast.prompts.prompt import Row


class NoSoftmax(ValueError):
    pass


class DecodeState:
    """R rows of one length L, each with G answer positions and at its own pass of `plan`."""

    def __init__(
        self,
        model: Model,
        rows: Sequence[Row],
        plan: Sequence[Pass],
        sampler: Sampler,
        end_ids: Sequence[int],
        backend: str | None,
    ) -> None:
        self.model, self.plan, self.sampler, self.backend = model, plan, sampler, backend
        self.total = plan[-1].step + 1
        self.by_tokens = sampler.threshold is not None
        self.banned = tuple(end_ids[:1]) if sampler.ban_eos else ()
        self.deferred = tuple(end_ids[len(self.banned) :]) if sampler.defer_eos else ()

        self.input_ids = torch.tensor([row.ids for row in rows], device=model.device)  # [R, L]
        self.answer = torch.tensor([row.answer for row in rows], device=model.device)  # [R, G]
        self.tokens = torch.full_like(self.answer, model.mask_id)
        self.unmask_step = torch.full_like(self.answer, -1)
        shape = len(rows), len(plan), len(rows[0].answer)
        self.trace = self.answer.new_empty(shape, dtype=torch.float32)  # [R, passes, G]
        self.generators = [
            row_generator(sampler.seed, row.ids, self.answer.device)
            for row in (() if is_greedy(sampler) else rows)
        ]

        self.passes = [0] * len(rows)
        self.progress = [0] * len(rows)  # in the weight of `History`
        self.masks = [shape[2]] * len(rows)
        self.forward_passes = [0] * len(rows)
        self._fetched: list[list[NDArray[np.float32]]] = [[] for _ in rows]  # the host's trace
        self._means: list[list[float]] = [[] for _ in rows]

    def guided(self, rows: Sequence[int]) -> list[int]:
        """Those of `rows` whose next pass needs a twin with the prompt masked."""
        return [row for row in rows if self.sampler.guidance and self.masks[row]]

    def inputs(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Token rows and answer positions for the next pass of `rows`, then of their twins."""
        every = [*rows, *self.guided(rows)]
        input_ids, answer, tokens = (
            torch.stack([x[row] for row in every])
            for x in (self.input_ids, self.answer, self.tokens)
        )
        input_ids[len(rows) :] = self.model.mask_id
        return input_ids.scatter_(1, answer, tokens), answer

    def advance(self, rows: Sequence[int], logits: Tensor) -> None:
        """Take one step of each of `rows`, given the logits for their `inputs`."""
        own, twins = logits[: len(rows)], logits[len(rows) :]
        for run in list(self._runs(rows)):
            size = run.stop - run.start
            guided = len(self.guided(range(run.start, run.stop)))
            self._step(run, own[:size], twins[:guided] if guided else None)
            own, twins = own[size:], twins[guided:]

        left = (self.unmask_step < 0).sum(1).tolist() if self.by_tokens else None
        for row in rows:
            done = self.plan[self.passes[row]]
            self.forward_passes[row] += 1 + len(self.guided([row]))
            self.passes[row] += 1
            if left is None:
                self.masks[row] -= done.commits
                self.progress[row] = done.step + 1
            else:
                self.progress[row] += max(1, self.masks[row] - left[row])
                self.masks[row] = left[row]

    def _runs(self, rows: Sequence[int]) -> Iterator[slice]:
        """Neighbouring rows at the same pass. They step as one slice, with no index tensor."""
        first = rows[0]
        for row, after in zip(rows, [*rows[1:], None], strict=True):
            if after != row + 1 or self._phase(after) != self._phase(row):
                yield slice(first, row + 1)
                first = after or 0

    def _phase(self, row: int) -> tuple[int, bool]:
        return self.passes[row], self.masks[row] > 0

    def _step(self, run: slice, logits: Tensor, unconditional: Tensor | None) -> None:
        sampler, (index, masked) = self.sampler, self._phase(run.start)
        now, trace = self.plan[index], self.trace[run, index]
        if masked and unconditional is None and is_greedy(sampler):
            self._fused_step(run, logits, now, trace)
            return

        # The score is the model's own confidence, whatever the sampler then makes of the logits.
        trace.copy_(ops.confidence(logits, self.backend)[0])
        if not masked:
            return
        if unconditional is not None:
            logits = _guide(logits, unconditional, sampler.guidance)
            trace += 0 * ops.confidence(logits, self.backend)[0]  # a twin's NaN is an error too
        if is_greedy(sampler):
            self._fused_step(run, logits, now, None)
            return
        rule = Rule(
            block_length=sampler.block_length or MAX_LENGTH,
            threshold=NO_THRESHOLD if sampler.threshold is None else sampler.threshold,
            mask_id=self.model.mask_id,
            banned=self.banned,
            deferred=self.deferred,
        )
        step = Step(self.tokens[run], self.unmask_step[run], trace, now.commits, now.step, rule)
        sample_step(logits, step, sampler, self.model.family, self.generators[run])

    def _fused_step(self, run: slice, logits: Tensor, now: Pass, trace: Tensor | None) -> None:
        # A head may have no row for the mask, and then can't predict it.
        mask_id = self.model.mask_id if self.model.mask_id < logits.shape[2] else None
        ops.unmask_step(
            logits,
            self.tokens[run],
            self.unmask_step[run],
            now.commits,
            now.step,
            order=self.sampler.order,
            block_length=self.sampler.block_length,
            threshold=self.sampler.threshold,
            mask_id=mask_id,
            banned=self.banned,
            deferred=self.deferred,
            trace=trace,
            backend=self.backend,
        )

    def _pass_of_step(self, row: int) -> NDArray[np.int64]:
        """For each step that `row` has taken, the pass that served it."""
        steps = [done.step for done in self.plan[: self.passes[row]]]
        return np.repeat(np.arange(len(steps)), np.diff([-1, *steps]).astype(np.int64))

    def _fetch(self, row: int) -> list[NDArray[np.float32]]:
        fetched = self._fetched[row]
        fresh = self.trace[row, len(fetched) : self.passes[row]].cpu().numpy()
        if np.isnan(fresh).any():
            raise NoSoftmax(
                "the model's logits hold NaN or +inf, so there is no answer; check the weights, "
                "and in float16 try bfloat16 or float32"
            )
        fetched.extend(fresh)
        self._means[row].extend(fresh.astype(np.float64).mean(1))
        return fetched

    def history(self, row: int) -> History:
        """Waits for the device, and raises if any logits so far had no softmax."""
        fetched, served = self._fetch(row), self._pass_of_step(row)
        unmask_step = self.unmask_step[row].cpu().numpy().copy()
        at_commit = [fetched[served[t]][i] if t >= 0 else 1 for i, t in enumerate(unmask_step)]
        means = np.array(self._means[row])[served]
        return History(means, unmask_step, np.array(at_commit, float), self.total, self.by_tokens)

    def step_trace(self, row: int) -> NDArray[np.float32]:
        """[steps so far, G]"""
        passes = np.array(self._fetch(row), np.float32).reshape(-1, self.answer.shape[1])
        return passes[self._pass_of_step(row)]


def _guide(conditional: Tensor, unconditional: Tensor, weight: float) -> Tensor:
    logits = conditional.float()
    # A token that both rule out stays ruled out, where -inf - -inf would be NaN.
    return torch.where(logits.isneginf(), logits, logits + weight * (logits - unconditional))
