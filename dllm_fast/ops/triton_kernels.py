"""The Triton kernels. kernels/common/summary.h and verdict.h derive the arithmetic.

A summary travels as (max, index, tail, extra), where extra is the runner-up for the margin order
and the weighted tail for entropy.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

CONFIDENCE, MARGIN, ENTROPY = constexpr(0), constexpr(1), constexpr(2)
FIELDS = constexpr(4)
MAX_SPLITS = constexpr(8)  # as in kernels/cuda/partials.cuh
MAX_LENGTH = constexpr(4096)
TILE = constexpr(1024)  # logits a scan step: one 128-bit load a thread, in 16 bits with four warps
POSITIONS = constexpr(256)  # rows of logits that the second launch judges at a time

INF = constexpr(float("inf"))
LOWEST = constexpr(-3.4028234663852886e38)
LAST = constexpr(0x7F800001)  # 1 + the bits of inf
INELIGIBLE = constexpr(0x7FFFFFFF)
Summary = tuple[tensor, tensor, tensor, tensor]


@triton.jit
def _exp(d: tensor) -> tensor:
    return tl.exp2(d * 1.4426950408889634)


@triton.jit
def _gap(low: tensor, high: tensor) -> tensor:
    """low - high, but -inf where both are."""
    return low - tl.maximum(high, LOWEST)


@triton.jit
def _log1p(x: tensor) -> tensor:
    # Dividing by u - 1 cancels the rounding of u. libdevice's log1p has no interpreted form.
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / tl.where(u == 1, 1.0, u - 1)))


@triton.jit
def _beats(max_a: tensor, index_a: tensor, max_b: tensor, index_b: tensor) -> tensor:
    return (max_a > max_b) | ((max_a == max_b) & (index_a < index_b))


@triton.jit
def _merge(a: "Summary", b: "Summary", ORDER: constexpr) -> "Summary":
    swap = _beats(b[0], b[1], a[0], a[1])
    high, low = tl.where(swap, b[0], a[0]), tl.where(swap, a[0], b[0])
    gap = tl.maximum(_gap(low, high), -1000.0)
    scale, mass = _exp(gap), 1 + tl.where(swap, a[2], b[2])
    extra = tl.where(swap, b[3], a[3])
    if ORDER == MARGIN:
        extra = tl.maximum(extra, low)
    if ORDER == ENTROPY:
        extra += scale * (tl.where(swap, a[3], b[3]) + gap * mass)
    return high, tl.where(swap, b[1], a[1]), tl.where(swap, b[2], a[2]) + scale * mass, extra


@triton.jit
def _no_extra(like: tensor, ORDER: constexpr) -> tensor:
    return tl.full(like.shape, -INF if ORDER == MARGIN else 0.0, tl.float32)


@triton.jit
def _held_out(row: tensor, token: tensor, valid: tensor, ORDER: constexpr) -> "Summary":
    """The summary of one logit of each row; of none if `token` is -1."""
    token = tl.where(valid, token, -1)
    valid = token >= 0
    x = tl.where(valid, tl.load(row + token, mask=valid).to(tl.float32), -INF)
    index = tl.where(valid, token, INELIGIBLE)
    return tl.where(x == x, x, -INF), index, tl.where(x == x, 0.0, x), _no_extra(x, ORDER)


@triton.jit
def _piece(partials: tensor, rows: tensor, valid: tensor, ORDER: constexpr) -> "Summary":
    peak = tl.load(partials, mask=valid, other=-INF)
    index = tl.load(partials.to(tl.pointer_type(tl.int32)) + rows, mask=valid, other=INELIGIBLE)
    tail = tl.load(partials + 2 * rows, mask=valid, other=0.0)
    extra = _no_extra(peak, ORDER)
    if ORDER != CONFIDENCE:
        extra = tl.load(partials + 3 * rows, mask=valid, other=extra)
    return peak, index, tail, extra


@triton.jit
def _merged(
    partials: tensor, rows: tensor, splits: tensor, valid: tensor, ORDER: constexpr
) -> "Summary":
    rows, splits = rows.to(tl.int64), tl.where(valid, splits, 0)
    summary = _piece(partials, rows, valid, ORDER)
    for split in tl.static_range(1, MAX_SPLITS):
        piece = _piece(partials + split * FIELDS * rows, rows, split < splits, ORDER)
        summary = _merge(summary, piece, ORDER)
    return summary


@triton.jit
def _confidence(summary: "Summary") -> tensor:
    # max - max is NaN for an infinite max, and 0 otherwise.
    return tl.div_rn(1 + (summary[0] - summary[0]), 1 + summary[2])


@triton.jit(do_not_specialize=["rows", "length", "mask_id", "id0", "id1", "id2"])
def scan_kernel(
    logits: tensor,
    partials: tensor,  # [splits, FIELDS, rows] float32
    rows: tl.int32,
    length: tl.int32,
    vocab: tensor,
    piece: tensor,  # a multiple of TILE
    batch_stride: tensor,
    position_stride: tensor,
    mask_id: tl.int32,
    id0: tl.int32,
    id1: tl.int32,
    id2: tl.int32,
    ORDER: constexpr,
) -> None:
    """Grid (rows, splits): read one piece of one row, once, and write its summary."""
    row, split = tl.program_id(0), tl.program_id(1)
    logits += (row // length).to(tl.int64) * batch_stride
    logits += (row % length).to(tl.int64) * position_stride
    begin = split * piece
    lanes = tl.arange(0, TILE)

    # Each lane keeps a summary of its own, so the loop crosses no threads. An entry either joins
    # the tail or sends the old maximum there, and both need only exp(loser - winner).
    peak = tl.full([TILE], -INF, tl.float32)
    won_at = tl.full([TILE], 0, tl.int32) + begin
    tail = tl.zeros([TILE], tl.float32)
    extra = _no_extra(peak, ORDER)
    for tile in tl.range(begin, tl.minimum(begin + piece, vocab), TILE, num_stages=4):
        ids = tile + lanes
        x = tl.load(logits + ids, mask=ids < vocab, eviction_policy="evict_first").to(tl.float32)
        # An id lies in this tile if it shares the tile's high bits; -1 lies in none.
        special = ((mask_id & -TILE) == tile) | ((id0 & -TILE) == tile)
        special |= ((id1 & -TILE) == tile) | ((id2 & -TILE) == tile)
        if special | (tile + TILE > vocab):
            skip = (ids == mask_id) | (ids == id0) | (ids == id1) | (ids == id2)
            x = tl.where(skip | (ids >= vocab), -INF, x)
        wins = x > peak  # a NaN loses, and so reaches the tail
        loser = tl.where(wins, peak, x)
        peak = tl.where(wins, x, peak)
        won_at = tl.where(wins, tile, won_at)
        d = _gap(loser, peak)
        e = _exp(d)
        if ORDER == MARGIN:
            extra = tl.maximum(extra, loser)
        if ORDER == ENTROPY:
            term = tl.maximum(d, LOWEST) * e
            extra = tl.where(wins, extra * e + term * (1 + tail), extra + term)
        tail = tl.where(wins, tail * e, tail) + e

    top = tl.max(peak)
    index = tl.min(tl.where(peak == top, won_at + lanes, INELIGIBLE))
    winner = won_at + lanes == index
    gap = tl.maximum(_gap(peak, top), -1000.0)
    scale, mass = _exp(gap), tl.where(winner, tail, 1 + tail)

    rows64 = rows.to(tl.int64)
    partials += split * FIELDS * rows64 + row
    tl.store(partials, top)
    tl.store(partials + rows64, index.to(tl.float32, bitcast=True))
    tl.store(partials + 2 * rows64, tl.sum(scale * mass))
    if ORDER == MARGIN:
        tl.store(partials + 3 * rows64, tl.max(tl.where(winner, extra, peak)))
    if ORDER == ENTROPY:
        tl.store(partials + 3 * rows64, tl.sum(scale * (extra + gap * mass)))


@triton.jit(do_not_specialize=["rows", "splits"])
def confidence_kernel(
    partials: tensor, confidence: tensor, token: tensor, rows: tl.int32, splits: tl.int32
) -> None:
    """Grid (rows / POSITIONS): merge each row's pieces."""
    row = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    valid = row < rows
    summary = _merged(partials + row, rows, splits, valid, CONFIDENCE)
    value = _confidence(summary)
    tl.store(confidence + row, value, mask=valid)
    tl.store(token + row, tl.where(value == value, summary[1], 0), mask=valid)


