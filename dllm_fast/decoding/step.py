"""The one decode step: a sampler's settings, applied through the ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.draws import row_seed
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.schedule import Pass
from dllm_fast.models.model import FAMILIES, Model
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
        self.seeds = None
        if sampler.temperature or sampler.order == "random":
            seeds = [row_seed(sampler.seed, row.ids) for row in rows]
            self.seeds = torch.tensor(seeds, device=model.device)

    def score(self, patch: Patch, logits: Tensor) -> None:
        """Write the trace, and commit nothing."""
        patch.trace.copy_(ops.confidence(logits, self.backend)[0])

    def step(self, patch: Patch, logits: Tensor, unconditional: Tensor | None, now: Pass) -> None:
        """Write the trace, and commit. `unconditional` are the logits of the guidance twins."""
        sampler = self.sampler
        ops.unmask_step(
            logits,
            patch.tokens,
            patch.unmask_step,
            now.commits,
            now.step,
            order=sampler.order,
            block_length=sampler.block_length,
            threshold=sampler.threshold,
            # A head may have no row for the mask, and then can't predict it.
            mask_id=self.mask_id if self.mask_id < logits.shape[2] else None,
            banned=self.banned,
            deferred=self.deferred,
            trace=patch.trace,
            backend=self.backend,
            temperature=sampler.temperature,
            top_p=sampler.top_p,
            top_k=sampler.top_k,
            rank_tempered=self.family.ranks_tempered,
            seed=None if self.seeds is None else self.seeds[patch.rows],
            offset=patch.columns.start,
            unconditional=unconditional,
            guidance=sampler.guidance,
        )
