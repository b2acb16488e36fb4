import dataclasses

import numpy as np
import pytest
import torch

from dllm_fast import Model, Prompt, Router, Sampler, decode, route
from tests.scripted import EXAMPLES, fixed, watched
from tests.support import tiny

P = torch.tensor([0.3, 0.35, 0.2, 0.1, 0.05])  # token 0 is the mask


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (dict(temperature=1), [0.35, 0.2, 0.1, 0.05]),
        (dict(temperature=0.5), [0.35**2, 0.2**2, 0.1**2, 0.05**2]),
        (dict(temperature=1, top_k=2), [0.35, 0.2, 0, 0]),
        (dict(temperature=1, top_p=0.8), [0.35, 0.2, 0.1, 0]),  # 0.55 / 0.7 is just short
        (dict(temperature=1, ban_eos=True), [0, 0.2, 0.1, 0.05]),
    ],
)
def test_frequencies_follow_the_softmax(settings, weights):
    model, sampler = fixed(P.log().expand(4096, 5), eos_ids=(1,)), Sampler(seed=0, **settings)
    result = route(model, Prompt([1], [[2], [3], [4]]), [], 4096, 1, sampler=sampler)
    tokens = np.concatenate([placement.tokens for placement in result.placements])
    p = np.array([0, *weights]) / sum(weights)
    error = abs(np.bincount(tokens, minlength=5) / len(tokens) - p)
    assert (error <= 4 * np.sqrt(p * (1 - p) / len(tokens))).all()
    assert result.placements[0].tokens != result.placements[1].tokens


def test_random_order_is_uniform_and_its_tokens_greedy():
    model = fixed(torch.eye(4)[1] * torch.tensor([[1.0], [5], [9]]))
    placements = [
        decode(model, Prompt([1]), gen_length=3, sampler=Sampler(order="random", seed=seed))
        for seed in range(300)
    ]
    assert {tuple(p.tokens) for p in placements} == {(1, 1, 1)}
    assert abs(np.bincount([p.unmask_step.index(0) for p in placements]) - 100).max() < 30


@pytest.mark.parametrize(
    "other",
    [dict(search="best_first"), dict(max_rows=2), dict(positions=[1, 3]), dict(search="beam")],
)
def test_seeded_draws_do_not_depend_on_the_batch_or_the_search(family, other):
    sampler = Sampler(temperature=1, top_p=0.95, order="random", seed=7)
    whole = route(tiny(family), "q", EXAMPLES, 6, sampler=sampler)
    for p in route(tiny(family), "q", EXAMPLES, 6, sampler=sampler, **other).placements:
        assert not p.finished or p.tokens == whole.placements[p.position].tokens


@pytest.mark.parametrize("order", ["confidence", "random"])
def test_seeded_draws_do_not_depend_on_the_window_that_a_cache_predicts(order):
    table = torch.randn(12, 30, generator=torch.Generator().manual_seed(0))
    sampler = Sampler(order=order, temperature=1, block_length=4, seed=3)
    outcomes = []
    for cache in (None, "block"):
        cached = dataclasses.replace(sampler, cache=cache)
        router = Router(Model(mask_id=0), Prompt([1]), 12, 6, sampler=cached)
        while not router.done:
            router.advance(table[router.answer_positions - 1])
        outcomes.append((router.result().winner.tokens, router.result().winner.unmask_step))
    assert outcomes[0] == outcomes[1]
    assert 0 not in outcomes[0][0]


def test_dream_ranks_by_the_tempered_softmax_and_llada_by_the_plain_one():
    """Position 0 has one close rival, and position 1 many distant ones that cooling removes."""
    logits = torch.zeros(3, 42)
    logits[0, 2], logits[0, 3:], logits[1, 2:], logits[:, 0] = -1, -99, -2, -99
    sampler = Sampler(temperature=0.05, seed=0)
    orders = {
        family: decode(fixed(logits, family=family), Prompt([1]), [], 0, 3, 30, sampler=sampler)
        for family in ("llada", "dream")
    }
    first = {family: np.argmin(placement.unmask_step) for family, placement in orders.items()}
    assert first == {"llada": 0, "dream": 1}


