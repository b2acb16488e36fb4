"""The ops from their documentation: float64, a sort, Python loops, nothing shared with them."""

import math

import torch


class TooClose(Exception):
    """A decision lies within the tolerance, so float32 may rightly take it the other way."""


def _splitmix64(z):
    z = (z + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def random_numbers(seed, b, step, place):
    """A position's uniform number and its random turn."""
    seed, row = (int(seed[b]), 0) if isinstance(seed, torch.Tensor) else (seed, b)
    bits = _splitmix64(_splitmix64(_splitmix64(seed) + row) + step * 2**32 + place)
    return (bits >> 40 | 1) / 2**24, bits % 2**30


def _of_row(b, *settings):
    return (x[b].item() if isinstance(x, torch.Tensor) else x for x in settings)


def _without(logits, ids):
    return logits.index_fill(0, torch.tensor(ids), -math.inf) if ids else logits


def _first_above(sums, level, tolerance):
    if (sums - level).abs().min() < tolerance:
        raise TooClose
    return int((sums <= level).sum())


def cutoff_of(allowed, temperature=0, top_p=None, top_k=None, tolerance=0, top_k_first=False):
    """The least logit that the filters keep."""
    if top_p is None and top_k is None:
        return -math.inf
    ranked = allowed.sort(descending=True).values
    cutoff = ranked[top_k - 1] if top_k and top_k < len(ranked) else -math.inf
    if top_k_first:
        ranked = ranked[ranked >= cutoff]
    if top_p is not None and top_p < 1:
        sums = (ranked / (temperature or 1)).softmax(0).cumsum(0)
        cutoff = max(cutoff, ranked[_first_above(sums, top_p, tolerance)])
    return cutoff


def _doubt(ranking, token, order):
    """1 - p, 1 - margin or the entropy, from the small terms, which float64 holds exactly."""
    p, top = ranking.softmax(0), int(ranking.argmax())
    rest = _without(ranking, [token]).sub(ranking.logsumexp(0)).exp()
    if order == "confidence":  # as the odds against, which keep their digits at both ends
        return float(rest.sum() / p[token])
    if order == "margin":
        return float(rest.sum() + rest.max())
    others = p.index_fill(0, torch.tensor(top), 0)
    return float(-torch.xlogy(others, others).sum() - p[top] * torch.log1p(-others.sum()))


def oracle_sample(
    logits,
    temperature=0,
    top_p=None,
    top_k=None,
    top_k_first=False,
    seed=0,
    step=0,
    offset=0,
    tolerance=0,
):
    """Each position's token, its probability and the entropy."""

    def position(b, i):
        row = logits[b, i].cpu().double()
        heat, share, count, now, start = _of_row(b, temperature, top_p, top_k, step, offset)
        token = int(row.argmax())
        if heat:
            cutoff = cutoff_of(row, heat, share, count, tolerance, top_k_first)
            row = row.masked_fill(row < cutoff, -math.inf) / heat
            uniform = random_numbers(seed, b, now, start + i)[0]
            token = _first_above(row.softmax(0).cumsum(0), uniform, tolerance)
        return token, float(row.softmax(0)[token]), _doubt(row, token, "entropy")

    results = [[position(b, i) for i in range(logits.shape[1])] for b in range(len(logits))]
    token, probability, entropy = torch.tensor(results, dtype=torch.float64).unbind(-1)
    return token.long(), probability, entropy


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
    temperature=0,
    top_p=None,
    top_k=None,
    rank_tempered=False,
    seed=0,
    offset=0,
    unconditional=None,
    guidance=0,
    tolerance=0,
):
    """The new tokens and unmask steps, and the trace."""
    logits, tokens, when = logits.cpu().double(), tokens.cpu().clone(), when.cpu().clone()
    trace = logits.softmax(-1).amax(-1)
    if guidance:
        mixed = (guidance + 1) * logits - guidance * unconditional.cpu().double()
        logits = torch.where(logits.isneginf(), logits, mixed.float().double())
    ks, steps, offsets = (
        torch.as_tensor(x).cpu().expand(len(logits)).tolist() for x in (k, step, offset)
    )
    size, masks = block_length or logits.shape[1], [] if mask_id is None else [mask_id]

    def candidate(b, i, threshold, temperature, top_p, top_k):
        uniform, turn = random_numbers(seed, b, steps[b], offsets[b] + i)
        row = _without(logits[b, i], banned)
        cutoff = cutoff_of(_without(row, masks), temperature, top_p, top_k, tolerance)
        row = row.masked_fill(row < cutoff, -math.inf)
        token = int(_without(row, masks).argmax())
        if temperature:
            sums = (_without(row, masks) / temperature).softmax(0).cumsum(0)
            token = _first_above(sums, uniform, tolerance)
        if token in deferred:
            return 2, 0, i, token
        ranking = _without(row, deferred) / (temperature if temperature and rank_tempered else 1)
        if threshold is not None and ranking.softmax(0)[token] >= threshold:
            return 0, 0, i, token
        judged = token if order == "confidence" else int(_without(ranking, masks).argmax())
        return 1, turn if order == "random" else _doubt(ranking, judged, order), i, token

    for b in range(len(logits)):
        masked = [i for i, t in enumerate(when[b].tolist()) if t < 0]
        own = list(_of_row(b, threshold, temperature, top_p, top_k))
        ranked = sorted(candidate(b, i, *own) for i in masked if i // size == masked[0] // size)
        has_threshold = own[0] is not None and own[0] <= 1
        count = max(ks[b], sum(group == 0 for group, *_ in ranked), has_threshold)
        if 0 < count < len(ranked):
            before, after = ranked[count - 1][1], ranked[count][1]
            if abs(after - before) < 10 * tolerance * after:
                raise TooClose
        for *_, i, token in ranked[:count]:
            tokens[b, i], when[b, i] = token, steps[b]
    return tokens, when, trace


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rotated(x):
    """[N, K], padded with zeros, each run of 64 times the orthogonal Hadamard matrix."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    runs = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64))
    return (runs @ torch.tensor(signs).double() / 8).flatten(1)


def roped(x, positions, speeds):
    """RoPE on [N, heads, size], as a product of complex numbers."""
    angles = torch.outer(positions.double(), speeds.double())[:, None]
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat((turned.real, turned.imag), -1)