@triton.jit
def _judge(
    scanned: "Summary",
    row: tensor,
    valid: tensor,
    mask_id: tensor,
    suppressed: "tuple[tensor, ...]",
    deferred: tensor,
    spare_id: tensor,
    threshold: tensor,
    ORDER: constexpr,
) -> "tuple[tensor, tensor, tensor]":
    """Fold the held-out ids back in: each position's confidence, token and rank."""
    ranked = _merge(scanned, _held_out(row, mask_id, valid, ORDER), ORDER)
    whole, best, token = ranked, scanned[0], scanned[1]
    for i in tl.static_range(3):
        entry = _held_out(row, suppressed[i], valid, ORDER)
        whole = _merge(whole, entry, CONFIDENCE)
        takes = (i < deferred) & _beats(entry[0], entry[1], best, token)
        best, token = tl.where(takes, entry[0], best), tl.where(takes, entry[1], token)

    peak, _, tail, extra = ranked
    lead, mass = _gap(scanned[0], peak), 1 + tail
    if ORDER == CONFIDENCE:
        doubt = _log1p(tail) - lead
    elif ORDER == ENTROPY:
        doubt = _log1p(tail) - extra / mass
    else:
        doubt = tl.where(lead < 0, 1 + (1 - _exp(lead)) / mass, (tail + _exp(extra - peak)) / mass)
    passed = tl.div_rn(_exp(lead), mass) >= threshold
    rank = tl.where(passed, 0, doubt.to(tl.int32, bitcast=True) + 1)

    confidence = _confidence(whole)
    chosen = (confidence == confidence) & (best > -INF)
    rank = tl.where(chosen & (token == scanned[1]), rank, LAST)
    return confidence, tl.where(chosen, token, spare_id), rank


