"""The launch that draws tokens between the scan and the finish, for a temperature or a filter.

kernels/common/draw.h explains the method, and kernels/cuda/reader.cuh its passes over a row.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.finish import (
    LAST,
    PASSED,
    doubt_of,
    from_ordinal,
    noise_of,
    open_block,
    ordinal,
    per_row,
    probability_of,
)
from dllm_fast.ops.triton_kernels.scan import (
    CONFIDENCE,
    DOUBT_PLANE,
    ENTROPY,
    GUIDED_PLANE,
    INF,
    LOWEST,
    MARGIN,
    MAX_SPLITS,
    PROBABILITY_PLANE,
    RANK_PLANE,
    TOKEN_PLANE,
    Ids,
    Kernel,
    Row,
    Summary,
    exp,
    gap_below,
    gather,
    is_seen,
    load_merged,
    load_tile,
    merge,
    place_of,
    single,
)

THREADS = constexpr(512)
TILE = constexpr(THREADS.value * 16)
# How many logits `_find` reads at a time. More would spill registers with eight suppressed ids.
CHUNK = constexpr(TILE.value // 4)
PIECES = constexpr(32)

# (origin, scale, cutoff): weights of exp((logit - origin) * scale), and of 0 below the cut-off.
Softmax = tuple[tensor, tensor, tensor]


@triton.jit
def _lanes(row: "Row") -> tensor:
    """Return the offsets within a tile, as [load, 128 bits of logits for each thread].

    With an axis for the threads, Triton 3.6 deals a warp across the loads, and the sums spill.
    """
    WIDTH: constexpr = 128 // row[0].dtype.element_ty.primitive_bitwidth
    LOAD: constexpr = THREADS * WIDTH
    return tl.arange(0, TILE // LOAD)[:, None] * LOAD + tl.arange(0, LOAD)[None]


@triton.jit
def _by_thread(x: tensor) -> tensor:
    return tl.sum(tl.sum(tl.reshape(x, x.shape[0], THREADS, x.shape[1] // THREADS), 2), 0)


@triton.jit
def _weight_of(logit: tensor, softmax: "Softmax") -> tensor:
    return tl.where(logit < softmax[2], 0.0, exp((logit - softmax[0]) * softmax[1]))


@triton.jit
def _tiles_per_piece(vocab: tensor) -> tensor:
    return (vocab - 1) // (PIECES * TILE) + 1


@triton.jit
def _key_of(logit: tensor, zero_bits: tensor) -> tensor:
    return ordinal(logit) >> zero_bits


@triton.jit
def _logit_at(key: tensor, zero_bits: tensor) -> tensor:
    return from_ordinal(key << zero_bits)


@triton.jit
def _add(tally: "tuple[tensor, tensor]", x: tensor, weights: tensor) -> "tuple[tensor, tensor]":
    """Add to a tally, which is a pivot and each thread's sum of the weights at or above it."""
    pivot, sums = tally
    return pivot, sums + _by_thread((x >= pivot).to(tl.float32) * weights)


