"""`ops.sample` on every backend, against float64."""

import contextlib
import functools
import math
import random

import pytest
import torch

from dllm_fast import ops
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import DTYPES, Samples, Sampling
from tests.ops.oracle import TooClose, noise, oracle_sample
from tests.ops.steps import bit_tolerance, one_or_each, run

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def sample(backend, logits, **settings):
    """The token, its probability and the entropy, on the CPU."""
    settings = {"logits": logits, "entropy": True} | settings
    moved = {k: x.to(backend.device) if torch.is_tensor(x) else x for k, x in settings.items()}
    return [x if x is None else x.cpu() for x in ops.sample(backend=backend.name, **moved)]


def check(backend, logits, wanted=None, **settings):
    wanted = wanted or oracle_sample(logits, **settings)
    token, probability, entropy = sample(backend, logits, **settings)
    assert token.tolist() == wanted[0].tolist()
    torch.testing.assert_close(probability.double(), wanted[1], rtol=1e-5, atol=0)
    torch.testing.assert_close(entropy.double(), wanted[2], rtol=1e-5, atol=1e-30)
    return token


@functools.cache
def random_cases(dtype, count):
    """Those of `count` cases that float32 can decide."""
    rng, cases = random.Random(str(dtype)), []
    for _ in range(count):
        batch, vocab = rng.randint(1, 3), rng.choice([11, 300, 1025, 8200])
        logits = rng.choice([1, 3, 5]) * noise(rng.getrandbits(32), batch, rng.randint(1, 3), vocab)
        settings = dict(
            temperature=one_or_each(rng, batch, [0.0, 0.3, 0.7, 1.0, 2.0]),
            top_p=one_or_each(rng, batch, [1.0, 0.4, 0.95]),
            top_k=one_or_each(rng, batch, [2**40, 2, 7, 200]),
            top_k_first=rng.random() < 0.5,
            seed=one_or_each(rng, batch, [0, 5, 2**62]),
            step=one_or_each(rng, batch, [0, 3, 70]),
            offset=one_or_each(rng, batch, [0, 17]),
        )
        with contextlib.suppress(TooClose):
            wanted = oracle_sample(logits.to(dtype), tolerance=1e-6, **settings)
            cases.append((logits.to(dtype), settings, wanted))
    assert len(cases) >= 0.5 * count
    return cases


@dtypes
def test_random_settings_match_float64(backend, dtype):
    for logits, settings, wanted in random_cases(dtype, 3 if backend.emulated else 60):
        check(backend, logits, wanted, **settings)


@dtypes
def test_the_entropy_of_a_real_vocabulary_from_flat_to_certain(backend, dtype):
    logits = noise(0, 1, 3, 157184) * torch.tensor([[0.01], [3], [1]])
    logits[0, 2, 99] = 50
    check(backend, logits.to(dtype))


def test_a_tiny_entropy_keeps_its_digits_at_a_low_temperature(backend):
    logits = torch.tensor([[[8.0, 0, 1], [3, 2.5, -math.inf], [0, -math.inf, -math.inf]]])
    check(backend, logits, temperature=0.125, seed=0)


def test_a_greedy_row_ignores_the_filters_and_gets_its_confidence(backend):
    logits, filters = 3 * noise(1, 2, 2, 300), dict(top_p=0.5, top_k=1)
    confidence, best = (x.cpu() for x in ops.confidence(logits.to(backend.device), backend.name))
    for temperature in (0, torch.tensor([0.0, 1.0])):
        token, probability, entropy = sample(
            backend, logits, temperature=temperature, entropy=False, **filters
        )
        assert entropy is None
        assert token.equal(best)
        torch.testing.assert_close(
            probability[0], confidence[0], rtol=bit_tolerance(backend), atol=0
        )
    assert probability[1].tolist() == [1, 1]


@pytest.mark.parametrize(("top_k_first", "kept"), [(False, [8, 6, 3]), (True, [8, 6])])
def test_top_p_is_a_share_of_the_whole_or_of_what_top_k_keeps(backend, top_k_first, kept):
    """The best two tokens hold 14 of 20 in all, and 14 of the 17 that top-k keeps."""
    logits, filters = torch.tensor([[1.0, 8, 2, 3, 6]]).log(), dict(top_k=3, top_p=0.75)
    entropy = sample(backend, logits, temperature=1, top_k_first=top_k_first, **filters)[2]
    assert entropy.item() == pytest.approx(
        -sum(x / sum(kept) * math.log(x / sum(kept)) for x in kept)
    )


def test_it_draws_the_tokens_that_unmask_step_commits(backend):
    logits = 2 * noise(2, 2, 2, 300)
    settings = dict(temperature=torch.tensor([0.7, 1.5]), top_p=0.9, top_k=40, seed=4, offset=3)
    committed = run(backend, logits, k=2, now=5, **settings)[0]
    assert sample(backend, logits, step=5, **settings)[0].equal(committed)
    assert not committed.equal(logits.argmax(-1))


def test_flat_logits_have_one_position_in_each_row_and_settings_may_be_strided(backend):
    logits = noise(3, 2, 40)
    reals = torch.tensor([[2.0, 0.9], [0.5, 0.6]], device=backend.device)
    ints = torch.tensor([[0, 1], [3, 2]], device=backend.device)
    settings = dict(temperature=reals[:, 0], top_p=reals[:, 1], top_k=ints[:, 0], seed=ints[:, 1])
    check(
        backend, logits, [x[:, 0] for x in oracle_sample(logits[:, None], **settings)], **settings
    )


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_position_with_no_softmax_is_nan_and_spares_its_neighbours(backend, temperature):
    logits = noise(4, 1, 4, 300)
    logits[0, 0, 9], logits[0, 1, 77], logits[0, 2] = math.nan, math.inf, -math.inf
    token, *reals = sample(backend, logits, temperature=temperature, top_p=0.9, seed=0)
    assert token[0, :3].tolist() == [0, 0, 0]
    assert [x.isnan().tolist() for x in reals] == [[[True, True, True, False]]] * 2


def test_settings_that_a_gpu_cannot_refuse_still_give_a_valid_token(backend):
    logits = noise(5, 4, 1, 300).to(backend.device)
    bad = torch.tensor([-1, math.nan, math.inf, 1], device=backend.device)
    top_k = torch.tensor([-1, 5, -(2**40), 2**32 + 1], device=backend.device)
    out = Samples(logits.new_full((4, 1), -1, dtype=torch.int64), logits.new_zeros(4, 1))
    for top_p in (bad.flip(0), torch.zeros_like(bad)):
        get_backend(backend.name, logits.device).sample(
            logits, Sampling(bad, top_p, top_k, rank_tempered=True), 0, out
        )
        assert out.token[:2].equal(logits[:2].argmax(-1))
        assert all(0 <= token < 300 for token in out.token.flatten().tolist())
        assert all(0 < p <= 1 for p in out.probability.flatten().tolist())


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0,)])
def test_an_empty_batch_is_no_work(backend, shape):
    results = sample(backend, torch.zeros(*shape, 9), temperature=torch.ones(shape[0]))
    assert [x.shape for x in results] == [shape] * 3
