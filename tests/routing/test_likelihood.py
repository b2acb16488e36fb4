"""`log_likelihood`, against the definitions in float64."""

import dataclasses
import functools
import tracemalloc
from itertools import permutations
from statistics import fmean, stdev

import pytest
import torch

from dllm_fast import Model, Prompt, Sampler, decode, log_likelihood, route, route_many
from dllm_fast.engine.core import complete
from dllm_fast.routing.estimators import Candidate, Estimator, likelihoods
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import METHODS
from tests.scripted import fixed, watched
from tests.support import chatting, tiny

SHOTS = [("up", "yes"), ("down", "no")]


def reference(model, prompt, position, answer, method, guidance=0.0):
    """The chain rule, a pass a token. The bound is its mean over every order."""
    row = prompt.row(position, len(answer), model.mask_id)

    @functools.cache
    def given(known):
        ids = torch.tensor([row.ids, [model.mask_id] * len(row.ids)])
        for i in known:
            ids[:, row.answer[i]] = answer[i]
        cond, uncond = model.forward(ids, torch.tensor([row.answer] * 2)).double()
        logits = uncond + (1 + guidance) * (cond - uncond)
        return logits.log_softmax(-1)[range(len(answer)), answer].tolist()

    def along(order):
        return sum(given(frozenset(order[:n]))[i] for n, i in enumerate(order))

    places, order = range(len(answer)), []
    if method != "confident":
        return fmean(map(along, permutations(places) if method == "bound" else [places]))
    while left := [i for i in places if i not in order]:
        order.append(max(left, key=given(frozenset(order)).__getitem__))
    return along(order)


@pytest.mark.parametrize("guidance", [0, 1.5])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_its_definition_at_every_placement(family, method, guidance):
    model, answer = tiny(family), [70, 301, 95, 70]
    prompt = Prompt.from_text(model, "q", SHOTS)
    for position in range(3):
        found = log_likelihood(
            model, "q", answer, SHOTS, position, method=method, guidance=guidance
        )
        wanted = reference(model, prompt, position, answer, method, guidance)
        assert found == pytest.approx(wanted, abs=1e-4)


def test_text_has_the_tokens_that_a_decode_would_need(family):
    model = chatting(family)
    for chat, text in ((False, " the cat"), (True, "the cat")):
        ids = model.tokenizer.encode(text, add_special_tokens=False)
        prompt = Prompt.from_text(model, "q", SHOTS, chat=chat, instruction="Say.")
        found = log_likelihood(model, "q", "the cat", SHOTS, 1, chat=chat, instruction="Say.")
        assert found == log_likelihood(model, prompt, ids, position=1)
        assert found == log_likelihood(model, prompt, text, position=1)


def leaning(vocab=6):
    """A model of no weight, whose every prediction depends on every token of the row."""
    table = torch.randn(64, vocab, vocab, generator=torch.Generator().manual_seed(0))

    def forward(ids, positions):
        return table[range(ids.shape[1]), ids].sum(1, keepdim=True) + table[positions, 0]

    return Model(mask_id=0, forward=forward)


@pytest.mark.parametrize("samples", [1, 6])
def test_the_sampled_bound_is_unbiased(samples):
    model, prompt, answer = leaning(), Prompt([1]), [2, 5, 3, 1]
    draws = [log_likelihood(model, prompt, answer, samples=samples, seed=s) for s in range(200)]
    error = stdev(draws) / 200**0.5
    assert 0 < error < 0.5 / samples**0.5
    assert fmean(draws) == pytest.approx(
        reference(model, prompt, 0, answer, "bound"), abs=3 * error
    )


def test_the_bound_is_exact_once_samples_allow_and_computes_no_row_twice():
    for samples, exact in ((14, False), (15, True), (10**9, True)):
        model, passes = watched(leaning())
        values = {
            log_likelihood(model, Prompt([1]), [2, 5, 3, 1], samples=samples, seed=s)
            for s in (1, 2)
        }
        passes.clear()
        log_likelihood(model, Prompt([1]), [2, 5, 3, 1], samples=samples)
        rows = [tuple(row) for own in passes for row in own]
        assert (len(values) == 1) == (len(rows) == 15) == exact
        assert len(set(rows)) == len(rows)


def test_the_head_sees_only_what_is_scored():
    asked = []

    def forward(ids, positions):
        asked.append((ids.gather(1, positions).unique().tolist(), *positions.shape))
        return torch.zeros(*positions.shape, 4)

    log_likelihood(Model(mask_id=0, forward=forward), Prompt([1]), [1, 2, 3], method="chain")
    assert asked == [([0], 3, 1)]