@triton.jit
def _bisect(
    row: "Row", held: "Ids", softmax: "Softmax", goal: tensor, floor: tensor, COUNT: constexpr
) -> tensor:
    """Return the cut-off of top-k if COUNT is set, and otherwise the cut-off of top-p.

    This is the greatest logit, from the softmax's cut-off to its origin, such that the logits at or
    above it number more than `goal`, or hold more than that share of the mass from `floor` up.

    A pass weighs the row above seven pivots, and keeps an eighth of the bracket of ordinals. Most
    ordinals lie near 0, so a wide bracket is at first cut evenly by value, within 16 of its top.
    """
    origin, scale, cutoff = softmax
    # The low bits that are zero in every logit's ordinal.
    zero_bits = tl.where(row[3], 0, 23 - row[0].dtype.element_ty.fp_mantissa_width)
    low, high = _key_of(cutoff, zero_bits), _key_of(origin, zero_bits) + 1
    ways = (1, 2, 3, 4, 5, 6, 7)
    lanes = _lanes(row)
    rounds = 0
    while low + 1 < high:
        width = high.to(tl.int64) - low
        if (rounds < 3) & (width << zero_bits > 2**25):  # over four binades
            top = _logit_at(high - 1, zero_bits)
            eighth = tl.minimum(top - _logit_at(low, zero_bits), 16 / scale) / 8
            keys = [_key_of(top - eighth * (8 - j), zero_bits) for j in ways]
        else:
            keys = [(low + (width * j >> 3)).to(tl.int32) for j in ways]

        total = tl.full([THREADS], 0, tl.float32)
        tallies = [(_logit_at(tl.maximum(key, low + 1), zero_bits), total) for key in keys]
        for tile in range((row[4] - 1) // TILE + 1):
            x = load_tile(row, tile, lanes, held, "")[1]
            weights = 1.0 if COUNT else exp((x - origin) * scale)
            tallies = [_add(tally, x, weights) for tally in tallies]
            if not COUNT:
                total = _add((floor, total), x, weights)[1]
        target = goal if COUNT else goal * tl.sum(total, 0)
        for j in tl.static_range(len(ways)):
            key, enough = _key_of(tallies[j][0], zero_bits), tl.sum(tallies[j][1], 0) > target
            low, high = tl.where(enough, key, low), tl.where(enough, high, tl.minimum(high, key))
        rounds += 1
    return _logit_at(low, zero_bits)


@triton.jit
def _weigh(
    row: "Row", held: "Ids", softmax: "Softmax", rank_scale: tensor
) -> "tuple[tensor, tensor, tensor]":
    """Return each piece's mass, [PIECES], and the sums of exp(d) and d exp(d) at `rank_scale`."""
    origin, scale, cutoff = softmax
    lanes, masses = _lanes(row), tl.full([PIECES], 0, tl.float32)
    mass, weighted = tl.full([THREADS], 0, tl.float32), tl.full([THREADS], 0, tl.float32)
    for tile in range((row[4] - 1) // TILE + 1):
        x = load_tile(row, tile, lanes, held, "")[1]
        d = tl.where(x < cutoff, -INF, x - origin)
        piece = tl.arange(0, PIECES) == tile // _tiles_per_piece(row[4])
        masses += tl.where(piece, tl.sum(_by_thread(exp(d * scale)), 0), 0.0)
        d = tl.maximum(d * rank_scale, LOWEST)
        e = exp(d)
        mass += _by_thread(e)
        weighted += _by_thread(d * e)
    return masses, tl.sum(mass, 0), tl.sum(weighted, 0)


@triton.jit
def _pick(weights: tensor, target: tensor) -> "tuple[tensor, tensor]":
    """Pick the item in which `target` falls, and return it with what is left of the target.

    This is the last item that has any weight and has no more than `target` before it, or -1. So
    rounding can never pick an item of no weight.
    """
    items = tl.arange(0, weights.shape[0])
    before = tl.cumsum(weights, 0) - weights
    chosen = tl.max(tl.where((weights > 0) & (before <= target), items, -1), 0)
    return chosen, target - tl.sum(tl.where(items == chosen, before, 0.0), 0)


@triton.jit
def _find(row: "Row", held: "Ids", softmax: "Softmax", piece: tensor, target: tensor) -> tensor:
    """Return the id at which a piece's mass passes `target`, or -1."""
    size, found = _tiles_per_piece(row[4]) * TILE, tl.full([], -1, tl.int32)
    for begin in range(piece * size, tl.minimum((piece + 1) * size, row[4]), CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        weights = _weight_of(gather(row, ids, is_seen(ids, row[4], held)), softmax)
        last = _pick(weights, target)[0]
        found = tl.where(last < 0, found, begin + last)
        target -= tl.sum(weights, 0)
    return found


@triton.jit
def _cutoff(
    row: "Row",
    banned: "Ids",
    allowed: "Summary",
    scale: tensor,
    top_p: tensor,
    top_k: tensor,
    top_k_first: tensor,
) -> tensor:
    """Return the least logit that top-k and top-p keep."""
    peak, _, tail, second = allowed
    # Most positions of a real decode end here: the best token alone is sure to pass top_p.
    most = 1 + tail * exp(gap_below(second, peak) * (scale - 1))
    cutoff = peak
    if not ((top_p < 1) & (scale >= 1) & (top_p * most < 1)):
        cutoff = tl.full([], -INF, tl.float32)
        if top_k > 0:
            cutoff = _bisect(row, banned, (peak, 1.0, cutoff), top_k - 0.5, cutoff, True)
        if top_p < 1:
            floor = tl.where(top_k_first != 0, cutoff, -INF)
            cutoff = _bisect(row, banned, (peak, scale, cutoff), top_p, floor, False)
    return cutoff


@triton.jit
def _token(
    row: "Row", banned: "Ids", apart: "Ids", softmax: "Softmax", masses: tensor, uniform: tensor
) -> tensor:
    """Return the inverse CDF of `uniform`, or -1. `masses` leaves out the ids in `apart`."""
    for i in tl.static_range(len(apart)):
        if apart[i] >= 0:
            piece = tl.arange(0, PIECES) == apart[i] // (_tiles_per_piece(row[4]) * TILE)
            masses += tl.where(piece, _weight_of(gather(row, apart[i], True), softmax), 0.0)
    piece, target = _pick(masses, uniform * tl.sum(masses, 0))
    return _find(row, banned, softmax, tl.maximum(piece, 0), target)


@triton.jit
def _judge(
    others: "Summary", lead: tensor, threshold: tensor, order: tensor
) -> "tuple[tensor, tensor, tensor]":
    """Return the rank, the token's probability and the doubt of a position whose token was drawn.

    `others` summarises all but the best token, whose logit is taken as 0. `lead` is the drawn
    token's logit on that scale.
    """
    ranked = merge(single(tl.zeros_like(lead), tl.full([], 0, tl.int32), order), others, order)
    # Margin and entropy describe the row, whichever token was drawn.
    doubt = doubt_of(ranked, tl.where(order == CONFIDENCE, lead, 0.0) - ranked[0], order)
    key, probability = doubt, probability_of(ranked, lead - ranked[0])
    if not doubt > 1e-30:  # its logarithm takes over, which is negative and so keeps the order
        peak, _, tail, extra = others
        factor = tl.where(order == MARGIN, 2.0, 1.0) + tail
        factor = tl.where(order == ENTROPY, factor * (1 - peak) - extra, factor)
        key = tl.where(peak == -INF, peak, peak + tl.log(factor))
    return tl.where(probability >= threshold, PASSED, ordinal(key)), probability, doubt


@Kernel
def draw_kernel(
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
    deferred: tl.int32,
    order: tl.int32,
    block_length: tl.int32,
    thresholds: tensor,
    thresholds_stride: tl.int64,
    threshold: tl.float32,
    guided: tl.int32,
    splits: tl.int32,
    unmask_step: tensor,
    unmask_b: tl.int64,
    unmask_g: tl.int64,
    steps: tensor,
    steps_stride: tl.int64,
    step: tl.int64,
    seeds: tensor,
    seeds_stride: tl.int64,
    seed: tl.int64,
    offsets: tensor,
    offsets_stride: tl.int64,
    offset: tl.int64,
    temperatures: tensor,
    temperatures_stride: tl.int64,
    temperature: tl.float32,
    top_ps: tensor,
    top_ps_stride: tl.int64,
    top_p: tl.float32,
    top_ks: tensor,
    top_ks_stride: tl.int64,
    top_k: tl.int64,
    rank_tempered: tl.int32,
    top_k_first: tl.int32,
    commits: tl.int32,  # 1 for `unmask_step`, and 0 for `sample`
    SLOTS: constexpr,
) -> None:
    """Draw the token of one position in each program of a (rows) grid.

    In `unmask_step`, a program returns at once unless its position may be committed.
    """
    b, position = place_of(length)
    if commits:
        own_steps = unmask_step + b * unmask_b
        if tl.load(own_steps + position * unmask_g) >= 0:
            return
        if position >= open_block(own_steps, unmask_g, length, block_length, 512)[1]:
            return

    temperature = per_row((temperatures, temperatures_stride, temperature), b)
    tempered = temperature > 0
    scale = tl.where(tempered, tl.div_rn(1.0, tl.clamp(temperature, 1e-30, 1e30)), 1.0)
    rank_scale = tl.where(rank_tempered != 0, scale, 1.0)
    filtered = tempered | (commits != 0)  # a greedy row of `sample` ignores the filters
    top_p = tl.where(filtered, per_row((top_ps, top_ps_stride, top_p), b), 1.0)
    top_k = per_row((top_ks, top_ks_stride, top_k), b)
    top_k = tl.where(filtered & (top_k > 0) & (top_k < vocab), top_k, 0).to(tl.int32)

    rows, split = tl.num_programs(0).to(tl.int64), tl.arange(0, MAX_SPLITS)
    workspace += tl.program_id(0)
    # A greedy row among drawn ones is not read again, except for an entropy, which the scan lacks.
    if not (tempered | (top_p < 1) | (top_k > 0) | (order == ENTROPY)):
        tl.store(workspace + TOKEN_PLANE * rows, -1)  # the finish then takes the best token
        return
    scanned = load_merged(
        workspace + guided * GUIDED_PLANE * rows, split, split < splits, rows, MARGIN
    )
    best, best_id, _, second = scanned
    logits += b * batch_stride + position * position_stride
    unconditional += b * unconditional_b + position * unconditional_g
    row = logits, unconditional, weight, guided != 0, vocab
    held = (mask_id, id0, id1, id2, id3, id4, id5, id6, id7)[: 1 + SLOTS]

    # A deferred id can be drawn, so it counts for the filters; it only stays out of the ranking.
    allowed = scanned
    banned = (mask_id,)
    apart = (tl.where(best > -INF, best_id, -1),)  # the best token and the deferred ids
    for i in tl.static_range(1, len(held)):
        banned += (tl.where(i <= deferred, -1, held[i]),)  # type: ignore[assignment]
        apart += (tl.where(i <= deferred, held[i], -1),)  # type: ignore[assignment]
        if i <= deferred:
            allowed = merge(allowed, single(gather(row, held[i], True), held[i], MARGIN), MARGIN)
    if not (tl.abs(allowed[0]) < INF) & (allowed[2] == allowed[2]):
        return  # there is no softmax, which the finish sees for itself
    cutoff = _cutoff(row, banned, allowed, scale, top_p, top_k, top_k_first)

    # The best token is set apart, and the others are weighed relative to the runner-up. Their sums
    # then keep all their digits, however far ahead the best token is.
    softmax = allowed[0], scale, cutoff
    masses = tl.full([PIECES], 0, tl.float32)
    others = single(tl.full([], -INF, tl.float32), tl.full([], 1, tl.int32), order)
    if (second > -INF) & (second >= cutoff):
        rest = second, scale, cutoff
        skipped = held
        skipped += (best_id,)
        masses, mass, weighted = _weigh(row, skipped, rest, rank_scale)
        masses *= _weight_of(second, softmax)
        extra = tl.where(order == MARGIN, -INF, weighted)
        others = ((second - best) * rank_scale, others[1], mass - 1, extra)

    token = allowed[1]
    if tempered:
        now = tl.maximum(per_row((steps, steps_stride, step), b), 0)
        place = per_row((offsets, offsets_stride, offset), b) + position
        bits = noise_of((seeds, seeds_stride, seed), b, now, place)
        uniform = (bits >> 40 | 1).to(tl.float32) * 2.0**-24
        found = _token(row, banned, apart, softmax, masses, uniform)
        token = tl.where(found < 0, token, found)

    mask = gather(row, mask_id, mask_id >= 0)
    mask = tl.where(mask >= cutoff, tl.minimum((mask - best) * rank_scale, -LOWEST), -INF)
    others = merge(others, single(mask, tl.full([], 2, tl.int32), order), order)
    lead = (gather(row, token, True) - best) * rank_scale
    threshold = per_row((thresholds, thresholds_stride, threshold), b)
    rank, probability, doubt = _judge(others, lead, threshold, order)
    tl.store(workspace + RANK_PLANE * rows, tl.where(is_seen(token, vocab, held), rank, LAST))
    tl.store(workspace + TOKEN_PLANE * rows, token)
    tl.store(workspace + PROBABILITY_PLANE * rows, probability.to(tl.int32, bitcast=True))
    tl.store(workspace + DOUBT_PLANE * rows, doubt.to(tl.int32, bitcast=True))