def test_the_global_generator_is_left_alone():
    model, before = tiny(), torch.get_rng_state()
    unseeded = [decode(model, "q", gen_length=16, sampler=Sampler(temperature=2)) for _ in range(2)]
    assert unseeded[0].tokens != unseeded[1].tokens
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    "settings", [dict(temperature=0.1), dict(top_k=1), dict(top_p=0.1), dict(ban_eos=True)]
)
def test_scores_come_from_the_models_own_softmax(family, settings):
    model = fixed(P.log().expand(3, 5), family=family, eos_ids=(1,))
    placement = decode(model, Prompt([1]), gen_length=3, sampler=Sampler(**settings))
    assert placement.average_confidence == pytest.approx(0.35)
    assert placement.decoded_confidence == pytest.approx(0.35)


def test_filters_change_the_order_at_temperature_zero():
    model = fixed(
        torch.tensor([[0, 0.5, 0.45, 0.05], [0, 0.4, 0.3, 0.3], [0, 0.48, 0.27, 0.25]]).log()
    )
    orders = [
        decode(model, Prompt([1]), gen_length=3, sampler=Sampler(top_k=k)).unmask_step
        for k in (None, 2)
    ]
    assert orders == [[0, 2, 1], [1, 2, 0]]  # 0.48 / 0.75 passes 0.5 / 0.95


@pytest.mark.parametrize("order", ["confidence", "margin", "entropy"])
@pytest.mark.parametrize(
    "rule", [{}, dict(block_length=3), dict(threshold=0.6), dict(defer_eos=True)]
)
def test_a_filter_that_keeps_everything_equals_the_greedy_step(family, order, rule):
    greedy, filtered = (
        decode(tiny(family), "q", gen_length=8, sampler=Sampler(order=order, top_k=k, **rule))
        for k in (None, 447)
    )
    assert (greedy.tokens, greedy.unmask_step) == (filtered.tokens, filtered.unmask_step)


def test_guidance_is_lladas_formula_against_a_masked_prompt():
    model, prompt = tiny(), Prompt([5, 6, 7], [[8, 9]])
    guided = decode(model, prompt, position=0, gen_length=5, sampler=Sampler(guidance=2))
    x, rows = torch.tensor([guided.input_ids]), torch.arange(3, 8)[None]
    given = x != model.mask_id
    for step in range(5):
        cond, uncond = (model.forward(ids, rows)[0] for ids in (x, x.masked_fill(given, 405)))
        assert guided.trace[step] == pytest.approx(cond.softmax(-1).amax(-1).numpy(), rel=1e-4)
        confidence, token = (uncond + 3 * (cond - uncond)).double().softmax(-1).max(-1)
        i = confidence.masked_fill(x[0, 3:8] != model.mask_id, 0).argmax()
        x[0, 3 + i] = token[i]
    assert guided.tokens == x[0, 3:8].tolist() != decode(model, prompt, [], 0, 5).tokens
    assert guided.forward_passes == 2 * 5 + 1


def test_under_a_threshold_passes_weigh_what_they_commit_and_finished_rows_leave():
    def forward(ids, positions):
        """Placement 1 is sure of everything. Placement 0 of two positions, and less as it goes."""
        done = (ids.gather(1, positions) != 0).sum(1, keepdim=True)
        p = torch.tensor([0.95, 0.95, 0.8, 0.7]) - 0.02 * done
        p = torch.where(positions[:, :1] == 1, p, 0.99)
        return torch.stack([0 * p, p, 1 - p], -1).log()

    model, passes = watched(Model(mask_id=0, forward=forward))
    result = route(model, Prompt([1], [[2]]), gen_length=4, sampler=Sampler(threshold=0.9))
    assert [len(rows) for rows in passes] == [2, 2, 1, 1]
    assert [p.unmask_step for p in result.placements] == [[0, 0, 1, 2], [0, 0, 0, 0]]
    weighted = (2 * 0.85 + 0.81 + 0.79 + 0.77) / 5
    assert [p.average_confidence for p in result.placements] == pytest.approx([weighted, 0.99])


def test_at_one_token_a_step_the_weighted_score_is_eq_6():
    plain, bounded = (
        decode(tiny(), "q", gen_length=6, sampler=Sampler(threshold=t)) for t in (None, 1)
    )
    assert plain == bounded


@pytest.mark.parametrize(
    "settings",
    [
        dict(order="best"),
        dict(temperature=-1),
        dict(temperature=float("nan")),
        dict(top_p=0),
        dict(top_k=0),
        dict(threshold=1.5),
        dict(block_length=0),
        dict(guidance=float("inf")),
        dict(seed="1"),
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Sampler(**settings)
