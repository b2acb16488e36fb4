"""Temperature, filters, random order and guidance, on every backend."""

import contextlib
import functools
import math
import random

import pytest
import torch

from dllm_fast.ops.step import DTYPES, ORDERS
from tests.ops.oracle import TooClose, cutoff_of, noise, random_numbers
from tests.ops.steps import bit_tolerance, foresee, one_or_each, orders, random_case, run, step

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def keeps_exactly(backend, logits, count, **filters):
    """Whether the filters keep exactly the `count` best of one row, [V].

    The best token's probability among what is kept passes a threshold just below its true value,
    and not one just above. One token more or fewer moves it by twice that distance.
    """
    weights = logits.double().sort(descending=True).values.softmax(0)
    probability = float(weights[0] / weights[:count].sum())
    distance = float(weights[count - 1 : count + 1].min() / weights[:count].sum()) / 2
    assert distance > 2e-6, "float32 can't tell"
    certain = torch.full_like(logits, -math.inf).index_fill(0, torch.tensor(0), 0)
    rows = torch.stack([certain, logits])[None]  # the first takes the commit that is always made

    def passes(threshold):
        return threshold <= 1 and run(backend, rows, threshold=threshold, **filters)[1][0, 1] == 0

    return passes(probability * (1 - distance)) and not passes(probability * (1 + distance))


@functools.cache
def random_settings(dtype, order, count):
    """Those of `count` cases that float32 can decide."""
    rng, cases = random.Random(f"{dtype} {order}"), []
    for _ in range(count):
        logits, arguments = random_case(rng, 2, 5, vocabs=(11, 300, 1025, 8200))
        seeds = torch.tensor([rng.randint(-(2**63), 2**63 - 1) for _ in logits])
        arguments |= dict(
            temperature=one_or_each(rng, len(logits), [0.0, 0.3, 0.7, 1.0, 2.0]),
            top_p=rng.choice([None, one_or_each(rng, len(logits), [1.0, 0.4, 0.95])]),
            top_k=rng.choice([None, one_or_each(rng, len(logits), [2, 7, 200])]),
            rank_tempered=rng.random() < 0.5,
            seed=rng.choice([rng.getrandbits(63), seeds]),
            offset=rng.choice([0, 17, 9 * torch.arange(1, len(logits) + 1)]),
            guidance=rng.choice([0, 0, 0.5, 2]),
            unconditional=(logits + noise(1, *logits.shape)).to(dtype),
        )
        with contextlib.suppress(TooClose):
            wanted = foresee(logits.to(dtype), order=order, tolerance=1e-6, **arguments)
            cases.append((logits.to(dtype), arguments, wanted))
    assert len(cases) >= 0.5 * count
    return cases


@pytest.mark.parametrize("order", ORDERS)
@dtypes
def test_random_settings_match_float64(backend, dtype, order):
    for logits, settings, wanted in random_settings(dtype, order, 2 if backend.emulated else 30):
        step(backend, logits, order=order, wanted=wanted, **settings)


@orders
def test_each_row_takes_the_step_that_its_own_settings_give_it_alone(backend, order):
    """The rows are greedy with no commit, greedy, drawn, and only filtered."""
    logits, seeds = 3 * noise(10, 4, 3, 300), torch.arange(4)
    alone = [{}, dict(threshold=1), dict(temperature=2, top_p=0.9), dict(top_k=2, threshold=0.5)]
    together = dict(
        threshold=torch.tensor([math.inf, 1, 1.5, 0.5]),
        temperature=torch.tensor([0, 0, 2.0, 0]),
        top_p=torch.tensor([1, 1, 0.9, 1]),
        top_k=torch.tensor([0, 300, 0, 2]),
    )
    k = torch.tensor([0, 0, 2, 0])
    tokens, when = step(backend, logits, k=k, order=order, seed=seeds, **together)
    assert (when == 0).sum(1).tolist() == [0, 1, 2, 3]
    for b, settings in enumerate(alone):
        own = run(backend, logits[[b]], k=k[[b]], order=order, seed=seeds[[b]], **settings)
        assert own[0].equal(tokens[[b]])


@functools.cache
def real_rows(vocab, dtype, spread, length, **settings):
    """Logits, and the least that the filters keep of each row once its mask is left out."""
    logits = (spread * noise(vocab, 1, length, vocab)).to(dtype)
    allowed = logits[0].double().index_fill(1, torch.tensor(vocab - 128), -math.inf)
    return logits, [float(cutoff_of(row, **settings)) for row in allowed]


