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
TILE = constexpr(THREADS.value * 16)
CHUNK = constexpr(TILE.value // 2)  # of the piece that is read again
PIECES = constexpr(32)

Softmax = tuple[tensor, tensor, tensor]


@triton.jit
def _lanes(row: "Row") -> tensor:
    """A tile as [load, 128 bits of logits for each thread].

    With an axis for the threads, Triton 3.6 deals a warp across the loads, and the sums spill.
    """
    WIDTH: constexpr = 128 // row[0].dtype.element_ty.primitive_bitwidth
    LOAD: constexpr = THREADS * WIDTH
    return tl.arange(0, TILE // LOAD)[:, None] * LOAD + tl.arange(0, LOAD)[None]


@triton.jit
def _by_thread(x: tensor) -> tensor:
    return tl.sum(tl.sum(tl.reshape(x, x.shape[0], THREADS, x.shape[1] // THREADS), 2), 0)


@triton.jit
def weight_of(logit: tensor, softmax: "Softmax") -> tensor:
    return tl.where(logit < softmax[2], 0.0, exp((logit - softmax[0]) * softmax[1]))


@triton.jit
def tiles_per_piece(vocab: tensor) -> tensor:
    return (vocab - 1) // (PIECES * TILE) + 1


@triton.jit
def _key_of(logit: tensor, grain: tensor) -> tensor:
    return ordinal(logit) >> grain


@triton.jit
def _logit_at(key: tensor, grain: tensor) -> tensor:
    return from_ordinal(key << grain)


@triton.jit
def _add(tally: "tuple[tensor, tensor]", x: tensor, weights: tensor) -> "tuple[tensor, tensor]":
    """A tally is a pivot, and each thread's sum of the weights from it up."""
    pivot, sums = tally
    return pivot, sums + _by_thread((x >= pivot).to(tl.float32) * weights)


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
    low, high = _key_of(cutoff, grain), _key_of(origin, grain) + 1
    ways, lanes, passes = (1, 2, 3, 4, 5, 6, 7), _lanes(row), 0
    while low + 1 < high:
        width = high.to(tl.int64) - low
        if (passes < 3) & (width << grain > 2**25):  # over four binades
            top = _logit_at(high - 1, grain)
            eighth = tl.minimum(top - _logit_at(low, grain), 16 / scale) / 8
            keys = [_key_of(top - eighth * (8 - j), grain) for j in ways]
        else:
            keys = [(low + (width * j >> 3)).to(tl.int32) for j in ways]

        total = tl.full([THREADS], 0, tl.float32)
        tallies = [(_logit_at(tl.maximum(key, low + 1), grain), total) for key in keys]
        for tile in range((row[4] - 1) // TILE + 1):
            x = load_tile(row, tile, lanes, held, "")[1]
            weights = 1.0 if COUNT else exp((x - origin) * scale)
            tallies = [_add(tally, x, weights) for tally in tallies]
            if not COUNT:
                total += _by_thread(weights)
        target = goal if COUNT else goal * tl.sum(total, 0)
        for j in tl.static_range(len(ways)):
            key, enough = _key_of(tallies[j][0], grain), tl.sum(tallies[j][1], 0) > target
            low, high = tl.where(enough, key, low), tl.where(enough, high, tl.minimum(high, key))
        passes += 1
    return _logit_at(low, grain)


@triton.jit
def weigh(
    row: "Row", held: "Ids", softmax: "Softmax", rank_scale: tensor
) -> "tuple[tensor, tensor, tensor]":
    """Each piece's mass, [PIECES]. Then, at `rank_scale`, the row's sums of exp(d) and d exp(d)."""
    origin, scale, cutoff = softmax
    lanes, masses = _lanes(row), tl.full([PIECES], 0, tl.float32)
    mass, weighted = tl.full([THREADS], 0, tl.float32), tl.full([THREADS], 0, tl.float32)
    for tile in range((row[4] - 1) // TILE + 1):
        x = load_tile(row, tile, lanes, held, "")[1]
        d = tl.where(x < cutoff, -INF, x - origin)
        piece = tl.arange(0, PIECES) == tile // tiles_per_piece(row[4])
        masses += tl.where(piece, tl.sum(_by_thread(exp(d * scale)), 0), 0.0)
        d = tl.maximum(d * rank_scale, LOWEST)
        e = exp(d)
        mass += _by_thread(e)
        weighted += _by_thread(d * e)
    return masses, tl.sum(mass, 0), tl.sum(weighted, 0)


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
