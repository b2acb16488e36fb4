"""The passes over a row that a draw needs, by one program. See kernels/cuda/reader.cuh.

A softmax travels as (origin, scale, cutoff): weights of exp((logit - origin) * scale), and of 0
below the cut-off.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.row import Ids, Row, gather, is_seen, load_tile
from dllm_fast.ops.triton_kernels.summary import INF, LOWEST, exp
from dllm_fast.ops.triton_kernels.verdict import from_ordinal, ordinal

THREADS = constexpr(512)
TILE = constexpr(2 * THREADS.value * 8)
CHUNK = constexpr(TILE.value // 2)  # of the piece that is read again
PIECES = constexpr(32)
WAYS = constexpr(8)

Softmax = tuple[tensor, tensor, tensor]


@triton.jit
def _lanes() -> tensor:
    """A tile as [1, load, thread, 8]. The first axis is for the pivots."""
    loads = tl.arange(0, 2)[None, :, None, None] * (THREADS * 8)
    return (
        loads + tl.arange(0, THREADS)[None, None, :, None] * 8 + tl.arange(0, 8)[None, None, None]
    )


@triton.jit
def _by_thread(x: tensor) -> tensor:
    return tl.sum(tl.sum(x, 3), 1)


@triton.jit
def weight_of(logit: tensor, softmax: "Softmax") -> tensor:
    return tl.where(logit < softmax[2], 0.0, exp((logit - softmax[0]) * softmax[1]))


@triton.jit
def tiles_per_piece(vocab: tensor) -> tensor:
    return (vocab - 1) // (PIECES * TILE) + 1


@triton.jit
def bisect(row: "Row", held: "Ids", softmax: "Softmax", goal: tensor, COUNT: constexpr) -> tensor:
    """The greatest logit from the cut-off to the origin such that those from it up number more
    than `goal` or, unless COUNT, hold more than that share of the mass.

    A pass weighs the row above seven pivots, and keeps an eighth of the bracket of ordinals. Most
    ordinals lie near 0, so a wide bracket is at first cut evenly by value, within 16 of its top.
    """
    origin, scale, cutoff = softmax
    # The low bits that are zero in every logit's ordinal.
    grain = tl.where(row[3], 0, 23 - row[0].dtype.element_ty.fp_mantissa_width)
    low, high = (ordinal(cutoff) >> grain).to(tl.int64), (ordinal(origin) >> grain).to(tl.int64) + 1
    way, lanes, passes = tl.arange(0, WAYS), _lanes(), 0
    while low + 1 < high:
        keys = low + (high - low) * way // WAYS
        if (passes < 3) & ((high - low) << grain > 2**25):  # over four binades
            top = from_ordinal((high - 1).to(tl.int32) << grain)
            span = tl.minimum(top - from_ordinal(low.to(tl.int32) << grain), 16 / scale)
            keys = (ordinal(top - span * (1 - way / WAYS)) >> grain).to(tl.int64)
        keys = tl.maximum(keys, low + 1)
        pivots = from_ordinal(keys.to(tl.int32) << grain)
        pivots = tl.where(way == 0, -INF, pivots)[:, None, None, None]  # the first weighs it all

        sums = tl.full([WAYS, THREADS], 0, tl.float32)
        for tile in range((row[4] - 1) // TILE + 1):
            x = load_tile(row, tile, lanes, held, "")[1]
            above = (x >= pivots).to(tl.float32)
            sums += _by_thread(above if COUNT else above * exp((x - origin) * scale))
        weights = tl.sum(sums, 1)
        enough = weights > (goal if COUNT else goal * tl.max(weights, 0))
        low = tl.max(tl.where((way > 0) & enough, keys, low), 0)
        high = tl.min(tl.where((way > 0) & ~enough, keys, high), 0)
        passes += 1
    return from_ordinal(low.to(tl.int32) << grain)


@triton.jit
def weigh(
    row: "Row", held: "Ids", softmax: "Softmax", rank_scale: tensor
) -> "tuple[tensor, tensor, tensor]":
    """Each piece's mass, [PIECES]. Then, at `rank_scale`, the row's sums of exp(d) and d exp(d)."""
    origin, scale, cutoff = softmax
    lanes, masses = _lanes(), tl.full([PIECES], 0, tl.float32)
    mass, weighted = tl.full([1, THREADS], 0, tl.float32), tl.full([1, THREADS], 0, tl.float32)
    for tile in range((row[4] - 1) // TILE + 1):
        x = load_tile(row, tile, lanes, held, "")[1]
        d = tl.where(x < cutoff, -INF, x - origin)
        piece = tl.arange(0, PIECES) == tile // tiles_per_piece(row[4])
        masses += tl.where(piece, tl.sum(_by_thread(exp(d * scale))), 0.0)
        d = tl.maximum(d * rank_scale, LOWEST)
        e = exp(d)
        mass += _by_thread(e)
        weighted += _by_thread(d * e)
    return masses, tl.sum(mass), tl.sum(weighted)


@triton.jit
def pick(weights: tensor, target: tensor) -> "tuple[tensor, tensor]":
    """The last item of any weight with no more than `target` before it, or -1, and what is left
    of the target within it. Rounding can't make this an item of no weight."""
    items = tl.arange(0, weights.shape[0])
    before = tl.cumsum(weights, 0) - weights
    chosen = tl.max(tl.where((weights > 0) & (before <= target), items, -1), 0)
    return chosen, target - tl.sum(tl.where(items == chosen, before, 0.0), 0)


@triton.jit
def find(row: "Row", held: "Ids", softmax: "Softmax", piece: tensor, target: tensor) -> tensor:
    """The id at which a piece's mass passes `target`, or -1."""
    size, found = tiles_per_piece(row[4]) * TILE, tl.full([], -1, tl.int32)
    for begin in range(piece * size, tl.minimum((piece + 1) * size, row[4]), CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        weights = weight_of(gather(row, ids, is_seen(ids, row[4], held)), softmax)
        last = pick(weights, target)[0]
        found = tl.where(last < 0, found, begin + last)
        target -= tl.sum(weights, 0)
    return found
