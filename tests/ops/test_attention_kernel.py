"""The CPU attention kernel on every path, against attention written out in float64."""

import math
import random

import pytest
import torch

from dllm_fast.models.forward.rope import rope_table
from dllm_fast.ops import cpu_layers
from dllm_fast.ops.cpu_layers import AttentionRow, AttentionTables, Segment
from dllm_fast.ops.step import DTYPES
from tests.ops.oracle import noise, roped

# The largest error over the largest value. In 16 bits it is a few roundings of the type.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@pytest.fixture(params=[*DTYPES, "bfloat16 products"], ids=str)
def dtype(request, cpu_kernels, monkeypatch):
    """Each type on each path, where bfloat16 is either widened or multiplied as it is."""
    products = request.param == "bfloat16 products"
    if products and not cpu_kernels.extension.has_bfloat16_products():
        pytest.skip("this CPU has no AVX-512 bfloat16 products")
    monkeypatch.setattr(cpu_layers, "has_bfloat16_products", lambda: products)
    return torch.bfloat16 if products else request.param


def speeds(size):
    return 1000.0 ** -(torch.arange(0, size, 2) / size)


def source(seed, tokens, heads, size, dtype, by_head=True):
    """Keys and values that lie head by head, as in a cache, or token by token."""
    kv = noise(seed, tokens, 2, heads, size).to(dtype)
    return kv.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3) if by_head else kv


def attend(q, sources, rows, reach=None):
    tables = AttentionTables(rows)
    back = rope_table(-torch.tensor(tables.shifts), speeds(q.shape[2]))
    return cpu_layers.attend(q, sources, tables, back, reach)


def definition(q, sources, rows, reach=None):
    """It gathers each row's keys and rotates those that have moved, which the kernel never does."""
    results, size = [], q.shape[2]
    for own, row in zip(q.double().split([row.queries for row in rows]), rows, strict=True):
        keys, values, positions = [], [], []
        for index, first, span, shift in row.segments:
            k, v = sources[index][first : first + len(span)].double().unbind(1)
            keys.append(roped(k, torch.full((len(k),), shift), speeds(size)))
            values.append(v)
            positions += span
        group = q.shape[1] // keys[0].shape[1]
        k, v = (torch.cat(x).repeat_interleave(group, 1) for x in (keys, values))
        scores = torch.einsum("qhs,khs->hqk", own, k) / math.sqrt(size)
        if reach is not None:
            distances = row.position + torch.arange(row.queries)[:, None] - torch.tensor(positions)
            scores[:, distances.abs() > reach] = -math.inf
        results.append(torch.einsum("hqk,khs->qhs", scores.softmax(-1), v))
    return torch.cat(results)


def check(q, sources, rows, reach=None):
    found, wanted = attend(q, sources, rows, reach), definition(q, sources, rows, reach)
    assert (found.dtype, found.shape) == (q.dtype, q.shape)
    assert (found - wanted).abs().max() <= TOLERANCES[q.dtype] * wanted.abs().max()


def whole(queries, keys, position=0):
    return AttentionRow(queries, position, [Segment(0, 0, range(keys))])


def placement(start, window, shared, first_own):
    """A row whose `window` keys, in source 1, stand at `start` among the `shared` in source 0."""
    stop = start + window
    segments = [
        Segment(0, 0, range(start)),
        Segment(1, first_own, range(start, stop)),
        Segment(0, start, range(stop, shared + window), window),
    ]
    return AttentionRow(window, start, segments)


def placements(seed, dtype, heads=4, kv_heads=2, size=24):
    """Rows of several lengths around one set of shared keys. Two have an empty segment."""
    rng, rows, own = random.Random(seed), [], 0
    for start in (0, 211, *(rng.randrange(211) for _ in range(3))):
        rows.append(placement(start, rng.randrange(1, 110), 211, own))
        own += rows[-1].queries
    sources = source(1, 211, kv_heads, size, dtype), source(2, own, kv_heads, size, dtype, False)
    return noise(seed, own, heads, size).to(dtype), sources, rows


@pytest.mark.parametrize("by_head", [True, False])
def test_every_head_size(dtype, by_head):
    for size in (2, 8, 12, 16, 32, 34, 64, 80, 128, 256):
        q = noise(size, 19, 2, size).to(dtype)
        check(q, [source(0, 101, 2, size, dtype, by_head)], [whole(19, 101)])


