"""Backend "torch": both ops in plain PyTorch. This is what the kernels compute."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast.ops.step import Step


class Summary(NamedTuple):
    """A row of logits, [...] each. The sums run over d = logit - max, less one maximal entry."""

    max: Tensor
    argmax: Tensor
    second: Tensor  # the largest d
    tail: Tensor  # sum of exp(d)
    weighted: Tensor  # sum of d exp(d)

    @property
    def confidence(self) -> Tensor:
        return torch.where(self.max.isfinite(), 1 / (1 + self.tail), math.nan)

    def doubt(self, lead: Tensor, order: str) -> Tensor:
        """Low for a position that should go first; `lead` is its token's logit less the max."""
        mass = 1 + self.tail
        if order == "confidence":  # -log p
            return self.tail.log1p() - lead
        if order == "entropy":
            return self.tail.log1p() - self.weighted / mass
        # 1 - margin. A token that trails the mask has a negative margin.
        return torch.where(
            lead < 0, 1 - lead.expm1() / mass, (self.tail + self.second.exp()) / mass
        )


def summarize(logits: Tensor) -> Summary:
    peak, argmax = logits.max(-1)
    ids = torch.arange(logits.shape[-1], device=logits.device)
    d = (logits - peak[..., None]).masked_fill(ids == argmax[..., None], -math.inf)
    e = d.exp()
    return Summary(peak, argmax, d.amax(-1), e.sum(-1), (d.clamp(min=-1000) * e).sum(-1))


def without(logits: Tensor, ids: tuple[int, ...]) -> Tensor:
    for token in ids:
        vocabulary = torch.arange(logits.shape[-1], device=logits.device)
        logits = logits.masked_fill(vocabulary == token, -math.inf)
    return logits


def commit(step: Step, token: Tensor, probability: Tensor, doubt: Tensor, last: Tensor) -> None:
    """Write `token` where `probability` passes and at the k least doubts; `last` goes last."""
    rule, masked = step.rule, step.unmask_step < 0  # [B, G]
    block = torch.arange(masked.shape[1], device=masked.device) // rule.block_length
    first = torch.where(masked, block, masked.shape[1]).amin(-1, keepdim=True)
    eligible = masked & (block == first)

    passed = (probability >= rule.threshold) & ~last
    key = doubt.masked_fill(last, torch.finfo(doubt.dtype).max).masked_fill(passed, -math.inf)
    rank = key.masked_fill(~eligible, math.inf).argsort(stable=True).argsort()
    k, now = (x[:, None] if isinstance(x, Tensor) else x for x in (step.k, step.step))
    chosen = eligible & (passed | (rank < k) | (rank < int(rule.threshold <= 1)))

    step.tokens.copy_(torch.where(chosen, token, step.tokens))
    step.unmask_step.copy_(torch.where(chosen, now, step.unmask_step))


def confidence(logits: Tensor, out: Tensor, token: Tensor) -> None:
    row = summarize(logits.float())
    out.copy_(row.confidence)
    token.copy_(row.argmax.masked_fill(out.isnan(), 0))


def unmask_step(logits: Tensor, step: Step) -> None:
    rule, logits = step.rule, logits.float()
    suppressed = (*rule.banned, *rule.deferred)
    whole = summarize(logits)
    ranked = summarize(without(logits, suppressed)) if suppressed else whole
    best, token = without(logits, (rule.mask_id, *rule.banned)).max(-1)
    step.trace.copy_(whole.confidence)

    last = step.trace.isnan() | (best == -math.inf)
    token = token.masked_fill(last, rule.spare_id)
    for deferred in rule.deferred:
        last |= token == deferred
    lead = best - ranked.max
    commit(step, token, lead.exp() / (1 + ranked.tail), ranked.doubt(lead, rule.order), last)
