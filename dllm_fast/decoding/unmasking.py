"""The decoding step: applies a sampler to rows of the token pool, through `ops.unmask_step`."""

import functools
import hashlib
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.priority import Priority, View
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.token_pool import TokenPool
from dllm_fast.models.forward.packed_batch import Ints
from dllm_fast.models.model import FAMILIES
from dllm_fast.ops.reference import ranking_logits
from dllm_fast.ops.step import ORDERS, Rule, Sampling


class RowStep(NamedTuple):
    """One row's operands for `Unmasking`."""

    commits: int
    step: int
    seed: int
    offset: int  # of the window in the answer
    cell: int  # of the window's first position


class Predictions(NamedTuple):
    """The logits of one launch, by rows."""

    logits: Tensor  # [B, W, V]
    unconditional: Tensor | None  # the logits of the unconditional rows, under guidance
    mask_id: int | None  # None if the head has no row for the mask, and so can't predict it


class Unmasking(NamedTuple):
    """The `LogitsConsumer` that commits tokens. Its values are each position's confidence."""

    width: int  # answer positions: all of them, or one whole block
    guidance: float
    order: str | Priority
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
        shared = {name: value for name, value in vars(sampler).items() if name in cls._fields}
        if callable(sampler.order):
            shared["order"] = Priority(sampler.order, width)
        return cls(
            **shared,
            width=width,
            rank_tempered=FAMILIES[family].ranks_tempered,
            banned=banned,
            deferred=tuple(end_ids[len(banned) :]) if sampler.defer_eos else (),
            backend=backend,
        )

    def narrowed(self, width: int, guided: bool) -> Self:
        """Return this consumer for a window of `width` positions, with or without guidance."""
        guidance = self.guidance if guided else 0.0
        same = width == self.width and guidance == self.guidance
        return self if same else self._replace(width=width, guidance=guidance)

    def pack(self, operands: Sequence[RowStep]) -> Ints:
        commits, step, seed, offset, cell = np.array(operands).T
        cells = cell[:, None] + np.arange(self.width)
        return np.concatenate((commits, step, seed, offset, cells), axis=None)

    def split_logits(self, logits: Tensor, mask_id: int) -> Predictions:
        vocab = logits.shape[-1]
        own, unconditional = logits.reshape(-1, self.width, vocab), None
        if self.guidance:
            own, unconditional = own[::2], own[1::2]
        return Predictions(own, unconditional, mask_id if mask_id < vocab else None)

    def bound_op(
        self, predicted: Predictions, step: int | Tensor, seed: int | Tensor, offset: int | Tensor
    ) -> Callable[..., Tensor]:
        """Return `ops.unmask_step`, bound to all but the rows' state and the rule for commits."""
        return functools.partial(
            ops.unmask_step,
            predicted.logits,
            step=step,
            mask_id=predicted.mask_id,
            banned=self.banned,
            deferred=self.deferred,
            backend=self.backend,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            rank_tempered=self.rank_tempered,
            seed=seed,
            offset=offset,
            unconditional=predicted.unconditional,
            guidance=self.guidance,
        )

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        predicted = self.split_logits(logits, pool.mask_id)
        rows = len(predicted.logits)
        commits, step, seed, offset, cells = packed.split_with_sizes(
            [*[rows] * 4, rows * self.width]
        )
        state = pool.cells.index_select(1, cells)
        tokens, unmask_step = state.view(2, rows, self.width)
        op = self.bound_op(predicted, step, seed, offset)
        commit = functools.partial(op, block_length=self.block_length, threshold=self.threshold)
        if self.order in ORDERS:
            trace = commit(tokens, unmask_step, commits, order=self.order)
        else:
            # The op doesn't know this order. So it is shown only the masks that the order picks,
            # and the other positions look committed to it.
            masked = unmask_step < 0
            if self.order == "left" and self.threshold is None and not self.deferred:
                offered = masked & (masked.cumsum(1) <= commits[:, None])
            else:
                # A draw depends only on the seed, the step and the position, so the tokens that are
                # proposed here are the ones that the op commits below.
                proposed = tokens.clone()
                trace = op(proposed, unmask_step.clone(), self.width)
                confidence = self.probability(predicted, proposed)
                view = View(confidence.where(masked, trace).nan_to_num(), proposed, masked)
                priority = -masked.cumsum(1).float()
                if isinstance(self.order, Priority) and masked.any():
                    priority = self.order(view, cells[:: self.width], offset)
                ahead, offered = self._contenders(priority, view, commits)
                tokens.copy_(proposed.where(ahead, tokens))
                unmask_step.copy_(step[:, None].where(ahead, unmask_step))
                commits = commits - ahead.sum(1)
            shown = -offered.long()
            trace = commit(tokens, shown, commits)
            unmask_step.copy_(shown.where(offered, unmask_step))
        pool.cells.index_copy_(1, cells, state)
        return trace

    def rankings(self, predicted: Predictions) -> Iterator[Tensor]:
        """Yield each row's logits as the confidence order and a threshold see them, [W, V].

        They come a row at a time, since each may be a float32 copy.
        """
        logits, unconditional, mask_id = predicted
        rule = Rule(
            mask_id=-1 if mask_id is None else mask_id, banned=self.banned, deferred=self.deferred
        )
        top_k = self.top_k if self.top_k and self.top_k < logits.shape[-1] else 0
        sampling = Sampling(self.temperature, self.top_p or 1.0, top_k, self.rank_tempered)
        for i, own in enumerate(logits):
            unconditional_row = None if unconditional is None else unconditional[i]
            yield ranking_logits(own, unconditional_row, self.guidance, rule, sampling)

    def probability(self, predicted: Predictions, tokens: Tensor) -> Tensor:
        """Return the probabilities of `tokens`, [B, W], under the softmax of `rankings`."""
        rows = []
        for ranking, ids in zip(self.rankings(predicted), tokens, strict=True):
            most, best = ops.confidence(ranking, self.backend)
            own, peak = ranking.gather(1, torch.stack((ids, best), 1)).float().unbind(1)
            rows.append(most * (own - peak).exp())
        return torch.stack(rows)

    def _contenders(self, priority: Tensor, view: View, commits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions that are sure to be committed, and those that tie for the rest.

        The op settles a tie, by a confidence that is finer than float32.
        """
        confidence, tokens, masked = view
        block = torch.arange(self.width, device=masked.device) // (self.block_length or self.width)
        eligible = masked & (block == block.where(masked, self.width).amin(1, keepdim=True))
        if self.threshold is not None:
            priority = priority.masked_fill(confidence >= self.threshold, math.inf)
        last = functools.reduce(torch.logical_or, (tokens == i for i in self.deferred), ~eligible)
        priority = priority.masked_fill(last, -math.inf)
        ranked = priority.sort(descending=True).values
        cut = ranked.gather(1, (commits[:, None] - 1).clamp(min=0))
        return priority > cut, eligible & (priority == cut)


def row_seed(sampler: Sampler, row: Sequence[int]) -> int:
    """Return a row's own int64 seed, from the sampler's seed and the row's tokens.

    A sampler with no seed gives a new one each time.
    """
    if not sampler.temperature and sampler.order != "random":
        return 0
    seed = secrets.randbits(64) if sampler.seed is None else int(sampler.seed)
    key = repr([seed, *map(int, row)])
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
