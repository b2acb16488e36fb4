"""The step op from its documentation: float64 softmax, Python loops, nothing shared with it."""

import math

import torch


def _merit(p, token, order):
    if order == "confidence":
        return float(p[token])
    if order == "entropy":
        return float(torch.xlogy(p, p).sum())
    return float(p[token] - p.index_fill(0, torch.tensor(token), 0).max())


def oracle_step(
    logits,
    tokens,
    when,
    k=1,
    step=0,
    *,
    order="confidence",
    block_length=None,
    threshold=None,
    mask_id=None,
    banned=(),
    deferred=(),
):
    """The new tokens and unmask steps, and the trace."""
    logits, tokens, when = logits.cpu().double(), tokens.cpu().clone(), when.cpu().clone()
    ks, steps = (torch.as_tensor(x).cpu().expand(len(logits)).tolist() for x in (k, step))
    size = block_length or logits.shape[1]
    for b, rows in enumerate(logits):
        masked = [i for i, t in enumerate(when[b].tolist()) if t < 0]
        candidates, passed = [], 0
        for i in (i for i in masked if i // size == masked[0] // size):
            choice, ranking = rows[i].clone(), rows[i].clone()
            choice[[*banned, *([] if mask_id is None else [mask_id])]] = -math.inf
            ranking[[*banned, *deferred]] = -math.inf
            token, p = int(choice.argmax()), ranking.softmax(0)
            passes = threshold is not None and token not in deferred and p[token] >= threshold
            merit = -math.inf if token in deferred else _merit(p, token, order)
            candidates.append((not passes, -merit, i, token))
            passed += bool(passes)
        for *_, i, token in sorted(candidates)[: max(ks[b], passed, threshold is not None)]:
            tokens[b, i], when[b, i] = token, steps[b]
    return tokens, when, logits.softmax(-1).amax(-1)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
