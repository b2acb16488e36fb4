"""`route_many` gives each query the lone `route`'s result, in fewer passes."""

import dataclasses
import itertools
import math
import threading

import pytest
import torch

from dllm_fast import Prompt, Sampler, route, route_many
from dllm_fast.engine.core import MOST_QUERIES
from dllm_fast.models.forward.transformer import Transformer
from tests.scripted import EXAMPLES, fixed, watched
from tests.support import tiny

QUERIES = ["3 + 4", "Spell dog backwards, please.", "a", {"input": "7", "examples": EXAMPLES[:1]}]


def assert_as_alone(model, results, queries=QUERIES, **settings):
    for result, query in zip(results, queries, strict=True):
        own = query if isinstance(query, dict) else {"input": query, "examples": EXAMPLES[:2]}
        alone = route(model, own["input"], own["examples"], **settings)
        assert (result.position, result.text) == (alone.position, alone.text)
        for ours, theirs in zip(result.placements, alone.placements, strict=True):
            assert (ours.tokens, ours.unmask_step) == (theirs.tokens, theirs.unmask_step)
            assert ours.scores == pytest.approx(theirs.scores, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(search="best_first", max_rows=2, sampler=Sampler(cache="examples")),
        dict(sampler=Sampler(cache="block", block_length=3, threshold=0.5, guidance=1)),
        dict(sampler=Sampler(temperature=1, seed=2, stop_early=True), stop="e"),
        dict(choices=["yes", "no", "sci/tech"]),
    ],
    ids=["exact", "evicting", "block", "sampled", "choices"],
)
def test_each_result_equals_the_lone_routes(family, settings):
    results = route_many(tiny(family), iter(QUERIES), EXAMPLES[:2], 6, **settings)
    assert_as_alone(tiny(family), results, gen_length=6, **settings)


@pytest.mark.slow
def test_modernberts_rows_of_several_lengths_share_a_pass(modernbert):
    queries = ["Italy", "the far-away " * 25 + "Peru"]  # one is longer than the local window
    results = route_many(modernbert, queries, EXAMPLES[:2], 1, positions=[1])
    assert_as_alone(modernbert, results, queries, gen_length=1, positions=[1])


@pytest.fixture
def passes(monkeypatch):
    """The row lengths of each call of our transformer."""
    packed, seen = Transformer.packed, []

    def spy(net, batch, kv_cache=None):
        seen.append(sorted(batch.rows[3, :-1].tolist(), reverse=True))
        return packed(net, batch, kv_cache)

    monkeypatch.setattr(Transformer, "packed", spy)
    return seen


def test_rows_fill_the_budget_and_a_finished_query_makes_room(passes):
    prompts = [Prompt([1] * n) for n in (8, 3, 28, 3)]
    list(route_many(tiny(), prompts, gen_length=2, steps=1, token_budget=16))
    assert passes == [[10, 5], [10, 5], [30], [30], [5], [5]]


def test_a_users_own_forward_gets_rows_of_one_length():
    buffer = torch.empty(2, 3, 448)
    reusing = dataclasses.replace(
        tiny(), forward=lambda ids, at: buffer[: len(ids)].copy_(tiny().forward(ids, at))
    )
    model, seen = watched(reusing)
    prompts = [Prompt([1, 2]), Prompt([5]), Prompt([3, 4])]
    results = list(route_many(model, prompts, gen_length=3))
    assert [len(rows) for rows in seen] == [2, 1] * 4
    assert [r.winner.tokens for r in results] == [
        route(tiny(), p, [], 3).winner.tokens for p in prompts
    ]


def test_an_endless_source_is_read_only_so_far_ahead():
    source = (Prompt([n + 1]) for n in itertools.count())
    results = route_many(fixed(torch.eye(2)), source, gen_length=2, token_budget=10**9)
    assert next(results).winner.input_ids[0] == 1
    assert torch.is_grad_enabled()
    assert next(source).query == (MOST_QUERIES + 1,)


def test_a_bad_query_fails_alone():
    def forward(ids, positions):
        return tiny().forward(ids, positions) * torch.where(ids[:, :1, None] == 9, math.nan, 1)

    model = dataclasses.replace(tiny(), forward=forward)
    queries = [None, Prompt([1]), Prompt([999]), Prompt([9]), "z " * 5000, {"q": 1}, Prompt([2])]
    found = list(route_many(model, queries, gen_length=2))
    causes = ["must be text", None, "out of range", "NaN", "exceed the model's", "'input'", None]
    for outcome, query, cause in zip(found, queries, causes, strict=True):
        if cause is None:
            assert outcome.winner.tokens == route(tiny(), query, [], 2).winner.tokens
        else:
            assert isinstance(outcome, Exception)
            assert cause in str(outcome)


def test_a_source_that_fails_loses_no_earlier_query():
    def source():
        yield from "ab"
        raise OSError("the pipe broke")

    results = route_many(tiny(), source(), gen_length=2)
    assert [next(results).text for _ in "ab"] == [route(tiny(), q, [], 2).text for q in "ab"]
    with pytest.raises(OSError, match="pipe broke"):
        next(results)


