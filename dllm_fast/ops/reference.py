"""The backend "torch": the ops in plain PyTorch, which define what the kernels must compute.

Start at `unmask_step`, at the end. kernels/common/summary.h derives the arithmetic.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast.ops.step import Rule, Samples, Sampling, Step

_CHUNK = 2**24  # logits that are sorted at a time


class _Summary(NamedTuple):
    """The five numbers that give each position's confidence, margin and entropy.

    With d = logit - max, the last three leave out one maximal entry, which keeps their precision
    where the confidence rounds to 1.
    """

    max: Tensor
    argmax: Tensor
    second: Tensor  # the largest d
    tail: Tensor  # sum of exp(d)
    weighted: Tensor  # sum of d exp(d)

    @property
    def confidence(self) -> Tensor:
        return torch.where(self.max.isfinite(), 1 / (1 + self.tail), math.nan)

    @property
    def entropy(self) -> Tensor:
        return self.tail.log1p() - self.weighted / (1 + self.tail)

    def doubt(self, lead: Tensor, order: str) -> Tensor:
        """Return how far each position falls short of certainty. The least doubt goes first.

        A doubt is -log p, 1 - margin or the entropy, as `order` says. `lead` is the token's logit
        less the maximum.
        """
        mass = 1 + self.tail
        if order == "entropy":
            return self.entropy
        if order != "margin":  # -log p
            return self.tail.log1p() - lead
        # 1 - margin. A token that trails the mask has a negative margin.
        return torch.where(
            lead < 0, 1 - lead.expm1() / mass, (self.tail + self.second.exp()) / mass
        )


class _Choice(NamedTuple):
    """Each position's proposed token, the token's probability, and the position's doubt."""

    token: Tensor
    probability: Tensor
    doubt: Tensor


def _ids(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device)


def _summarize(logits: Tensor) -> _Summary:
    peak, argmax = logits.max(-1)
    d = (logits - peak[..., None]).masked_fill(_ids(logits) == argmax[..., None], -math.inf)
    e = d.exp()
    return _Summary(peak, argmax, d.amax(-1), e.sum(-1), (d.clamp(min=-1000) * e).sum(-1))


def _without(logits: Tensor, ids: tuple[int, ...]) -> Tensor:
    """Return the logits with those of `ids` set to -inf."""
    for token in ids:
        logits = logits.masked_fill(_ids(logits) == token, -math.inf)
    return logits


def _top_bits(z: Tensor, count: int) -> Tensor:
    return (z >> (64 - count)) & (2**count - 1)


