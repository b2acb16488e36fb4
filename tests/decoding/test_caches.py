"""Both caches, against the fixtures, a plain reference and the exact decode."""

import dataclasses

import pytest
import torch

from benchmarks.measure import peak_bytes
from benchmarks.plain import plain_cached_decode
from benchmarks.shapes import TOY, plain_twin, random_model, random_prompt
from dllm_fast import Model, Prompt, Race, Router, Sampler, decode, route
from dllm_fast.decoding.schedule import commit_counts
from tests.scripted import EXAMPLES, watched
from tests.support import expected, tiny, with_cache

caches = pytest.mark.parametrize("cache", ["examples", "block", "nested"])


def assert_same(first, second):
    assert first.position == second.position
    for a, b in zip(first.placements, second.placements, strict=True):
        assert (a.tokens, a.unmask_step, a.finished) == (b.tokens, b.unmask_step, b.finished)
        assert a.scores == pytest.approx(b.scores, rel=1e-4)


def test_the_block_cache_reproduces_the_fixtures(family, backend):
    for case in expected(family, "expected_cached.json"):
        sampler = Sampler(
            cache="block", block_length=case["block_length"], threshold=case["threshold"]
        )
        placement = decode(
            tiny(family, backend.device),
            Prompt(case["before"], after=case["after"]),
            gen_length=case["gen_length"],
            steps=None if case["threshold"] else case["steps"],
            sampler=sampler,
            backend=backend.name,
        )
        assert (placement.tokens, placement.unmask_step) == (case["tokens"], case["unmask_step"])
        assert placement.average_confidence == pytest.approx(case["average_confidence"], rel=1e-4)


def test_the_plain_dual_cache_reproduces_the_fixtures():
    family, model = "llada", tiny()  # Dream's cases all have a threshold
    cases = [case for case in expected(family, "expected_cached.json") if not case["threshold"]]
    assert cases
    for case in cases:
        length, block = case["gen_length"], case["block_length"]
        row = Prompt(case["before"], after=case["after"]).row(0, length, model.mask_id)
        counts = commit_counts(family, length, case["steps"], block)
        work = plain_twin(model.forward), row, counts, "cpu", "block", block
        scored = plain_cached_decode(*work, scored=True)
        assert scored.tokens == plain_cached_decode(*work).tokens == case["tokens"]
        assert scored.average_confidence == pytest.approx(case["average_confidence"], rel=1e-4)


@caches
def test_every_placement_equals_the_plain_reference(family, cache):
    model, prompt = tiny(family), Prompt([5, 6, 7], [[8, 9, 10, 11], [40, 41]], after=[3])
    result = route(model, prompt, gen_length=10, sampler=Sampler(cache=cache, block_length=4))
    exact = route(model, prompt, gen_length=10, sampler=Sampler(block_length=4))
    net, counts = plain_twin(model.forward), commit_counts(family, 10, 10, 4)
    for p, placement in enumerate(result.placements):
        row = prompt.row(p, 10, model.mask_id)
        wanted = plain_cached_decode(net, row, counts, "cpu", cache, 4, scored=True)
        assert placement.tokens == wanted.tokens
        assert placement.average_confidence == pytest.approx(wanted.average_confidence, rel=1e-4)
    assert [p.tokens for p in result.placements] != [p.tokens for p in exact.placements]


def test_a_window_over_unchanged_tokens_gives_the_exact_logits(family):
    net, ids = tiny(family).forward, torch.arange(36).view(3, 12)
    window = torch.tensor([[0], [3], [8]]) + torch.arange(4)  # the first starts the row
    forward, slots = with_cache(net, 4, 12), [3, 0, 1]
    forward(ids, window, None, slots)
    for positions in (window, window[:, 2:]):
        logits = forward(ids, positions, window, slots)
        torch.testing.assert_close(logits, net(ids, positions), atol=1e-4, rtol=0)


@caches
@pytest.mark.parametrize(
    "others", [{}, dict(threshold=0.5), dict(guidance=1), dict(temperature=1, seed=3)], ids=str
)
def test_refreshing_at_every_pass_is_the_exact_decode(family, cache, others):
    exact = Sampler(block_length=4, **others)
    cached = dataclasses.replace(exact, cache=cache, refresh_every=1)
    assert_same(*(route(tiny(family), "q", EXAMPLES[:2], 8, sampler=s) for s in (exact, cached)))


