"""An empty answer loses to any other, however sure the model is of its padding."""

import dataclasses

import numpy as np
import pytest
import torch

from dllm_fast import Beam, Model, Prompt, Race, Sampler, route
from dllm_fast.evaluation import evaluate
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decode_one
from dllm_fast.routing.resolve import resolve
from dllm_fast.search import get_search
from dllm_fast.search.replay import Replay
from tests.scripted import EXAMPLES
from tests.support import tiny

EOS, WORD = 1, 2
PROMPT = Prompt([3], [[4]] * 4)  # the answer of placement p begins at index p + 1
SEARCHES = ["exhaustive", "best_first", Beam(1, 1 / 4), Beam(2, 1 / 2), Race(0.001)]


def predictions(tokens, sureness, vocab):
    chosen = torch.nn.functional.one_hot(torch.tensor(tokens), vocab) > 0
    return torch.where(chosen, sureness, (1 - sureness) / (vocab - 1)).log()


def model_with(answers):
    """Placement p says one word with probability answers[p], or says nothing, at 0.99 or more."""

    def forward(ids, positions):
        own = [(int(p), answers.get(int(p))) for p in positions[:, 0] - 1]
        return torch.stack(
            [predictions([WORD if x else EOS, *[EOS] * 3], x or 0.99 + p / 500, 8) for p, x in own]
        )

    return Model(mask_id=0, forward=forward, eos_ids=(EOS,))


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_the_surest_answer_with_a_text_wins_live_and_in_a_replay(search):
    model = model_with({0: 0.6, 1: 0.8})
    result = route(model, PROMPT, gen_length=4, search=search)
    assert result.position == 1
    assert result.winner.average_confidence == pytest.approx(0.8)
    assert result.placements[4].average_confidence == pytest.approx(0.998)

    histories = decode_one(resolve(model, PROMPT, (), Options(gen_length=4))).histories
    assert Replay(histories, "average").run(get_search(search)) == (1, result.forward_passes)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_among_only_empty_answers_the_surest_wins(search):
    assert route(model_with({}), PROMPT, gen_length=4, search=search).position == 4


def test_a_search_goes_back_to_no_placement_once_it_has_an_answer():
    result = route(model_with({2: 0.9995}), PROMPT, gen_length=4, search=Beam(1, 1 / 4))
    assert [placement.finished for placement in result.placements] == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "sampler", [Sampler(cache="block", block_length=2), Sampler(share_examples=True, guidance=1)]
)
def test_a_placement_that_was_dropped_gets_its_cache_back(sampler, family):
    model = dataclasses.replace(tiny(family), eos_ids=tuple(range(400)))  # nearly all end at once
    options = dict(gen_length=4, sampler=sampler)
    whole = route(model, "3 + 4", EXAMPLES, **options)
    searched = route(model, "3 + 4", EXAMPLES, search=Beam(1, 1 / 2), **options)
    assert not any(placement.text for placement in whole.placements)
    for ours, theirs in zip(searched.placements, whole.placements, strict=True):
        assert ours.tokens == theirs.tokens
        np.testing.assert_allclose(ours.trace, theirs.trace, rtol=1e-4)


def test_every_row_of_a_report_passes_over_an_empty_answer(tmp_path):
    plain = tiny()
    (seven,), eos = plain.tokenizer.encode("7", add_special_tokens=False), plain.eos_ids[0]

    def forward(ids, positions):
        is_last = (ids.shape[1] - positions[:, -1] < 6).tolist()
        said = [([eos, eos], 0.99) if last else ([seven, eos], 0.9) for last in is_last]
        return torch.stack([predictions(tokens, sureness, 448) for tokens, sureness in said])

    model = dataclasses.replace(plain, forward=forward)
    run = evaluate(model, data=[("3 + 4", "7")], examples=EXAMPLES[:1], gen_length=2, out=tmp_path)
    accuracy = run.summary()["accuracy"]
    assert (accuracy["Vanilla"], accuracy["Auto-ICL"], accuracy["Least confidence"]) == (0, 1, 1)
    assert run.histories(run.records[0])[1].flaw == "empty"
