"""The first launch of each op, in which a program summarises one piece of one row of logits.

A row is the logits of one position. kernels/common/summary.h defines a summary. The later launches
read rows and merge summaries with the functions here.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

CONFIDENCE, MARGIN, ENTROPY, RANDOM = constexpr(0), constexpr(1), constexpr(2), constexpr(3)
INF = constexpr(float("inf"))
LOWEST = constexpr(-3.4028234663852886e38)
NO_INDEX = constexpr(2**31 - 1)

# The workspace is [PLANES, rows] of 32-bit words. Its planes are the FIELDS of each piece's
# summary, those again for the guided row, and then each position's choice.
FIELDS = constexpr(4)
MAX_SPLITS = constexpr(8)
GUIDED_PLANE = constexpr(FIELDS.value * MAX_SPLITS.value)
RANK_PLANE, TOKEN_PLANE, PROBABILITY_PLANE, DOUBT_PLANE = (
    constexpr(2 * GUIDED_PLANE.value + i) for i in range(4)
)
PLANES = DOUBT_PLANE.value + 1

# (max, index, tail, extra), where extra is the runner-up for the margin order and the weighted tail
# for entropy. `order` is a constant in the scan, and a run-time value after it.
Summary = tuple[tensor, tensor, tensor, tensor]


@triton.jit
def exp(d: tensor) -> tensor:
    return tl.exp2(d * 1.4426950408889634)


@triton.jit
def gap_below(low: tensor, high: tensor) -> tensor:
    """Return low - high, clamped to where its exp is still 0 but it is no longer -inf or NaN."""
    return tl.maximum(low - tl.maximum(high, LOWEST), -1000.0)


@triton.jit
def _no_extra(order: tensor) -> tensor:
    return tl.where(order == MARGIN, -INF, 0.0)


@triton.jit
def single(logit: tensor, index: tensor, order: tensor) -> "Summary":
    """Return the summary of one logit. A NaN goes into the tail, where every merge keeps it."""
    real, zero = logit == logit, tl.zeros_like(logit)
    return tl.where(real, logit, -INF), index, tl.where(real, zero, logit), zero + _no_extra(order)


@triton.jit
def beats(max_a: tensor, index_a: tensor, max_b: tensor, index_b: tensor) -> tensor:
    return (max_a > max_b) | ((max_a == max_b) & (index_a < index_b))


@triton.jit
def merge(a: "Summary", b: "Summary", order: tensor) -> "Summary":
    """Return the summary of two disjoint sets of logits."""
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
def _merge_all(parts: "Summary", order: tensor) -> "Summary":
    """Merge summaries along the first axis."""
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
def _store_piece(cell: tensor, rows: tensor, piece: "Summary", ORDER: constexpr) -> None:
    tl.store(cell, piece[0].to(tl.int32, bitcast=True))
    tl.store(cell + rows, piece[1])
    tl.store(cell + 2 * rows, piece[2].to(tl.int32, bitcast=True))
    if ORDER != CONFIDENCE:
        tl.store(cell + 3 * rows, piece[3].to(tl.int32, bitcast=True))


@triton.jit
def load_merged(
    cell: tensor, split: tensor, present: tensor, rows: tensor, order: tensor
) -> "Summary":
    """Load and merge the summaries of a row's pieces. `split` numbers them along the first axis."""
    words = cell + split * (FIELDS * rows)
    floats = words.to(tl.pointer_type(tl.float32))
    has_extra = tl.where((order == MARGIN) | (order == ENTROPY), present, False)
    pieces = (
        tl.load(floats, mask=present, other=-INF),
        tl.load(words + rows, mask=present, other=NO_INDEX),
        tl.load(floats + 2 * rows, mask=present, other=0.0),
        tl.load(floats + 3 * rows, mask=has_extra, other=0.0),
    )
    return _merge_all(pieces, order)


Row = tuple[tensor, tensor, tensor, tensor, tensor]  # logits, unconditional, weight, guided, vocab
Ids = tuple[tensor, ...]  # ids that a pass holds out, or treats as -inf; -1 where unused


@triton.jit
def place_of(length: tensor) -> "tuple[tensor, tensor]":
    """Return the batch row and the position of a program that has one row of logits."""
    return (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)


@triton.jit
def _guide(conditional: tensor, unconditional: tensor, weight: tensor) -> tensor:
    """Apply guidance. A conditional logit of -inf stays -inf, since -inf - -inf is NaN."""
    mixed = tl.fma(weight, conditional - unconditional, conditional)
    return tl.where(conditional == -INF, conditional, mixed)


@triton.jit
def gather(row: "Row", ids: tensor, wanted: tensor) -> tensor:
    """Load the logits of `ids`, with any guidance applied, and -inf where they are not wanted."""
    x = tl.where(wanted, tl.load(row[0] + ids, mask=wanted).to(tl.float32), -INF)
    if row[3]:
        x = _guide(x, tl.load(row[1] + ids, mask=wanted).to(tl.float32), row[2])
    return x


@triton.jit
def is_seen(ids: tensor, vocab: tensor, held: "Ids") -> tensor:
    seen = ids < vocab
    for i in tl.static_range(len(held)):
        seen &= ids != held[i]
    return seen