@pytest.mark.parametrize(
    ("vocab", "dtype", "spread", "settings"),
    [
        (126464, torch.bfloat16, 3, dict(temperature=0.8, top_p=0.95)),
        (152064, torch.float16, 1, dict(temperature=1)),
        (270000, torch.float32, 3, dict(temperature=1.5, top_k=3000)),  # two tiles a Triton piece
    ],
    ids=["llada", "dream", "wider"],
)
def test_a_draw_from_a_real_vocabulary_is_its_inverse_cdf(backend, vocab, dtype, spread, settings):
    length = 1 if backend.emulated else 8
    (logits, cutoffs), mask_id = real_rows(vocab, dtype, spread, length, **settings), vocab - 128
    tokens = run(backend, logits, k=length, seed=3, mask_id=mask_id, **settings)[0]
    for i, (row, token) in enumerate(zip(logits[0].double(), tokens[0], strict=True)):
        row[mask_id] = -math.inf
        row[row < cutoffs[i]] = -math.inf
        p = (row / settings["temperature"]).softmax(0)
        below, uniform = p[:token].sum(), random_numbers(3, 0, 0, i)[0]
        assert p[token] > 0
        assert below - 2e-6 <= uniform <= below + p[token] + 2e-6


@pytest.mark.parametrize(
    ("now", "uniform", "token"), [(19619047, 2**-24, 40), (7187630, 1 - 2**-24, 8999)]
)
def test_the_most_extreme_random_numbers_draw_a_token_that_has_weight(backend, now, uniform, token):
    logits = noise(0, 1, 1, 9100)
    logits[..., :39] = logits[..., 9001:] = -math.inf
    assert random_numbers(0, 0, now, 0)[0] == uniform
    drawn = step(backend, logits, now=now, temperature=1, seed=0, mask_id=39, banned=[9000])[0]
    assert drawn.item() == token


@dtypes
def test_filters_keep_exactly_the_tokens_that_a_sort_would(backend, dtype):
    """Cut-offs above, around and below 0, where floats crowd, and far from it."""
    shapes = [(1, 0, 0.5), (1, -40, 0.9), (0.001, 0, 0.5), (2, 1000, 0.8), (3, 0, 0.9)]
    for spread, centre, top_p in shapes[: 1 if backend.emulated else None]:
        logits = (centre + spread * noise(2, 9000)).to(dtype)
        for filters in (dict(top_p=top_p), dict(top_k=70)):
            count = int((logits.double() >= cutoff_of(logits.double(), **filters)).sum())
            assert keeps_exactly(backend, logits, count, **filters)


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        (dict(top_k=1), 1),
        (dict(top_k=2), 4),  # the second best has two equals
        (dict(top_k=5), 6),  # 0.0 and -0.0 are equal
        (dict(top_p=1e-60), 1),
        (dict(top_p=0.41), 4),
        (dict(top_p=0.86), 6),
        (dict(top_p=0.86, top_k=3), 4),
        (dict(top_p=0.39, top_k=6), 1),
    ],
    ids=str,
)
def test_a_filter_keeps_the_equals_of_its_last_token(backend, filters, count):
    logits = torch.tensor([3.0, 1, 0.6, 3, 8, 0, 1, 3, 0.4]).log().bfloat16()  # out of 20
    logits[1] = -0.0
    assert keeps_exactly(backend, logits, count, **filters)


def test_filters_that_ask_for_more_tokens_than_there_are_keep_them_all(backend):
    logits = torch.full((1, 2, 300), -math.inf)
    logits[..., [3, 200, 299]] = noise(3, 2, 3)
    for filters in (dict(top_k=299), dict(top_k=10**12), dict(top_p=0.999999)):
        step(backend, logits, temperature=1, seed=1, **filters)


def test_huge_logits_and_extreme_temperatures(backend):
    top = torch.finfo(torch.float32).max
    logits = torch.tensor([[[-top, top / 2, top, 0], [-top, -top / 2, -top, -top]]])
    for settings in (dict(temperature=1e-60, top_k=3), dict(temperature=1, top_p=0.9)):
        assert run(backend, logits, k=2, seed=0, **settings)[0].tolist() == [[2, 1]]
    step(backend, noise(4, 1, 2, 50), k=2, temperature=1e200, top_p=0.51, seed=0)