def _scramble(z: Tensor) -> Tensor:
    """Hash `z` with one round of SplitMix64, in int64's wrapping arithmetic."""
    z = z + (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _top_bits(z, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _top_bits(z, 37)) * (0x94D049BB133111EB - 2**64)
    return z ^ _top_bits(z, 33)


def _column(values: float | Tensor, like: Tensor) -> Tensor:
    """Return a number or a [B] tensor as one number for each row of `like`, [B, 1]."""
    if isinstance(values, Tensor):
        return values[:, None]
    dtype = torch.float32 if isinstance(values, float) else torch.int64
    return like.new_full((len(like), 1), values, dtype=dtype)


def _noise(sampling: Sampling, step: int | Tensor, tokens: Tensor) -> Tensor:
    """Return 64 random bits for each of `tokens`, [B, G]: a hash of the seed, step and position."""
    seed, offset, now = (_column(x, tokens) for x in (sampling.seed, sampling.offset, step))
    rows, positions = (torch.arange(n, device=tokens.device) for n in tokens.shape)
    # The row's index tells apart the rows that share one seed.
    row_index = 0 if isinstance(sampling.seed, Tensor) else rows[:, None]
    stream = _scramble(_scramble(seed) + row_index)
    return _scramble(stream + (now.clamp(min=0) << 32) + offset + positions)


def _of_rows(sampling: Sampling, rows: Tensor) -> Sampling:
    """Return the settings of these rows of the batch, with each tensor as [rows, 1]."""
    return Sampling._make(x[rows, None] if isinstance(x, Tensor) else x for x in sampling)


def _scale(sampling: Sampling) -> float | Tensor:
    """Return the factor on the logits for a draw: 1 / temperature, finite and above 0."""
    temperature = sampling.temperature
    if isinstance(temperature, Tensor):
        return torch.where(temperature > 0, 1 / temperature.clamp(1e-30, 1e30), 1)
    return 1 / min(max(temperature, 1e-30), 1e30) if temperature else 1.0


def _cutoff(allowed: Tensor, sampling: Sampling) -> Tensor:
    """Return the least logit that top-p and top-k keep, [rows, 1]."""
    cutoff, top_k = torch.full_like(allowed[:, :1], -math.inf), sampling.top_k
    if isinstance(top_k, Tensor):
        count = top_k.where(top_k > 0, allowed.shape[-1]).clamp(max=allowed.shape[-1])
        cutoff = allowed.sort(descending=True).values.gather(-1, count - 1)
    elif top_k:
        cutoff = allowed.topk(top_k).values[:, -1:]
    if sampling.has_top_p:
        ranked = allowed.sort(descending=True).values
        weights = ((ranked - ranked[:, :1]) * _scale(sampling)).exp()
        if sampling.top_k_first:
            weights = weights.masked_fill(ranked < cutoff, 0)
        mass = weights.cumsum(-1)
        kept = (mass[:, :-1] <= sampling.top_p * mass[:, -1:]).sum(-1, keepdim=True)
        cutoff = cutoff.maximum(ranked.gather(-1, kept))
    return cutoff


def _log_doubt(ranking: Tensor, row: _Summary, order: str) -> Tensor:
    """Return the logarithm of a doubt that is too small for float32, to first order."""
    others = _summarize(ranking.masked_fill(_ids(ranking) == row.argmax[:, None], -math.inf))
    factor = 1 + others.tail + (order == "margin")
    if order == "entropy":
        factor = factor * (1 - row.second) - others.weighted
    return torch.where(row.second > -math.inf, row.second + factor.log(), -math.inf)


def _guided(logits: Tensor, unconditional: Tensor, guidance: float) -> Tensor:
    mixed = logits + guidance * (logits - unconditional)
    return torch.where(logits.isneginf(), logits, mixed)  # -inf - -inf would be NaN


def _ranking(logits: Tensor, dropped: Tensor, rule: Rule, sampling: Sampling) -> Tensor:
    kept = _without(logits.masked_fill(dropped, -math.inf), rule.suppressed)
    scale = _scale(sampling) if sampling.rank_tempered else 1
    return (kept - kept.amax(-1, keepdim=True)) * scale


def ranking_logits(
    logits: Tensor, unconditional: Tensor | None, guidance: float, rule: Rule, sampling: Sampling
) -> Tensor:
    """Return the logits whose softmax ranks the positions of one answer, [G, V]."""
    if unconditional is not None:
        logits = _guided(logits.float(), unconditional, guidance)
    rescaled = sampling.rank_tempered and sampling.temperature not in (0, 1)
    if not (sampling.filtered or rule.suppressed or rescaled):
        return logits
    logits = logits.float()
    cutoff = _cutoff(_without(logits, (rule.mask_id, *rule.banned)), sampling)
    return _ranking(logits, logits < cutoff, rule, sampling)


def _draw(logits: Tensor, uniform: Tensor, rule: Rule, sampling: Sampling) -> _Choice:
    """Choose tokens under a temperature or filters, from logits [rows, V] and `uniform` [rows]."""
    allowed = _without(logits, (rule.mask_id, *rule.banned))
    dropped = logits < _cutoff(allowed, sampling)
    best, token = allowed.max(-1, keepdim=True)
    if sampling.tempered:
        # The inverse CDF, in a form that no rounding can land on a token of no weight.
        weights = ((allowed - best) * _scale(sampling)).exp().masked_fill(dropped, 0)
        mass = weights.cumsum(-1)
        reached = (weights > 0) & (mass - weights <= uniform[:, None] * mass[:, -1:])
        drawn = torch.where(reached, _ids(mass), 0).amax(-1, keepdim=True)
        temperature = sampling.temperature
        token = drawn.where(temperature > 0, token) if isinstance(temperature, Tensor) else drawn

    ranking = _ranking(logits, dropped, rule, sampling)
    row = _summarize(ranking)
    lead = ranking.gather(-1, token)[:, 0]
    # Margin and entropy describe the row, whichever token was drawn.
    judged = lead if rule.order == "confidence" else _without(ranking, (rule.mask_id,)).amax(-1)
    doubt = row.doubt(judged, rule.order)
    doubt = torch.where(doubt > 1e-30, doubt, _log_doubt(ranking, row, rule.order))
    return _Choice(token[:, 0], lead.exp() / (1 + row.tail), doubt)


def _draw_all(logits: Tensor, noise: Tensor, rule: Rule, sampling: Sampling) -> _Choice:
    uniform = (_top_bits(noise, 24) | 1) * 2.0**-24
    rows = torch.arange(len(logits), device=logits.device)[:, None].expand_as(uniform)
    size = max(1, _CHUNK // logits.shape[-1])
    chunks = zip(*(x.flatten(0, 1).split(size) for x in (logits, uniform, rows)), strict=True)
    drawn = [_draw(x, u, rule, _of_rows(sampling, b)) for x, u, b in chunks]
    return _Choice(*(torch.cat(parts).view_as(uniform) for parts in zip(*drawn, strict=True)))


def _eligible(step: Step) -> Tensor:
    """Return which positions may be committed, [B, G]: the masks of the first block with any."""
    masked = step.unmask_step < 0
    block = _ids(masked) // step.rule.block_length
    return masked & (block == torch.where(masked, block, masked.shape[1]).amin(-1, keepdim=True))


def _commit(step: Step, choice: _Choice, eligible: Tensor, last: Tensor) -> None:
    """Commit the eligible positions that pass the threshold, and those with the k least doubts.

    The positions that `last` marks go after all other eligible positions.
    """
    threshold, doubt = _column(step.rule.threshold, last), choice.doubt
    passed = (choice.probability >= threshold) & ~last
    if step.rule.order == "random":
        doubt = _noise(step.sampling, step.step, step.tokens) & (2**30 - 1)
    # The groups are 0 for passed, 1 for ordinary, 2 for last and 3 for not eligible. Two stable
    # sorts order the positions by group, then by doubt, and then from left to right.
    group = torch.where(eligible, 1 + last.long() - passed.long(), 3)
    order = doubt.masked_fill(group != 1, 0).argsort(stable=True)
    rank = order.gather(1, group.gather(1, order).argsort(stable=True)).argsort()
    min_commits = _column(step.k, last).maximum(threshold <= 1)
    chosen = eligible & (passed | (rank < min_commits))

    now = _column(step.step, last).clamp(min=0)
    step.tokens.copy_(torch.where(chosen, choice.token, step.tokens))
    step.unmask_step.copy_(torch.where(chosen, now, step.unmask_step))


def sample(logits: Tensor, sampling: Sampling, step: int | Tensor, out: Samples) -> None:
    logits = logits.float()
    row = _summarize(logits)
    token, probability, entropy = row.argmax, row.confidence, row.entropy
    if sampling.tempered:
        drawn = _draw_all(logits, _noise(sampling, step, token), Rule("entropy"), sampling)
        tempered = _column(sampling.temperature, token) > 0
        token = drawn.token.where(tempered, token)
        probability = drawn.probability.where(tempered, probability)
        # A negative doubt is the logarithm of a tiny one.
        entropy = drawn.doubt.where(drawn.doubt > 0, drawn.doubt.exp()).where(tempered, entropy)

    no_softmax = row.confidence.isnan()
    out.token.copy_(token.masked_fill(no_softmax, 0))
    out.probability.copy_(probability.masked_fill(no_softmax, math.nan))
    if out.entropy is not None:
        out.entropy.copy_(entropy.masked_fill(no_softmax, math.nan))


def log_probability(logits: Tensor, tokens: Tensor, out: Tensor) -> None:
    logits, ids = logits.float(), tokens.clamp(0, logits.shape[-1] - 1)
    row = _summarize(logits)
    value = (logits.gather(-1, ids) - row.max[..., None]) - row.tail.log1p()[..., None]
    out.copy_(value.masked_fill((ids != tokens) | row.confidence.isnan()[..., None], math.nan))


def unmask_step(logits: Tensor, step: Step) -> None:
    """Write the trace, choose a token for every position, and commit the best positions."""
    rule = step.rule
    logits = logits.float()
    eligible = _eligible(step)
    whole = _summarize(logits)
    trace = whole.confidence
    if step.unconditional is not None:
        logits = _guided(logits, step.unconditional, step.guidance)
        whole = _summarize(logits)
        trace = trace.masked_fill(eligible & whole.confidence.isnan(), math.nan)
    step.trace.copy_(trace)

    best, token = _without(logits, (rule.mask_id, *rule.banned)).max(-1)
    if step.sampling.needs_draw:
        choice = _draw_all(logits, _noise(step.sampling, step.step, token), rule, step.sampling)
    else:
        ranked = _summarize(_without(logits, rule.suppressed)) if rule.suppressed else whole
        lead = best - ranked.max
        choice = _Choice(token, lead.exp() / (1 + ranked.tail), ranked.doubt(lead, rule.order))

    last = trace.isnan() | (best == -math.inf)
    choice = choice._replace(token=choice.token.masked_fill(last, rule.fallback_id))
    for deferred in rule.deferred:
        last |= choice.token == deferred
    _commit(step, choice, eligible, last)
