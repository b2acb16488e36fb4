"""First launch: a program reads one piece of one row, once, and writes its summary."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.launch import Kernel
from dllm_fast.ops.triton_kernels.row import load_tile, place_of
from dllm_fast.ops.triton_kernels.summary import (
    CONFIDENCE,
    ENTROPY,
    FIELDS,
    GUIDED_PLANE,
    INF,
    LOWEST,
    MARGIN,
    Summary,
    exp,
    merge_all,
    store_piece,
)

LOADS = constexpr(4)  # in flight for each thread, of eight logits each


@triton.jit
def _empty(LANES: constexpr, ORDER: constexpr) -> "Summary":
    lowest, zero = tl.full([LANES], -INF, tl.float32), tl.full([LANES], 0, tl.float32)
    return lowest, tl.full([LANES], 0, tl.int32), zero, lowest if ORDER == MARGIN else zero


@triton.jit
def _meet(peak: tensor, index: tensor, x: tensor, place: tensor) -> "tuple[tensor, tensor, tensor]":
    """The winner, its index, and the loser. A NaN loses, and so reaches the tail."""
    wins = x > peak
    loser, index = tl.where(wins, peak, x), tl.where(wins, place, index)
    return tl.maximum(peak, x), index, loser


@triton.jit
def _fold(lanes: "Summary", x: tensor, begin: tensor, ORDER: constexpr) -> "Summary":
    """Add four logits, [LANES, 2, 2], to each lane's summary. Its index leaves out the lane's own.

    Each logit meets the lane's maximum, and the loser joins the tail. So the sums need no test for
    "is this the maximum", and what was summed before is rescaled only once for the four.
    """
    before, index, tail, extra = lanes
    even, odd = tl.split(x)
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    peak, index, x0 = _meet(before, index, x0, begin)
    peak, index, x1 = _meet(peak, index, x1, begin + x.shape[0])
    peak, index, x2 = _meet(peak, index, x2, begin + 2 * x.shape[0])
    peak, index, x3 = _meet(peak, index, x3, begin + 3 * x.shape[0])
    losers = x0, x1, x2, x3

    origin = tl.maximum(peak, LOWEST)
    gap = before - origin
    scale = exp(gap)
    tail *= scale
    if ORDER == ENTROPY:
        extra = extra * scale + tl.maximum(gap, LOWEST) * tail
    for i in tl.static_range(LOADS):
        d = losers[i] - origin
        e = exp(d)
        tail += e
        if ORDER == MARGIN:
            extra = tl.maximum(extra, losers[i])
        if ORDER == ENTROPY:
            extra += tl.maximum(d, LOWEST) * e
    return peak, index, tail, extra


@triton.jit
def _publish(cell: tensor, rows: tensor, lanes: "Summary", ORDER: constexpr) -> None:
    peak, index, tail, extra = lanes
    index += tl.arange(0, index.shape[0])
    store_piece(cell, rows, merge_all((peak, index, tail, extra), ORDER), ORDER)


@Kernel
def scan_kernel(
    workspace: tensor,
    logits: tensor,
    batch_stride: tl.int64,
    position_stride: tl.int64,
    unconditional: tensor,
    unconditional_b: tl.int64,
    unconditional_g: tl.int64,
    weight: tl.float32,
    length: tl.int32,
    vocab: tl.int32,
    mask_id: tl.int32,
    id0: tl.int32,
    id1: tl.int32,
    id2: tl.int32,
    id3: tl.int32,
    id4: tl.int32,
    id5: tl.int32,
    id6: tl.int32,
    id7: tl.int32,
    tiles: tl.int32,  # in a piece
    ORDER: constexpr,
    GUIDED: constexpr,
    LANES: constexpr,
    SLOTS: constexpr,  # how many of id0..7 are looked at
) -> None:
    """Grid (rows, splits). With guidance, the row's own summary serves only the trace."""
    OWN_ORDER: constexpr = CONFIDENCE if GUIDED else ORDER
    rows, split = tl.num_programs(0).to(tl.int64), tl.program_id(1)
    b, position = place_of(length)
    logits += b * batch_stride + position * position_stride
    twin = logits
    if GUIDED:
        twin = unconditional + b * unconditional_b + position * unconditional_g
    row = logits, twin, weight, GUIDED, vocab
    held = (mask_id, id0, id1, id2, id3, id4, id5, id6, id7)[: 1 + SLOTS]

    # Each lane keeps a summary of its own, so the loop crosses no threads.
    pair = tl.arange(0, 2)
    lanes = tl.arange(0, LANES)[:, None, None] + (2 * pair[:, None] + pair[None, :])[None] * LANES
    own, guided = _empty(LANES, OWN_ORDER), _empty(LANES, ORDER)
    end = tl.minimum((split + 1) * tiles, (vocab - 1) // (LOADS * LANES) + 1)
    for tile in range(split * tiles, end):
        x, mixed = load_tile(row, tile, lanes, held, "evict_first")
        own = _fold(own, x, tile * (LOADS * LANES), OWN_ORDER)
        if GUIDED:
            guided = _fold(guided, mixed, tile * (LOADS * LANES), ORDER)

    cell = workspace + split * FIELDS * rows + tl.program_id(0)
    _publish(cell, rows, own, OWN_ORDER)
    if GUIDED:
        _publish(cell + GUIDED_PLANE * rows, rows, guided, ORDER)
