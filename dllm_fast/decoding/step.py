"""The one decode step: a sampler's settings, applied through the fused op to pooled rows."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.pool import Pool
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.forward.flat import Ints
from dllm_fast.models.model import FAMILIES


class Turn(NamedTuple):
    """What differs among the rows of one launch."""

    commits: int
    step: int
    seed: int
    offset: int  # of the window in the answer
    cell: int  # of the window's first position


class Unmasking(NamedTuple):
    """What the rows of one launch share. Its results are their traces."""

    width: int  # answer positions: all of them, or one whole block
    guidance: float
    order: str
    block_length: int | None
    threshold: float | None
    temperature: float
    top_p: float | None
    top_k: int | None
    rank_tempered: bool
    banned: tuple[int, ...]
    deferred: tuple[int, ...]
    backend: str | None

    @classmethod
    def of(
        cls, sampler: Sampler, family: str, width: int, end_ids: Sequence[int], backend: str | None
    ) -> Self:
        banned = tuple(end_ids[:1]) if sampler.ban_eos else ()
        return cls(
            **{name: value for name, value in vars(sampler).items() if name in cls._fields},
            width=width,
            rank_tempered=FAMILIES[family].ranks_tempered,
            banned=banned,
            deferred=tuple(end_ids[len(banned) :]) if sampler.defer_eos else (),
            backend=backend,
        )

    def pack(self, operands: Sequence[Turn]) -> Ints:
        turns = np.array(operands).T
        return np.concatenate((turns[:4], turns[4, :, None] + np.arange(self.width)), axis=None)

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        rows, vocab = len(packed) // (4 + self.width), logits.shape[-1]
        commits, step, seed, offset, cells = packed.split_with_sizes(
            [*[rows] * 4, rows * self.width]
        )
        logits, twins = logits.reshape(-1, self.width, vocab), None
        if self.guidance:
            logits, twins = logits[::2], logits[1::2]
        state = pool.cells.index_select(1, cells)
        tokens, unmask_step = state.view(2, rows, self.width)
        trace = ops.unmask_step(
            logits,
            tokens,
            unmask_step,
            commits,
            step,
            order=self.order,
            block_length=self.block_length,
            threshold=self.threshold,
            # A head may have no row for the mask, and then can't predict it.
            mask_id=pool.mask_id if pool.mask_id < vocab else None,
            banned=self.banned,
            deferred=self.deferred,
            backend=self.backend,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            rank_tempered=self.rank_tempered,
            seed=seed,
            offset=offset,
            unconditional=twins,
            guidance=self.guidance,
        )
        pool.cells.index_copy_(1, cells, state)
        return trace


def row_seed(sampler: Sampler, row: Sequence[int]) -> int:
    """An int64 that depends only on the seed and the row's tokens; without one, a new one."""
    if not sampler.temperature and sampler.order != "random":
        return 0
    seed = secrets.randbits(64) if sampler.seed is None else int(sampler.seed)
    key = repr([seed, *map(int, row)])
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
