"""The last launch of each op, which merges summaries and writes probabilities or commits tokens.

kernels/common/decision.h explains ranks, doubts and the ids that are held out.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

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
    RANDOM,
    RANK_PLANE,
    TOKEN_PLANE,
    Ids,
    Kernel,
    Row,
    Summary,
    beats,
    confidence_of,
    exp,
    gather,
    load_merged,
    merge,
    single,
)

# The lowest rank is committed first. A rank is the ordinal of a position's doubt, or one of these
# values, which lie beyond every float's ordinal.
PASSED, LAST, INELIGIBLE = constexpr(-(2**31)), constexpr(2**31 - 2), constexpr(2**31 - 1)

# A number for each row, as (pointer, stride, value). A value of -1 says to read the pointer.
PerRow = tuple[tensor, tensor, tensor]


@triton.jit
def per_row(values: "PerRow", b: tensor) -> tensor:
    return tl.load(values[0] + b * values[1], mask=values[2] < 0, other=values[2])


@triton.jit
def ordinal(x: tensor) -> tensor:
    """Return an integer that sorts as the float does. Both zeros map to 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(n: tensor) -> tensor:
    return tl.where(n < 0, -n | PASSED, n).to(tl.float32, bitcast=True)


@triton.jit
def _log1p(x: tensor) -> tensor:
    # Dividing by u - 1 cancels the rounding of u. libdevice's log1p has no interpreted form.
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / tl.where(u == 1, 1.0, u - 1)))


@triton.jit
def doubt_of(row: "Summary", lead: tensor, order: tensor) -> tensor:
    """Return how far a position falls short of certainty. The least doubt goes first.

    `lead` is the token's logit less the maximum.
    """
    peak, _, tail, extra = row
    mass = 1 + tail
    if order == MARGIN:
        doubt = tl.where(lead < 0, 1 + (1 - exp(lead)) / mass, (tail + exp(extra - peak)) / mass)
    else:
        doubt = _log1p(tail) - tl.where(order == ENTROPY, extra / mass, lead)
    return doubt


@triton.jit
def probability_of(row: "Summary", lead: tensor) -> tensor:
    return tl.div_rn(exp(lead), 1 + row[2])


@triton.jit
def _scramble(z: tensor) -> tensor:
    """Hash `z` with one round of SplitMix64."""
    z += 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def noise_of(seeds: "PerRow", b: tensor, now: tensor, place: tensor) -> tensor:
    """Return 64 random bits for each place in the answer, at step `now`."""
    own = tl.where(seeds[2] < 0, 0, b).to(tl.uint64)
    stream = _scramble(_scramble(per_row(seeds, b).to(tl.uint64)) + own)
    return _scramble(stream + (now.to(tl.uint64) << 32) + place.to(tl.uint64))


@triton.jit
def open_block(
    unmask_step: tensor, stride: tensor, length: tensor, block_length: tensor, CHUNK: constexpr
) -> "tuple[tensor, tensor]":
    """Return the start and the end of the block that holds a row's first mask."""
    start = tl.full([], 0, tl.int32)
    if block_length < length:
        first = tl.full([CHUNK], 0, tl.int32) + length
        for chunk in range(0, length, CHUNK):
            i = chunk + tl.arange(0, CHUNK)
            masked = tl.load(unmask_step + i * stride, mask=i < length, other=0) < 0
            first = tl.minimum(first, tl.where(masked, i, length))
        start = tl.min(first, 0) // block_length * block_length
    return start, tl.minimum(start + block_length, length)


POSITIONS = constexpr(256)  # rows of logits that a program takes at a time, one for each thread


@triton.jit
def _scanned(
    cells: tensor, valid: tensor, rows: tensor, splits: tensor, order: tensor
) -> "Summary":
    split = tl.arange(0, MAX_SPLITS)[:, None]
    return load_merged(cells[None], split, (split < splits) & valid[None], rows, order)


@Kernel
def sample_kernel(
    workspace: tensor,
    tokens: tensor,
    probabilities: tensor,
    entropies: tensor,
    rows: tl.int64,
    splits: tl.int32,
    order: tl.int32,  # ENTROPY if the entropy is wanted
    drawn: tl.int32,  # whether the draw has left its choices in the workspace
) -> None:
    """Write the results of `sample`. The grid is (rows / POSITIONS)."""
    row = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    valid = row < rows
    summary = _scanned(workspace + row, valid, rows, splits, tl.where(drawn != 0, MARGIN, order))
    token, probability = summary[1], confidence_of(summary)
    entropy = doubt_of(summary, 0.0, ENTROPY)
    has_softmax = probability == probability
    if drawn:
        choice = tl.load(workspace + TOKEN_PLANE * rows + row, mask=valid & has_softmax, other=-1)
        has_draw, floats = choice >= 0, (workspace + row).to(tl.pointer_type(tl.float32))
        token = tl.where(has_draw, choice, token)
        probability = tl.load(floats + PROBABILITY_PLANE * rows, mask=has_draw, other=probability)
        entropy = tl.load(floats + DOUBT_PLANE * rows, mask=has_draw, other=entropy)
    tl.store(tokens + row, tl.where(has_softmax, token, 0), mask=valid)
    tl.store(probabilities + row, probability, mask=valid)
    if order == ENTROPY:
        tl.store(entropies + row, tl.where(has_softmax, entropy, probability), mask=valid)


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
    """Write log p of `count` tokens of each row. The grid is (rows * count / POSITIONS)."""
    i = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    row = i // count
    valid = row < rows
    peak, _, tail, _ = _scanned(workspace + row, valid, rows, splits, CONFIDENCE)
    token = tl.load(tokens + i, mask=valid, other=-1)
    logits += row // length * batch_stride + row % length * position_stride
    known = (token >= 0) & (token < vocab)
    lead = tl.load(logits + token, mask=known).to(tl.float32) - peak
    value = tl.where(known & (tl.abs(peak) < INF), lead - _log1p(tail), float("nan"))
    tl.store(out + i, value, mask=valid)


