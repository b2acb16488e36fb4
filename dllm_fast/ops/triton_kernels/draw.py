"""The launch between the scan and the finish, for a temperature or a filter.

kernels/common/draw.h explains the method.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.launch import Kernel
from dllm_fast.ops.triton_kernels.reader import (
    PIECES,
    TILE,
    Softmax,
    bisect,
    find,
    pick,
    tiles_per_piece,
    weigh,
    weight_of,
)
from dllm_fast.ops.triton_kernels.row import Ids, Row, gather, is_seen, place_of
from dllm_fast.ops.triton_kernels.summary import (
    CHOICE_PLANE,
    CONFIDENCE,
    ENTROPY,
    GUIDED_PLANE,
    INF,
    LOWEST,
    MARGIN,
    MAX_SPLITS,
    Summary,
    exp,
    gap_below,
    load_merged,
    merge,
    single,
)
from dllm_fast.ops.triton_kernels.verdict import (
    LAST,
    PASSED,
    doubt_of,
    noise_of,
    open_block,
    ordinal,
    passes,
    per_row,
)


@triton.jit
def _cutoff(
    row: "Row", barred: "Ids", allowed: "Summary", scale: tensor, top_p: tensor, top_k: tensor
) -> tensor:
    peak, _, tail, second = allowed
    # Most positions of a real decode end here: the best token alone is sure to pass top_p.
    most = 1 + tail * exp(gap_below(second, peak) * (scale - 1))
    cutoff = peak
    if not ((top_p < 1) & (scale >= 1) & (top_p * most < 1)):
        cutoff = tl.full([], -INF, tl.float32)
        if top_k > 0:
            cutoff = bisect(row, barred, (peak, 1.0, cutoff), top_k - 0.5, True)
        if top_p < 1:
            cutoff = bisect(row, barred, (peak, scale, cutoff), top_p, False)
    return cutoff


@triton.jit
def _token(
    row: "Row", barred: "Ids", apart: "Ids", softmax: "Softmax", masses: tensor, uniform: tensor
) -> tensor:
    """The inverse CDF of `uniform`, or -1. `masses` leaves out the ids that were set apart."""
    for i in tl.static_range(len(apart)):
        if apart[i] >= 0:
            piece = tl.arange(0, PIECES) == apart[i] // (tiles_per_piece(row[4]) * TILE)
            masses += tl.where(piece, weight_of(gather(row, apart[i], True), softmax), 0.0)
    piece, target = pick(masses, uniform * tl.sum(masses, 0))
    return find(row, barred, softmax, tl.maximum(piece, 0), target)


@triton.jit
def _rank(rivals: "Summary", lead: tensor, threshold: tensor, order: tensor) -> tensor:
    """`rivals` is all but the best token, which stands at 0; the drawn one stands at `lead`."""
    ranked = merge(single(tl.zeros_like(lead), tl.full([], 0, tl.int32), order), rivals, order)
    # Margin and entropy describe the row, whichever token was drawn.
    doubt = doubt_of(ranked, tl.where(order == CONFIDENCE, lead, 0.0) - ranked[0], order)
    if not doubt > 1e-30:  # its logarithm takes over, which is negative and so keeps the order
        peak, _, tail, extra = rivals
        factor = tl.where(order == MARGIN, 2.0, 1.0) + tail
        factor = tl.where(order == ENTROPY, factor * (1 - peak) - extra, factor)
        doubt = tl.where(peak == -INF, peak, peak + tl.log(factor))
    return tl.where(passes(ranked, lead - ranked[0], threshold), PASSED, ordinal(doubt))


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
    tempered: tl.int32,  # whether the token is drawn, or only the filters apply
    scale: tl.float32,
    rank_scale: tl.float32,
    top_p: tl.float32,
    top_k: tl.int32,
    SLOTS: constexpr,
) -> None:
    """Grid (rows). A program leaves at once unless its position may be committed."""
    b, position = place_of(length)
    unmask_step += b * unmask_b
    if tl.load(unmask_step + position * unmask_g) >= 0:
        return
    if position >= open_block(unmask_step, unmask_g, length, block_length, 512)[1]:
        return

    rows, split = tl.num_programs(0).to(tl.int64), tl.arange(0, MAX_SPLITS)
    workspace += tl.program_id(0)
    scanned = load_merged(
        workspace + guided * GUIDED_PLANE * rows, split, split < splits, rows, MARGIN
    )
    best, best_id, _, second = scanned
    logits += b * batch_stride + position * position_stride
    unconditional += b * unconditional_b + position * unconditional_g
    row = logits, unconditional, weight, guided != 0, vocab
    held = (mask_id, id0, id1, id2, id3, id4, id5, id6, id7)[: 1 + SLOTS]

    # A deferred id can be drawn, so it counts for the filters; it only stays out of the ranking.
    allowed, barred, apart = scanned, (mask_id,), (tl.where(best > -INF, best_id, -1),)
    for i in tl.static_range(1, len(held)):
        barred += (tl.where(i <= deferred, -1, held[i]),)
        apart += (tl.where(i <= deferred, held[i], -1),)
        if i <= deferred:
            allowed = merge(allowed, single(gather(row, held[i], True), held[i], MARGIN), MARGIN)
    if not (tl.abs(allowed[0]) < INF) & (allowed[2] == allowed[2]):
        return  # there is no softmax, which the finish sees for itself
    cutoff = _cutoff(row, barred, allowed, scale, top_p, top_k)

    # The best token is set apart and the rest weighed from the runner-up, so that however far
    # ahead the best is, their sums keep all their digits.
    softmax, masses = (allowed[0], scale, cutoff), tl.full([PIECES], 0, tl.float32)
    rivals = single(tl.full([], -INF, tl.float32), tl.full([], 1, tl.int32), order)
    if (second > -INF) & (second >= cutoff):
        rest = (second, scale, cutoff)
        masses, mass, weighted = weigh(row, held + (best_id,), rest, rank_scale)
        masses *= weight_of(second, softmax)
        extra = tl.where(order == MARGIN, -INF, weighted)
        rivals = ((second - best) * rank_scale, rivals[1], mass - 1, extra)

    token = allowed[1]
    if tempered:
        now = tl.maximum(per_row((steps, steps_stride, step), b), 0)
        place = per_row((offsets, offsets_stride, offset), b) + position
        bits = noise_of((seeds, seeds_stride, seed), b, now, place)
        uniform = (bits >> 40 | 1).to(tl.float32) * 2.0**-24
        found = _token(row, barred, apart, softmax, masses, uniform)
        token = tl.where(found < 0, token, found)

    mask = gather(row, mask_id, mask_id >= 0)
    mask = tl.where(mask >= cutoff, tl.minimum((mask - best) * rank_scale, -LOWEST), -INF)
    rivals = merge(rivals, single(mask, tl.full([], 2, tl.int32), order), order)
    rank = _rank(rivals, (gather(row, token, True) - best) * rank_scale, threshold, order)
    tl.store(workspace + CHOICE_PLANE * rows, tl.where(is_seen(token, vocab, held), rank, LAST))
    tl.store(workspace + (CHOICE_PLANE + 1) * rows, token)