@pytest.mark.parametrize("method", METHODS)
def test_the_batch_does_not_change_the_number(method):
    answers, prompt = [(70, 71, 72, 73), (70, 71, 90, 91), (70,), (80, 81)], Prompt([5, 6], [[7]])
    sampler, candidates = Sampler(seed=3, guidance=0.5), [Candidate(prompt, 1, x) for x in answers]
    estimator = Estimator.of(Options(sampler=sampler), method, samples=5)
    together = complete(tiny(), likelihoods(candidates, estimator, tiny())).values
    options = dict(method=method, samples=5, seed=3, guidance=0.5, max_rows=2)
    alone = [log_likelihood(tiny(), prompt, answer, **options) for answer in answers]
    assert together == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("guidance", [0, 2])
@pytest.mark.parametrize(("method", "samples"), [*((m, 128) for m in METHODS), ("bound", 2)])
def test_an_answer_is_greedy_if_a_decode_gives_it(method, samples, guidance):
    model, sampler = leaning(), Sampler(guidance=guidance)
    estimator = Estimator.of(Options(sampler=sampler), method, samples, greedy=True)
    for prompt in (Prompt([1, token]) for token in range(1, 6)):
        tokens = decode(model, prompt, gen_length=4, sampler=sampler).tokens
        near = [[*tokens[:i], tokens[i] % 5 + 1, *tokens[i + 1 :]] for i in range(4)]
        candidates = [Candidate(prompt, 0, tuple(ids)) for ids in (*near, tokens)]
        found = complete(model, likelihoods(candidates, estimator, model))
        assert found.greedy == [False] * 4 + [True]


def test_a_token_that_is_ruled_out_has_no_likelihood_under_guidance_either():
    model = fixed([[0, 0, -torch.inf]])
    assert log_likelihood(model, Prompt([1]), [2], guidance=1) == -torch.inf
    assert log_likelihood(model, Prompt([1]), [1], guidance=1) == pytest.approx(-0.693147)


def test_memory_follows_the_pass_and_not_the_samples():
    model = Model(mask_id=0, forward=lambda _, at: torch.zeros(*at.shape, 2))

    def peak(samples):
        tracemalloc.start()
        log_likelihood(model, Prompt([1] * 4000), [1] * 40, samples=samples)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    log_likelihood(model, Prompt([1]), [1])
    assert peak(200) < 20 * 8 * 4040  # bytes: a tenth of what its rows hold in all


def test_rows_that_ran_out_of_memory_count_once():
    model, calls = leaning(), []

    def forward(ids, positions):
        calls.append(len(ids))
        if len(calls) in (2, 3, 9):
            raise MemoryError
        return model.forward(ids, positions)

    tight, choices = dataclasses.replace(model, forward=forward), [2, 5, 3, 1]
    found = log_likelihood(tight, Prompt([1]), choices)
    assert found == pytest.approx(log_likelihood(model, Prompt([1]), choices))


@pytest.mark.parametrize("method", METHODS)
def test_choices_are_weighed_by_a_method_at_each_placement(method):
    choices, model = ["a", "a b", "a c", "cat"], tiny("dream")
    options = dict(choices=choices, weigh=method, sampler=Sampler(guidance=0.5))
    result = route(model, "q", SHOTS, **options)
    prompt = Prompt.from_text(model, "q", SHOTS)
    for p in result.placements:
        ids = (model.tokenizer.encode(" " + text, add_special_tokens=False) for text in choices)
        wanted = torch.tensor([reference(model, prompt, p.position, x, method, 0.5) for x in ids])
        found = torch.tensor([*p.probabilities.values()]).log()
        assert found == pytest.approx(wanted.log_softmax(0), abs=1e-3)
    assert result.winner == max(result.placements, key=lambda p: max(p.probabilities.values()))
    counted, passes = watched(model)
    (many,) = route_many(counted, ["q"], SHOTS, token_budget=100, **options)
    assert (many.position, many.forward_passes) == (result.position, sum(map(len, passes)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(answer=""), "the answer '' is empty"),
        (dict(answer=[]), "the answer is empty"),
        (dict(answer=4), "text or a list of token ids"),
        (dict(answer=[448]), "a token id of the answer must be an integer from 0 to 447"),
        (dict(answer=[tiny().mask_id]), "holds the mask"),
        (dict(answer=[5] * 5000), "the answer has 5,000 tokens"),
        (dict(method="contrast"), "unknown method"),
        (dict(samples=0), "samples must be"),
        (dict(guidance=-1), "guidance must be"),
        (dict(position=3), "with 2 examples, a position"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        log_likelihood(**dict(model=tiny(), query="q", answer="a", examples=SHOTS) | change)