@triton.jit
def _per_row(values: "tuple[tensor, ...]", b: tensor) -> tensor:
    """(pointer, stride, value); the pointer is read only if the value is -1."""
    return tl.load(values[0] + b * values[1], mask=values[2] < 0, other=values[2])


# Everything but the order is a run-time value, so that no step of a decode waits for a compiler.
@triton.jit(do_not_specialize=range(30))
def unmask_kernel(
    logits: tensor,
    partials: tensor,
    verdicts: tensor,  # [B, G, 2] int32 scratch: rank and token
    tokens: tensor,
    unmask_step: tensor,
    trace: tensor,
    ks: tensor,
    steps: tensor,
    batch_stride: tl.int64,
    position_stride: tl.int64,
    tokens_b: tl.int64,  # the two strides of each [B, G] tensor
    tokens_g: tl.int64,
    unmask_b: tl.int64,
    unmask_g: tl.int64,
    trace_b: tl.int64,
    trace_g: tl.int64,
    ks_stride: tl.int64,
    k: tl.int32,
    steps_stride: tl.int64,
    step: tl.int32,
    length: tl.int32,
    splits: tl.int32,
    block_length: tl.int32,
    threshold: tl.float32,
    mask_id: tl.int32,
    id0: tl.int32,
    id1: tl.int32,
    id2: tl.int32,
    deferred: tl.int32,  # how many of id0..2 are deferred; the rest are banned
    spare_id: tl.int32,
    ORDER: constexpr,
) -> None:
    """Grid (B): merge, judge, pick the k best masked positions and write them."""
    b = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0) * length
    count = tl.maximum(_per_row((ks, ks_stride, k), b), tl.where(threshold <= 1, 1, 0))
    now = _per_row((steps, steps_stride, step), b)
    tokens += b * tokens_b
    unmask_step += b * unmask_b
    verdicts += b * length * 2

    first_masked = length
    for start in range(0, length, POSITIONS):
        i = start + tl.arange(0, POSITIONS)
        valid, wide = i < length, i.to(tl.int64)
        masked = tl.load(unmask_step + wide * unmask_g, mask=valid, other=0) < 0
        scanned = _merged(partials + b * length + i, rows, splits, valid, ORDER)
        row = logits + b * batch_stride + wide * position_stride
        confidence, token, rank = _judge(
            scanned, row, valid, mask_id, (id0, id1, id2), deferred, spare_id, threshold, ORDER
        )
        tl.store(trace + b * trace_b + wide * trace_g, confidence, mask=valid)
        tl.store(verdicts + 2 * i, tl.where(masked, rank, INELIGIBLE), mask=valid)
        tl.store(verdicts + 2 * i + 1, token, mask=valid)
        first_masked = tl.minimum(first_masked, tl.min(tl.where(masked, i, length)))
    tl.debug_barrier()  # threads now read verdicts that others wrote

    # Raise `bound` past the next smallest key, `count` times: one round a token of the decode.
    end = tl.minimum(length, (first_masked // block_length + 1) * block_length)
    every = tl.arange(0, MAX_LENGTH)
    ranks = tl.load(verdicts + 2 * every, mask=every < end, other=INELIGIBLE)
    keys = ranks.to(tl.int64) << 32 | every
    none = tl.full([], INELIGIBLE, tl.int64) << 32
    bound = tl.full([], 0, tl.int64)
    for _ in range(tl.minimum(count, end - first_masked).to(tl.int32)):
        bound = tl.min(tl.where(keys >= bound, keys, none)) + 1
    bound = tl.minimum(bound, none)

    for start in range(0, end, POSITIONS):
        i = start + tl.arange(0, POSITIONS)
        wide = i.to(tl.int64)
        rank = tl.load(verdicts + 2 * i, mask=i < end, other=INELIGIBLE)
        token = tl.load(verdicts + 2 * i + 1, mask=i < end)
        chosen = (rank == 0) | ((rank.to(tl.int64) << 32 | wide) < bound)
        tl.store(tokens + wide * tokens_g, token, mask=chosen)
        tl.store(unmask_step + wide * unmask_g, now, mask=chosen)