@triton.jit
def _load_wide(pointer: tensor, ids: tensor, POLICY: constexpr) -> tensor:
    # The pointer is aligned already. The hint goes on a rounded copy, or it would reach all loads.
    aligned = tl.multiple_of((pointer.to(tl.int64) & -16).to(pointer.dtype), 16)
    return tl.load(aligned + ids, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def load_tile(
    row: "Row", tile: tensor, lanes: tensor, held: "Ids", POLICY: constexpr
) -> "tuple[tensor, tensor]":
    """Load the logits at tile * size + lanes, and return them without and with guidance.

    Ids that are held out or past the vocabulary's end get -inf.
    """
    logits, unconditional, weight, guided, vocab = row
    SIZE: constexpr = lanes.numel
    ids = tile * SIZE + lanes
    plain = ((logits.to(tl.int64) | unconditional.to(tl.int64)) % 16 == 0) & (tile < vocab // SIZE)
    for i in tl.static_range(len(held)):
        plain &= (held[i] & -SIZE) != tile * SIZE  # no tile starts where -1 does
    if plain:
        own = _load_wide(logits, ids, POLICY)
        mixed = own
        if guided:
            mixed = _guide(own, _load_wide(unconditional, ids, POLICY), weight)
    else:
        # Against ids that the loop doesn't change, LLVM would keep a counter for each comparison.
        here = [tl.where((token & -SIZE) == tile * SIZE, token, -1) for token in held]
        seen = is_seen(ids, vocab, here)
        own = tl.where(seen, tl.load(logits + ids, mask=seen).to(tl.float32), -INF)
        mixed = own
        if guided:
            mixed = _guide(own, tl.load(unconditional + ids, mask=seen).to(tl.float32), weight)
    return own, mixed


class Kernel:
    """A decorator that specialises a kernel only on its constants and the type of the logits.

    This has three benefits. No step of a decode waits for a compiler. Aligned and unaligned rows
    run one binary, and get the same bits. And a launch can skip Triton's search for the right
    binary, which is most of a launch's cost.

    The function's constants must come after its other parameters.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        variables = [p.name for p in parameters if p.annotation is not constexpr]
        self.jitted = triton.jit(function, do_not_specialize=variables)
        self.binaries: dict[tuple, Any] = {}

    def launch(
        self, grid: tuple[int, int], warps: int, logits: Tensor, arguments: tuple, *constants: int
    ) -> None:
        """Launch the kernel on the current device, which must be the device of `logits`."""
        key = logits.get_device(), logits.dtype, warps, constants
        binary = self.binaries.get(key)
        if binary is None:  # always so in Triton's interpreter
            options = {"num_warps": warps, "enable_fp_fusion": True}
            self.binaries[key] = self.jitted[grid](*arguments, *constants, **options)
        else:
            binary[(*grid, 1)](*arguments, *constants)


LOADS = constexpr(4)  # in flight for each thread, of eight logits each


@triton.jit
def _empty(LANES: constexpr, ORDER: constexpr) -> "Summary":
    lowest, zero = tl.full([LANES], -INF, tl.float32), tl.full([LANES], 0, tl.float32)
    return lowest, tl.full([LANES], 0, tl.int32), zero, lowest if ORDER == MARGIN else zero


@triton.jit
def _compare(
    peak: tensor, index: tensor, x: tensor, place: tensor
) -> "tuple[tensor, tensor, tensor]":
    """Compare `x` with the running maximum, and return the winner, its index and the loser.

    A NaN loses, and so reaches the tail.
    """
    wins = x > peak
    loser, index = tl.where(wins, peak, x), tl.where(wins, place, index)
    return tl.maximum(peak, x), index, loser


@triton.jit
def _fold(lanes: "Summary", x: tensor, begin: tensor, ORDER: constexpr) -> "Summary":
    """Add four logits, [LANES, 2, 2], to each lane's summary.

    Each logit is compared with the lane's maximum, and the loser joins the tail. So the sums need
    no test for "is this the maximum", and the earlier sums are rescaled only once for the four. A
    summary's index leaves out the lane's number, which `_store_summary` adds.
    """
    before, index, tail, extra = lanes
    even, odd = tl.split(x)
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    peak, index, x0 = _compare(before, index, x0, begin)
    peak, index, x1 = _compare(peak, index, x1, begin + x.shape[0])
    peak, index, x2 = _compare(peak, index, x2, begin + 2 * x.shape[0])
    peak, index, x3 = _compare(peak, index, x3, begin + 3 * x.shape[0])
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
def _store_summary(cell: tensor, rows: tensor, lanes: "Summary", ORDER: constexpr) -> None:
    peak, index, tail, extra = lanes
    index += tl.arange(0, index.shape[0])
    _store_piece(cell, rows, _merge_all((peak, index, tail, extra), ORDER), ORDER)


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
    """Summarise one piece of one row in each program of a (rows, splits) grid.

    With guidance, the unguided summary serves only the trace.
    """
    OWN_ORDER: constexpr = CONFIDENCE if GUIDED else ORDER
    rows, split = tl.num_programs(0).to(tl.int64), tl.program_id(1)
    b, position = place_of(length)
    logits += b * batch_stride + position * position_stride
    unconditional_row = logits
    if GUIDED:
        unconditional_row = unconditional + b * unconditional_b + position * unconditional_g
    row = logits, unconditional_row, weight, GUIDED, vocab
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
    _store_summary(cell, rows, own, OWN_ORDER)
    if GUIDED:
        _store_summary(cell + GUIDED_PLANE * rows, rows, guided, ORDER)
