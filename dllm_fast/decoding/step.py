"""The one decode step: a sampler's settings, applied through the ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.draws import row_generator, sample_step
from dllm_fast.decoding.sampler import Sampler, is_greedy
from dllm_fast.decoding.schedule import Pass
from dllm_fast.models.family import FAMILIES
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH, NO_THRESHOLD, Rule, Step
from dllm_fast.prompts.prompt import Row


class Patch(NamedTuple):
    """Neighbouring placements at one pass, and the answer positions that it predicts.

    Those are the whole answer, or one whole block. The tensors are [rows, columns] views.
    """

    rows: slice
    columns: slice
    tokens: Tensor
    unmask_step: Tensor
    trace: Tensor


class Stepper:
    def __init__(
        self,
        model: Model,
        rows: Sequence[Row],
        sampler: Sampler,
        end_ids: Sequence[int],
        backend: str | None,
    ) -> None:
        self.mask_id, self.sampler, self.backend = model.mask_id, sampler, backend
        self.family = FAMILIES[model.family]
        self.banned = tuple(end_ids[:1]) if sampler.ban_eos else ()
        self.deferred = tuple(end_ids[len(self.banned) :]) if sampler.defer_eos else ()
        self.generators = [
            row_generator(sampler.seed, row.ids, torch.device(model.device))
            for row in (() if is_greedy(sampler) else rows)
        ]

    def score(self, patch: Patch, logits: Tensor) -> None:
        """Write the trace, and commit nothing."""
        patch.trace.copy_(ops.confidence(logits, self.backend)[0])

    def step(self, patch: Patch, logits: Tensor, unconditional: Tensor | None, now: Pass) -> None:
        """Write the trace, and commit. `unconditional` are the logits of the guidance twins."""
        sampler = self.sampler
        if unconditional is None and is_greedy(sampler):
            self._fused(patch, logits, now, patch.trace)
            return

        # The score is the model's own confidence, whatever the sampler then makes of the logits.
        self.score(patch, logits)
        if unconditional is not None:
            logits = _guide(logits, unconditional, sampler.guidance)
            twin_has_no_softmax = ops.confidence(logits, self.backend)[0].isnan()
            patch.trace.masked_fill_(twin_has_no_softmax, torch.nan)
        if is_greedy(sampler):
            self._fused(patch, logits, now, None)
            return
        rule = Rule(
            block_length=sampler.block_length or MAX_LENGTH,
            threshold=NO_THRESHOLD if sampler.threshold is None else sampler.threshold,
            mask_id=self.mask_id,
            banned=self.banned,
            deferred=self.deferred,
        )
        step = Step(patch.tokens, patch.unmask_step, patch.trace, now.commits, now.step, rule)
        sample_step(logits, step, sampler, self.family, self.generators[patch.rows])

    def _fused(self, patch: Patch, logits: Tensor, now: Pass, trace: Tensor | None) -> None:
        # A head may have no row for the mask, and then can't predict it.
        mask_id = self.mask_id if self.mask_id < logits.shape[2] else None
        ops.unmask_step(
            logits,
            patch.tokens,
            patch.unmask_step,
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


def _guide(conditional: Tensor, unconditional: Tensor, weight: float) -> Tensor:
    logits = conditional.float()
    # A token that both rule out stays ruled out, where -inf - -inf would be NaN.
    return torch.where(logits.isneginf(), logits, logits + weight * (logits - unconditional))