@triton.jit
def _greedy_decision(
    scanned: "Summary",
    row: "Row",
    valid: tensor,
    held: "Ids",  # the mask, then the suppressed ids
    deferred: tensor,
    threshold: tensor,
    order: tensor,
) -> "tuple[tensor, tensor, tensor]":
    """Merge the held-out ids back in, and return the confidence, token (-1 for none) and rank."""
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
    passed = probability_of(ranked, lead) >= threshold
    rank = tl.where(passed, PASSED, ordinal(doubt_of(ranked, lead, order)))
    confidence = confidence_of(whole)
    token = tl.where((confidence == confidence) & (best > -INF), token, -1)
    return confidence, token, tl.where(token == scanned[1], rank, LAST)


@triton.jit
def _keys(ranks: tensor, start: tensor, end: tensor) -> tensor:
    i = start + tl.arange(0, POSITIONS)
    return (tl.load(ranks + i, mask=i < end, other=INELIGIBLE).to(tl.int64) << 32) + i


@triton.jit
def _bound(ranks: tensor, start: tensor, end: tensor, count: tensor) -> tensor:
    """Return the bound below which the `count` smallest keys lie.

    The bound rises past one key in each round. The counts of a whole decode add up to the length,
    so that is one round for each token, where a sort would cost more at every step.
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
    tokens: tensor,
    tokens_b: tl.int64,
    tokens_g: tl.int64,
    trace: tensor,
    trace_b: tl.int64,
    trace_g: tl.int64,
    ks: tensor,
    ks_stride: tl.int64,
    k: tl.int64,
    fallback_id: tl.int32,
    drawn: tl.int32,  # whether the draw has left its choices in the workspace
    SLOTS: constexpr,
) -> None:
    """Rank the positions of one row of the batch, and commit the best. The grid is (B)."""
    b, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * length
    threshold = per_row((thresholds, thresholds_stride, threshold), b)
    count = tl.maximum(per_row((ks, ks_stride, k), b), tl.where(threshold <= 1, 1, 0))
    now = tl.maximum(per_row((steps, steps_stride, step), b), 0)
    workspace += b * length
    ranks, choices = workspace + RANK_PLANE * rows, workspace + TOKEN_PLANE * rows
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
        confidence, token, rank = _greedy_decision(
            scanned, (own, own, weight, False, vocab), valid, held, deferred, threshold, order
        )
        if guided:
            unconditional_row = unconditional + b * unconditional_b + i * unconditional_g
            scanned = _scanned(workspace + GUIDED_PLANE * rows + i, valid, rows, splits, scan_order)
            mixed, token, rank = _greedy_decision(
                scanned,
                (own, unconditional_row, weight, True, vocab),
                valid,
                held,
                deferred,
                threshold,
                order,
            )
            confidence = tl.where(eligible & (mixed != mixed), mixed, confidence)
        if drawn:
            choice = tl.load(choices + i, mask=eligible & (token >= 0), other=-1)
            rank = tl.load(ranks + i, mask=choice >= 0, other=rank)
            token = tl.where(choice >= 0, choice, token)
        if order == RANDOM:
            place = per_row((offsets, offsets_stride, offset), b) + i
            random_rank = noise_of((seeds, seeds_stride, seed), b, now, place) & 0x3FFFFFFF
            rank = tl.where((rank == PASSED) | (rank == LAST), rank, random_rank.to(tl.int32))
        tl.store(trace + b * trace_b + i * trace_g, confidence, mask=valid)
        tl.store(ranks + i, tl.where(eligible, rank, INELIGIBLE), mask=valid)
        tl.store(choices + i, tl.where(token < 0, fallback_id, token), mask=valid)
    tl.debug_barrier()  # threads now read what others wrote

    bound = _bound(ranks, start, end, count)
    for chunk in range(start, end, POSITIONS):
        i, keys = (chunk + tl.arange(0, POSITIONS)).to(tl.int64), _keys(ranks, chunk, end)
        token = tl.load(choices + i, mask=i < end)
        chosen = (keys >> 32 == PASSED) | (keys < bound)
        tl.store(tokens + b * tokens_b + i * tokens_g, token, mask=chosen)
        tl.store(unmask_step + i * unmask_g, now, mask=chosen)