@pytest.mark.parametrize(
    ("cache", "every", "widths"),
    [
        ("examples", None, [0, 9, 9, 9, 9, 9, 9, 9]),
        ("examples", 3, [0, 9, 9, 0, 9, 9, 0, 9]),
        ("block", None, [0, 4, 4, 4, 0, 3, 3, 0]),
        ("block", 3, [0, 4, 4, 0, 0, 3, 3, 0]),
        ("nested", None, [0, 4, 4, 4, 9, 3, 3, 9]),
        ("nested", 3, [0, 4, 4, 0, 9, 3, 0, 9]),
    ],
)
def test_which_passes_are_whole(cache, every, widths):
    sampler = Sampler(cache=cache, refresh_every=every, block_length=4)
    router, seen = Router(Model(mask_id=0), Prompt([1, 2], [[3]]), 7, sampler=sampler), []
    while not router.done:
        seen.append(0 if router.window is None else router.window.shape[1])
        assert router.answer_positions.shape[1] == min(seen[-1] or 7, 7)
        router.advance(torch.ones(*router.answer_positions.shape, 5))
    assert seen == widths


@caches
@pytest.mark.parametrize("search", ["exhaustive", "best_first", Race(0.01)], ids=str)
@pytest.mark.parametrize(
    "others", [{}, dict(threshold=0.5), dict(guidance=1), dict(temperature=1, seed=3)], ids=str
)
def test_max_rows_bounds_the_cache_and_changes_no_answer(cache, search, others):
    model, sampler = tiny("dream"), Sampler(cache=cache, block_length=4, **others)
    prompt, rows = Prompt.from_text(model, "q", EXAMPLES[:3]), 2 + 2 * bool(sampler.guidance)
    router = Router(model, prompt, 8, sampler=sampler, search=search, max_rows=rows)
    forward = with_cache(model.forward, rows, prompt.length + 8)  # as a user's engine would
    while not router.done:
        assert set(router.cache_rows) <= set(range(rows))
        inputs = router.input_ids, router.answer_positions, router.window, router.cache_rows
        router.advance(forward(*inputs))
    free = route(model, prompt, gen_length=8, sampler=sampler, search=search)
    assert_same(router.result(), free)
    assert search != "exhaustive" or router.result().forward_passes == free.forward_passes


@pytest.mark.slow
def test_the_cache_is_allocated_once_for_max_rows_rows():
    model = random_model(dataclasses.replace(TOY, layers=40), "cpu", torch.float32)
    prompt, sampler = random_prompt(100, 4), Sampler(cache="examples")
    peak = peak_bytes(lambda: route(model, prompt, [], 4, 2, sampler=sampler, max_rows=2), "cpu")
    assert 1 < peak / (2 * 40 * 2 * 100 * TOY.kv_width * 4) < 1.3


@caches
def test_a_loop_that_ignores_the_window_still_decodes_exactly(cache):
    model, prompt = tiny(), Prompt([5, 6], [[8, 9]])
    router = Router(model, prompt, 8, sampler=Sampler(cache=cache, block_length=4))
    while not router.done:
        router.advance(model.forward(router.input_ids, router.answer_positions))
    exact = route(model, prompt, gen_length=8, sampler=Sampler(block_length=4))
    assert [p.tokens for p in router.result().placements] == [p.tokens for p in exact.placements]


def test_with_nothing_around_the_query_the_nested_cache_is_the_block_cache(family):
    samplers = (Sampler(cache=cache, block_length=3) for cache in ("nested", "block"))
    assert_same(*(route(tiny(family), Prompt([5, 6, 7]), [], 10, sampler=s) for s in samplers))


def test_the_tokens_that_each_cache_computes_at_the_papers_shape():
    def computed(cache):
        prompt, sampler = Prompt([1] * 26, [[2] * 668]), Sampler(cache=cache, block_length=32)
        router = Router(Model(mask_id=0), prompt, 256, 128, sampler=sampler, positions=[1])
        while not router.done:
            yield (router.input_ids if router.window is None else router.window).numel()
            router.advance(torch.ones(*router.answer_positions.shape, 2))

    assert sum(computed("block")) == 9 * 950 + 120 * 32
    assert sum(computed("nested")) == 950 + 8 * (26 + 256) + 120 * 32


def test_a_forward_that_cannot_cache_is_refused_before_any_pass():
    model, passes = watched(tiny())
    with pytest.raises(ValueError, match="needs a forward that keeps keys and values"):
        route(model, "q", gen_length=4, sampler=Sampler(cache="block"))
    assert not passes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(cache="prefix"), "unknown cache 'prefix'"),
        (dict(cache="block", refresh_every=0), "refresh_every must be"),
        (dict(refresh_every=2), "needs a cache"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Sampler(**settings)