@orders
def test_a_low_temperature_keeps_the_order_of_float64(backend, order):
    """Every doubt is far below float32's least number, and some rows differ only in third place."""
    logits = torch.zeros(1, 4, 9, dtype=torch.bfloat16)
    logits[0, :, :3] = torch.tensor([[30, 8, 8], [30, 8, 0], [30, 7, 7], [30, 8, 7.875]])
    settings, when = dict(order=order, temperature=0.1, rank_tempered=True, seed=0), None
    for now in range(3):
        _, when = step(backend, logits, when, now=now, **settings)
    assert when.tolist() == [[-1, 1, 0, 2]]


def test_a_position_draws_the_same_in_any_batch_and_any_window(backend):
    logits, seeds = noise(5, 2, 3, 40), torch.tensor([11, 12])
    settings = dict(k=3, now=2, temperature=1)
    whole = run(backend, logits, seed=seeds, **settings)[0]
    window = run(backend, logits[1:, 1:], seed=seeds[1:], offset=1, **settings)[0]
    assert window.equal(whole[1:, 1:])


def test_each_rows_window_may_start_at_its_own_place(backend):
    logits, seeds = noise(5, 2, 6, 40), torch.tensor([11, 12])
    windows, offsets = torch.stack([logits[0, 3:], logits[1, 1:4]]), torch.tensor([3, 0, 1])[::2]
    when = torch.tensor([[0, 0, 0, -1, -1, -1], [0, -1, -1, -1, 0, 0]])
    settings = dict(k=2, now=2, temperature=1, order="random", seed=seeds)
    whole = run(backend, logits, when, **settings)[0]
    tokens = step(backend, windows, offset=offsets, **settings)[0]
    assert tokens.tolist() == [whole[0, 3:].tolist(), whole[1, 1:4].tolist()]


def test_unaligned_rows_draw_what_their_copies_do(backend):
    base = (3 * noise(6, 2, 1, 1, 8300)).to(backend.device, torch.bfloat16)
    views = base[0, ..., :8200], base[1, ..., 3:8203]
    settings = dict(temperature=1, guidance=1, seed=0)
    for logits, unconditional in (views, views[::-1]):
        ours = run(backend, logits, unconditional=unconditional, **settings)
        copied = run(backend, logits.clone(), unconditional=unconditional.clone(), **settings)
        torch.testing.assert_close(ours, copied, rtol=bit_tolerance(backend), atol=0)


def test_guidance_mixes_rows_that_are_cut_into_pieces(backend):
    logits, unconditional = (3 * noise(7, 2, 1, 2, 20000)).bfloat16()
    logits[..., 100:5000] = unconditional[
        ..., 100:3000
    ] = -math.inf  # ruled out by both, or by the prompt
    tokens, _ = step(
        backend, logits, unconditional=unconditional, guidance=1.5, order="entropy", mask_id=9
    )
    assert not tokens.eq(logits.argmax(-1)).any()


def test_a_guided_row_with_no_softmax_is_reported_where_it_may_be_committed(backend):
    logits, unconditional = noise(8, 2, 1, 4, 20)
    unconditional[0, 0, 3], unconditional[0, 2, 3], unconditional[0, 3, 3] = (
        math.nan,
        -math.inf,
        math.nan,
    )
    _, when, trace = run(backend, logits, unconditional=unconditional, guidance=1, block_length=3)
    assert trace.isnan().tolist() == [[True, False, True, False]]
    assert when.tolist() == [[-1, 0, -1, -1]]


def test_rows_with_nothing_to_draw_go_last_with_a_valid_token(backend):
    logits = noise(9, 1, 5, 20)
    logits[0, 0, 9], logits[0, 1, 0], logits[0, 2, 1:] = math.nan, math.nan, -math.inf
    logits[0, 3, 4] = math.inf
    settings = dict(temperature=0.7, top_p=0.9, top_k=5, mask_id=0, seed=0)
    tokens, when, trace = run(backend, logits, k=3, **settings)
    assert trace.isnan().tolist() == [[True, True, False, True, False]]
    assert when.tolist() == [[0, 0, -1, -1, 0]]
    assert tokens[0, :2].tolist() == [1, 1]
