"""Last launch: merge each row's pieces, then write probabilities or take the unmasking step."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.launch import Kernel
from dllm_fast.ops.triton_kernels.row import Ids, Row, gather
from dllm_fast.ops.triton_kernels.summary import (
    CHOICE_PLANE,
    CONFIDENCE,
    GUIDED_PLANE,
    INF,
    LOWEST,
    MARGIN,
    MAX_SPLITS,
    RANDOM,
    Summary,
    beats,
    confidence_of,
    load_merged,
    merge,
    single,
)
from dllm_fast.ops.triton_kernels.verdict import (
    INELIGIBLE,
    LAST,
    PASSED,
    doubt_of,
    log1p,
    noise_of,
    open_block,
    ordinal,
    passes,
    per_row,
)

POSITIONS = constexpr(256)  # rows of logits that a program judges at a time, one a thread


@triton.jit
def _scanned(
    cells: tensor, valid: tensor, rows: tensor, splits: tensor, order: tensor
) -> "Summary":
    split = tl.arange(0, MAX_SPLITS)[:, None]
    return load_merged(cells[None], split, (split < splits) & valid[None], rows, order)


@Kernel
def confidence_kernel(
    workspace: tensor, confidence: tensor, token: tensor, rows: tl.int64, splits: tl.int32
) -> None:
    """Grid (rows / POSITIONS)."""
    row = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    valid = row < rows
    summary = _scanned(workspace + row, valid, rows, splits, CONFIDENCE)
    value = confidence_of(summary)
    tl.store(confidence + row, value, mask=valid)
    tl.store(token + row, tl.where(value == value, summary[1], 0), mask=valid)


@Kernel
def log_probability_kernel(
    workspace: tensor,
    logits: tensor,
    batch_stride: tl.int64,
    position_stride: tl.int64,
    length: tl.int32,
    vocab: tl.int32,
    rows: tl.int64,
    splits: tl.int32,
    tokens: tensor,
    count: tl.int64,  # tokens of each row
    out: tensor,
) -> None:
    """Grid (rows * count / POSITIONS)."""
    i = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    row = i // count
    valid = row < rows
    peak, _, tail, _ = _scanned(workspace + row, valid, rows, splits, CONFIDENCE)
    token = tl.load(tokens + i, mask=valid, other=-1)
    logits += row // length * batch_stride + row % length * position_stride
    known = (token >= 0) & (token < vocab)
    lead = tl.load(logits + token, mask=known).to(tl.float32) - peak
    value = tl.where(known & (tl.abs(peak) < INF), lead - log1p(tail), float("nan"))
    tl.store(out + i, value, mask=valid)


@triton.jit
def _judge(
    scanned: "Summary",
    row: "Row",
    valid: tensor,
    held: "Ids",  # the mask, then the suppressed ids
    deferred: tensor,
    threshold: tensor,
    order: tensor,
) -> "tuple[tensor, tensor, tensor]":
    """Fold the held-out ids back in: each position's confidence, token (-1 for none) and rank."""
    # All loads first: one trip to memory, not one for each id.
    logits = [gather(row, token, tl.where(token >= 0, valid, False)) for token in held]
    ranked, lane = scanned, tl.zeros_like(scanned[1])
    if held[0] >= 0:
        ranked = merge(scanned, single(logits[0], lane + held[0], order), order)
    whole, best, token = ranked, scanned[0], scanned[1]
    for i in tl.static_range(1, len(held)):
        if held[i] >= 0:
            entry = single(logits[i], lane + held[i], CONFIDENCE)
            whole = merge(whole, entry, CONFIDENCE)
            takes = tl.where(i <= deferred, beats(entry[0], entry[1], best, token), False)
            best, token = tl.where(takes, entry[0], best), tl.where(takes, entry[1], token)

    lead = scanned[0] - tl.maximum(ranked[0], LOWEST)
    rank = tl.where(passes(ranked, lead, threshold), PASSED, ordinal(doubt_of(ranked, lead, order)))
    confidence = confidence_of(whole)
    token = tl.where((confidence == confidence) & (best > -INF), token, -1)
    return confidence, token, tl.where(token == scanned[1], rank, LAST)


@triton.jit
def _keys(ranks: tensor, start: tensor, end: tensor) -> tensor:
    i = start + tl.arange(0, POSITIONS)
    return (tl.load(ranks + i, mask=i < end, other=INELIGIBLE).to(tl.int64) << 32) + i


