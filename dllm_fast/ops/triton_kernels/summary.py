"""The row summary, its merges, and the workspace in which the launches pass it on.

A summary travels as (max, index, tail, extra), where extra is the runner-up for the margin order
and the weighted tail for entropy. `order` is a constant in the scan, and a run-time value after it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

CONFIDENCE, MARGIN, ENTROPY, RANDOM = constexpr(0), constexpr(1), constexpr(2), constexpr(3)
INF = constexpr(float("inf"))
LOWEST = constexpr(-3.4028234663852886e38)
NO_INDEX = constexpr(2**31 - 1)

# The workspace is [PLANES, rows] of 32-bit words. Its planes are the FIELDS of each piece's
# summary, those again for the guided row, and then each position's rank and token.
FIELDS = constexpr(4)
MAX_SPLITS = constexpr(8)
GUIDED_PLANE = constexpr(FIELDS.value * MAX_SPLITS.value)
CHOICE_PLANE = constexpr(2 * GUIDED_PLANE.value)
PLANES = CHOICE_PLANE.value + 2

Summary = tuple[tensor, tensor, tensor, tensor]


@triton.jit
def exp(d: tensor) -> tensor:
    return tl.exp2(d * 1.4426950408889634)


@triton.jit
def gap_below(low: tensor, high: tensor) -> tensor:
    """low - high, raised to where its exp is still 0 but it is no longer -inf or NaN."""
    return tl.maximum(low - tl.maximum(high, LOWEST), -1000.0)


@triton.jit
def no_extra(order: tensor) -> tensor:
    return tl.where(order == MARGIN, -INF, 0.0)


@triton.jit
def single(logit: tensor, index: tensor, order: tensor) -> "Summary":
    real, zero = logit == logit, tl.zeros_like(logit)
    return tl.where(real, logit, -INF), index, tl.where(real, zero, logit), zero + no_extra(order)


@triton.jit
def beats(max_a: tensor, index_a: tensor, max_b: tensor, index_b: tensor) -> tensor:
    return (max_a > max_b) | ((max_a == max_b) & (index_a < index_b))


@triton.jit
def merge(a: "Summary", b: "Summary", order: tensor) -> "Summary":
    swap = beats(b[0], b[1], a[0], a[1])
    high, low = tl.where(swap, b[0], a[0]), tl.where(swap, a[0], b[0])
    gap = gap_below(low, high)
    scale, mass = exp(gap), 1 + tl.where(swap, a[2], b[2])
    extra = tl.where(swap, b[3], a[3])
    if order == MARGIN:
        extra = tl.maximum(extra, low)
    if order == ENTROPY:
        extra += scale * (tl.where(swap, a[3], b[3]) + gap * mass)
    return high, tl.where(swap, b[1], a[1]), tl.where(swap, b[2], a[2]) + scale * mass, extra


@triton.jit
def merge_all(parts: "Summary", order: tensor) -> "Summary":
    """Along the first axis."""
    peak, index, tail, extra = parts
    top = tl.max(peak, 0)
    first = tl.min(tl.where(peak == top, index, NO_INDEX), 0)
    winner, gap = index == first, gap_below(peak, top)
    scale, mass = exp(gap), tl.where(winner, tail, 1 + tail)
    merged_extra = top
    if order == MARGIN:
        merged_extra = tl.max(tl.where(winner, extra, peak), 0)
    if order == ENTROPY:
        merged_extra = tl.sum(scale * (extra + gap * mass), 0)
    return top, first, tl.sum(scale * mass, 0), merged_extra


@triton.jit
def confidence_of(summary: "Summary") -> tensor:
    # max - max is NaN for an infinite max, and 0 otherwise.
    return tl.div_rn(1 + (summary[0] - summary[0]), 1 + summary[2])


@triton.jit
def store_piece(cell: tensor, rows: tensor, piece: "Summary", ORDER: constexpr) -> None:
    tl.store(cell, piece[0].to(tl.int32, bitcast=True))
    tl.store(cell + rows, piece[1])
    tl.store(cell + 2 * rows, piece[2].to(tl.int32, bitcast=True))
    if ORDER != CONFIDENCE:
        tl.store(cell + 3 * rows, piece[3].to(tl.int32, bitcast=True))


@triton.jit
def load_merged(
    cell: tensor, split: tensor, present: tensor, rows: tensor, order: tensor
) -> "Summary":
    """A row's summary from its pieces. `split` counts them along the first axis."""
    words = cell + split * (FIELDS * rows)
    floats = words.to(tl.pointer_type(tl.float32))
    has_extra = tl.where((order == MARGIN) | (order == ENTROPY), present, False)
    pieces = (
        tl.load(floats, mask=present, other=-INF),
        tl.load(words + rows, mask=present, other=NO_INDEX),
        tl.load(floats + 2 * rows, mask=present, other=0.0),
        tl.load(floats + 3 * rows, mask=has_extra, other=0.0),
    )
    return merge_all(pieces, order)
