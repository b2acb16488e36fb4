"""The step for settings that the fused kernels don't cover: temperature, filters, random order."""

import hashlib
import math
import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.family import Family
from dllm_fast.ops.reference import commit, summarize, without
from dllm_fast.ops.step import Rule, Step

_CHUNK, _GPU_CHUNK = 2**22, 2**24  # logits held in float64 at a time


def row_generator(seed: int | None, row: Sequence[int], device: torch.device) -> torch.Generator:
    """A placement's own stream. It depends on nothing but the seed and the row."""
    key = repr([secrets.randbits(64) if seed is None else int(seed), *map(int, row)])
    digest = hashlib.sha256(key.encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8]))


def sample_step(
    logits: Tensor, step: Step, sampler: Sampler, family: Family, generators: list[torch.Generator]
) -> None:
    """Like `ops.unmask_step`, but it leaves the trace alone."""
    batch, length, vocab = logits.shape
    # Two numbers a position, for its token and its turn: no noise of vocabulary size.
    noise = torch.cat(
        [
            torch.rand(length, 2, dtype=torch.float64, device=logits.device, generator=generator)
            for generator in generators
        ]
    )
    rows = max(1, (_GPU_CHUNK if logits.is_cuda else _CHUNK) // vocab)
    chunks = [
        _draw(x.double(), u, step.rule, sampler, family)
        for x, u in zip(logits.flatten(0, 1).split(rows), noise.split(rows), strict=True)
    ]
    commit(step, *(torch.cat(parts).view(batch, length) for parts in zip(*chunks, strict=True)))


def _cutoff(logits: Tensor, sampler: Sampler) -> Tensor:
    """The least logit that top-p and top-k keep, [rows, 1]. Its equals are kept too."""
    cutoff = torch.full_like(logits[:, :1], -math.inf)
    if sampler.top_p is not None and sampler.top_p < 1:
        ranked = logits.sort(descending=True).values
        kept = (ranked.softmax(-1).cumsum(-1)[:, :-1] <= sampler.top_p).sum(-1, keepdim=True)
        cutoff = ranked.gather(-1, kept)
    if sampler.top_k is not None and sampler.top_k < logits.shape[-1]:
        cutoff = cutoff.maximum(logits.topk(sampler.top_k).values[:, -1:])
    return cutoff


def _draw(
    logits: Tensor, noise: Tensor, rule: Rule, sampler: Sampler, family: Family
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For [rows, V]: the token, its probability, its doubt, and whether it goes last."""
    logits = without(logits, rule.banned)
    tempered = logits / (sampler.temperature or 1)
    allowed = without(tempered, (rule.mask_id,))
    dropped = tempered < _cutoff(allowed, sampler)
    best, token = allowed.max(-1, keepdim=True)
    if sampler.temperature:
        mass = (allowed - best).exp().masked_fill(dropped, 0).cumsum(-1)
        token = (mass <= noise[:, :1] * mass[:, -1:]).sum(-1, keepdim=True)  # the inverse CDF

    # Dream ranks by the distribution that it draws from; LLaDA by the untempered one.
    ranking = (tempered if family.ranks_tempered else logits).masked_fill(dropped, -math.inf)
    ranking = without(ranking, rule.deferred)
    row = summarize(ranking)
    lead = ranking.gather(-1, token)[:, 0] - row.max
    if sampler.order == "random":
        doubt = noise[:, 1]
    else:  # margin and entropy describe the row, whichever token was drawn
        top = without(ranking, (rule.mask_id,)).amax(-1) - row.max
        doubt = row.doubt(lead if sampler.order == "confidence" else top, sampler.order)
        doubt = torch.where(doubt == 0, row.second, doubt)  # past underflow, the wider gap first

    token = torch.where(best.isfinite(), token, rule.spare_id)[:, 0]
    return token, lead.exp() / (1 + row.tail), doubt, ~lead.isfinite()