def test_counts_around_every_vector_tile_block_and_task(dtype):
    for queries, keys in zip(
        (1, 2, 7, 15, 17, 25, 36, 48, 49, 193, 400),
        (830, 1, 2, 3, 95, 96, 97, 192, 193, 5, 13),
        strict=True,
    ):
        q = noise(queries, queries, 1, 16).to(dtype)
        check(q, [source(keys, keys, 1, 16, dtype)], [whole(queries, keys)])


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (4, 2), (7, 1)])
def test_segments_give_what_a_gathered_and_rotated_row_gives(dtype, heads, kv_heads):
    check(*placements(heads, dtype, heads, kv_heads))


@pytest.mark.parametrize("reach", [0, 5, 64, 1000])
def test_a_sliding_window_in_whole_rows_and_across_segments(dtype, reach):
    check(noise(0, 300, 2, 16).to(dtype), [source(1, 300, 2, 16, dtype)], [whole(300, 300)], reach)
    check(*placements(reach, dtype), reach)


def test_queries_and_keys_are_read_from_one_strided_product(dtype):
    qkv = noise(0, 70, 8, 32).to(dtype)
    rows = [whole(30, 30), AttentionRow(0, 0, []), AttentionRow(40, 0, [Segment(0, 30, range(40))])]
    q, sources = qkv[:, :4], [qkv[:, 4:].unflatten(1, (2, 2))]
    assert attend(q, sources, rows).equal(attend(q, sources, rows[::2]))
    check(q, sources, rows[::2])


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_far_past_the_range_of_an_exponential(dtype, direction):
    """With rising scores, every block raises the running maximum."""
    kv, q = source(0, 300, 1, 16, dtype), noise(1, 5, 1, 16).to(dtype)
    q[:, 0, 0], kv[:, 0, 0, 0] = 16, direction * (torch.arange(300) - 600)
    found, wanted = attend(q, [kv], [whole(5, 300)]), definition(q, [kv], [whole(5, 300)])
    assert (found - wanted).abs().max() <= max(1e-3, TOLERANCES[dtype]) * wanted.abs().max()


@pytest.mark.parametrize("reach", [None, 21])
def test_no_bit_depends_on_the_batch_or_the_threads(dtype, reach, monkeypatch):
    q, sources, rows = placements(0, dtype)
    together = attend(q, sources, rows, reach)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pairs = zip(q.split([row.queries for row in rows]), rows, strict=True)
    assert together.equal(torch.cat([attend(own, sources, [row], reach) for own, row in pairs]))


@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
def test_a_nan_reaches_its_own_row_and_head_and_no_other(dtype, half):
    kv, q = source(0, 40, 2, 16, dtype), noise(1, 10, 2, 16).to(dtype)
    kv[19, half, 1] = math.nan  # the last key of the first row, which has an odd count
    rows = [AttentionRow(5, 0, [Segment(0, first, range(19))]) for first in (1, 0)]
    spoiled = attend(q, [kv], rows).isnan()
    assert spoiled[:5, 1].all()
    assert spoiled.sum() == 5 * 16


def test_what_the_kernel_would_misread_is_refused():
    q, kv = torch.ones(3, 2, 8), torch.ones(5, 2, 2, 8)
    moved = [AttentionRow(3, 0, [Segment(0, 0, range(5), 2)])]
    for queries, keys, rows, cause in [
        (q, kv, [whole(4, 5)], "don't fit the rows"),
        (q, kv, [whole(3, 6)], "don't fit the queries or rows"),
        (q, kv.half(), [whole(3, 5)], "don't fit the queries or rows"),
        (q, kv[..., :4], [whole(3, 5)], "don't fit the queries or rows"),
        (q, kv, [AttentionRow(3, 0, [Segment(0, -1, range(2))])], "begins at token -1"),
        (q, kv, moved, "need rotations"),
        (torch.ones(3, 2, 258), torch.ones(5, 2, 2, 258), [whole(3, 5)], "at most 256"),
    ]:
        with pytest.raises(ValueError, match=cause):
            cpu_layers.attend(queries, [keys], AttentionTables(rows))