@pytest.mark.parametrize("cache", [None, "examples"])
def test_running_out_of_memory_halves_the_batch_down_to_one_row(monkeypatch, cache):
    packed, new_kv_cache, failures = Transformer.packed, Transformer.new_kv_cache, []

    def cramped(work, size):
        def limited(net, *arguments):
            if size(*arguments) > 100:
                failures.append(1)
                raise torch.OutOfMemoryError("CUDA out of memory")
            return work(net, *arguments)

        return limited

    with monkeypatch.context() as patch:
        patch.setattr(Transformer, "packed", cramped(packed, lambda x, *_: x.tokens.shape[1]))
        patch.setattr(Transformer, "new_kv_cache", cramped(new_kv_cache, lambda capacity: capacity))
        queries, settings = [*QUERIES, "z " * 200], dict(gen_length=6, sampler=Sampler(cache=cache))
        *results, huge = route_many(tiny(), queries, EXAMPLES[:2], **settings)
    assert_as_alone(tiny(), results, **settings)
    assert isinstance(huge, MemoryError)
    assert "single row" in str(huge)
    assert "lower gen_length" in str(huge)
    assert len(failures) < 16  # it remembers what failed, and doesn't try that at every pass


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (dict(queries="Italy"), "list of queries"),
        (dict(token_budget=0), "token_budget"),
        (dict(steps=0), "steps"),
    ],
)
def test_bad_settings_raise_at_the_call(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        route_many(**dict(model=tiny(), queries=["q"]) | arguments)


def test_queries_that_other_caches_crowd_out_start_over(monkeypatch):
    packed, failures = Transformer.packed, []

    def cramped(net, batch, kv_cache=None):
        if kv_cache is not None and kv_cache.capacity > 300:
            failures.append(1)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return packed(net, batch, kv_cache)

    monkeypatch.setattr(Transformer, "packed", cramped)
    settings = dict(gen_length=3, sampler=Sampler(cache="examples"))
    assert_as_alone(tiny(), list(route_many(tiny(), QUERIES, EXAMPLES[:2], **settings)), **settings)
    assert failures


def test_a_failing_score_and_an_unknown_id_fail_one_query():
    queries = [Prompt([1]), Prompt([448]), Prompt([2])]
    found = route_many(tiny(), queries, gen_length=2, score=lambda p: 1 / (p.input_ids[0] - 1))
    first, second, third = found
    assert isinstance(first, ZeroDivisionError)
    assert "token id 448" in str(second)
    assert third.winner.finished


def test_a_query_may_bring_its_own_settings():
    own = dict(
        gen_length=5, sampler=Sampler(cache="block", block_length=2), template="{input}={output}"
    )
    queries = [{"input": "a", "settings": own}, "b", {"input": "c", "settings": {"gen_len": 1}}]
    first, second, third = route_many(tiny(), queries, EXAMPLES[:2], 3, instruction="Go")
    assert_as_alone(tiny(), [first], ["a"], **own, instruction="Go")
    assert_as_alone(tiny(), [second], ["b"], gen_length=3, instruction="Go")
    assert "takes no 'gen_len'; did you mean 'gen_length'?" in str(third)


def test_a_setting_beside_a_query_is_used():
    queries = [
        {"input": "a", "gen_length": 3, "temperature": 1, "id": 7, "stop": None},
        {"input": "a", "choices": ["yes", "no, sir"]},
        {"input": "a", "steps": 1, "settings": {"steps": 2}},
    ]
    first, second, third = route_many(tiny(), queries, EXAMPLES[:2], 2, sampler=Sampler(seed=3))
    assert_as_alone(tiny(), [first], ["a"], gen_length=3, sampler=Sampler(seed=3, temperature=1))
    assert_as_alone(tiny(), [second], ["a"], choices=["yes", "no, sir"])
    assert "gives steps in its settings too" in str(third)


@pytest.mark.parametrize("settings", [{"gen_length": 2}, {"choices": ["yes", "no"]}])
def test_a_key_that_the_template_names_is_a_column_and_no_setting(settings):
    example = {"instruction": "Add.", "input": "1 1", "output": "2"}
    queries = [{"instruction": "Negate.", "input": "3"}, {"instruction": "Greet.", "input": ""}]
    template = "{instruction} {input}\nA: {output}"
    results = route_many(tiny(), queries, [example], template=template, **settings)
    merged = [{"input": x, "examples": [("Add. 1 1", "2")]} for x in ("Negate. 3", "Greet. ")]
    for result, query in zip(results, merged, strict=True):
        alone = route(tiny(), query, template="{input}\nA: {output}", **settings)
        assert result.placements[0].input_ids == alone.placements[0].input_ids


def test_a_mappings_input_may_be_a_prompt_of_ids():
    prompt = Prompt([5], [[6, 7]])
    (result,) = route_many(tiny(), [{"input": prompt, "settings": {"gen_length": 3}}])
    assert result == route(tiny(), prompt, gen_length=3)


def test_an_empty_query_fails_alone():
    *empty, whole = route_many(tiny(), ["", {"input": " \n"}, "a"], gen_length=1)
    assert ["the query is empty" in str(error) for error in empty] == [True, True]
    assert whole.winner.finished


def test_the_source_is_read_on_the_callers_thread_and_may_itself_route():
    sampler, threads = Sampler(cache="examples"), set()

    def source():
        for query in QUERIES[:3]:
            threads.add(threading.current_thread())
            route(tiny(), "q", EXAMPLES, 2, sampler=sampler)  # while the others hold their ranges
            yield query

    results = route_many(tiny(), source(), EXAMPLES[:2], 4, sampler=sampler)
    assert_as_alone(tiny(), results, QUERIES[:3], gen_length=4, sampler=sampler)
    assert threads == {threading.current_thread()}