@triton.jit
def _bound(ranks: tensor, start: tensor, end: tensor, count: tensor) -> tensor:
    """What the `count` smallest keys lie below.

    It rises past one key a round. The counts of a whole decode add up to the length, so that is one
    round a token, where a sort would cost more at every step.
    """
    none = tl.full([], INELIGIBLE, tl.int64) << 32
    bound, first = tl.full([], PASSED, tl.int64) << 32, _keys(ranks, start, end)
    for _ in range(tl.minimum(count, end - start).to(tl.int32)):
        least = tl.where(first >= bound, first, none)
        for chunk in range(start + POSITIONS, end, POSITIONS):
            keys = _keys(ranks, chunk, end)
            least = tl.minimum(least, tl.where(keys >= bound, keys, none))
        bound = tl.min(least, 0) + 1
    return tl.minimum(bound, none)


@Kernel
def unmask_kernel(
    workspace: tensor,
    logits: tensor,
    batch_stride: tl.int64,
    position_stride: tl.int64,
    unconditional: tensor,
    unconditional_b: tl.int64,  # the two leading strides of each tensor follow it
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
    deferred: tl.int32,  # how many of id0..7 are deferred; the rest are banned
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
    tokens: tensor,
    tokens_b: tl.int64,
    tokens_g: tl.int64,
    trace: tensor,
    trace_b: tl.int64,
    trace_g: tl.int64,
    ks: tensor,
    ks_stride: tl.int64,
    k: tl.int64,
    spare_id: tl.int32,
    drawn: tl.int32,  # whether the draw has left its choices in the workspace
    SLOTS: constexpr,
) -> None:
    """Grid (B): merge, judge, pick the k best eligible positions and write them."""
    b, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * length
    count = tl.maximum(per_row((ks, ks_stride, k), b), tl.where(threshold <= 1, 1, 0))
    now = tl.maximum(per_row((steps, steps_stride, step), b), 0)
    workspace += b * length
    ranks, choices = workspace + CHOICE_PLANE * rows, workspace + (CHOICE_PLANE + 1) * rows
    unmask_step += b * unmask_b
    start, end = open_block(unmask_step, unmask_g, length, block_length, POSITIONS)
    held = (mask_id, id0, id1, id2, id3, id4, id5, id6, id7)[: 1 + SLOTS]
    scan_order = tl.where(drawn != 0, MARGIN, order)

    for chunk in range(0, length, POSITIONS):
        i = (chunk + tl.arange(0, POSITIONS)).to(tl.int64)
        valid = i < length
        eligible = tl.load(unmask_step + i * unmask_g, mask=i < end, other=0) < 0
        own = logits + b * batch_stride + i * position_stride
        own_order = tl.where(guided != 0, CONFIDENCE, scan_order)
        scanned = _scanned(workspace + i, valid, rows, splits, own_order)
        confidence, token, rank = _judge(
            scanned, (own, own, weight, False, vocab), valid, held, deferred, threshold, own_order
        )
        if guided:
            twin = unconditional + b * unconditional_b + i * unconditional_g
            scanned = _scanned(workspace + GUIDED_PLANE * rows + i, valid, rows, splits, scan_order)
            mixed, token, rank = _judge(
                scanned, (own, twin, weight, True, vocab), valid, held, deferred, threshold, order
            )
            confidence = tl.where(eligible & (mixed != mixed), mixed, confidence)
        if drawn:
            has_draw = eligible & (token >= 0)
            rank = tl.load(ranks + i, mask=has_draw, other=LAST)
            token = tl.load(choices + i, mask=has_draw, other=-1)
        if order == RANDOM:
            place = per_row((offsets, offsets_stride, offset), b) + i
            turn = noise_of((seeds, seeds_stride, seed), b, now, place) & 0x3FFFFFFF
            rank = tl.where((rank == PASSED) | (rank == LAST), rank, turn.to(tl.int32))
        tl.store(trace + b * trace_b + i * trace_g, confidence, mask=valid)
        tl.store(ranks + i, tl.where(eligible, rank, INELIGIBLE), mask=valid)
        tl.store(choices + i, tl.where(token < 0, spare_id, token), mask=valid)
    tl.debug_barrier()  # threads now read what others wrote

    bound = _bound(ranks, start, end, count)
    for chunk in range(start, end, POSITIONS):
        i, keys = (chunk + tl.arange(0, POSITIONS)).to(tl.int64), _keys(ranks, chunk, end)
        token = tl.load(choices + i, mask=i < end)
        chosen = (keys >> 32 == PASSED) | (keys < bound)
        tl.store(tokens + b * tokens_b + i * tokens_g, token, mask=chosen)
        tl.store(unmask_step + i * unmask_g, now, mask=chosen)
