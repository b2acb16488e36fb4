"""The five scores and the early stop, against values worked out from the trace."""

import dataclasses

import numpy as np
import pytest
import torch

from dllm_fast import BestFirst, Model, Prompt, Race, Sampler, decode, route
from dllm_fast.declare import values_of
from dllm_fast.decoding import history
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.scores import SCORES
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decode_one
from dllm_fast.routing.resolve import resolve
from dllm_fast.search.replay import Replay
from tests.scripted import EXAMPLES, fixed
from tests.support import tiny


@pytest.mark.parametrize("score", SCORES)
def test_each_score_is_its_definition_and_selects(family, score):
    result = route(tiny(family), "3 + 4", EXAMPLES, 8, score=score, stop="e")
    for p in result.placements:
        when, own = np.array(p.unmask_step), p.trace[:, : p.answer_length]
        at_commit = p.trace[when, range(8)]
        wanted = {
            "average": p.trace.mean(),
            "decoded": at_commit.mean(),
            "answer": own.mean() if p.text else 0,
            "masked": np.mean([p.trace[t, when >= t].mean() for t in range(8)]),
            "least": at_commit.min(),
        }
        assert p.scores == pytest.approx(wanted, rel=1e-5)
    assert result.position == max(result.placements, key=lambda p: p.scores[score]).position


def test_a_confident_empty_answer_has_a_high_average_and_an_answer_score_of_0():
    def forward(ids, positions):  # the first placement is sure of EOS, the second fairly of a word
        sure, word = torch.tensor([[0, 0.99, 0.01], [0, 0.3, 0.7]]).log()
        return torch.where(positions[:, :1, None] == 1, sure, word).expand(-1, 3, -1)

    model, prompt = Model(mask_id=0, forward=forward, eos_ids=(1,)), Prompt([2], [[2]])
    empty, word = route(model, prompt, [], 3).placements
    assert (empty.scores["average"], empty.scores["answer"]) == pytest.approx((0.99, 0))
    assert (word.scores["average"], word.scores["answer"]) == pytest.approx((0.7, 0.7))


def test_best_first_refuses_a_score_that_can_recover():
    with pytest.raises(ValueError, match="best_first isn't exact for score 'answer'"):
        route(tiny(), "q", EXAMPLES, 4, score="answer", search="best_first")


def test_best_first_sums_each_step_once(monkeypatch):
    since, summed = history.History.since, []

    def counted(self, first, progress):
        summed.append(len(self.step_confidence) - first)
        return since(self, first, progress)

    monkeypatch.setattr(history.History, "since", counted)
    result = route(fixed(torch.eye(64)), Prompt([1], [[2]]), [], 64, search="best_first")
    assert sum(summed) <= 3 * result.forward_passes  # as they come, and twice for the result


def test_an_early_stop_scores_what_remains_at_its_last_pass():
    def forward(ids, positions):  # "2, EOS", left to right, and a little surer at each pass
        p = torch.tensor([0.9, 0.8, 0.7, 0.6]) + 0.02 * (ids != 0).sum(1, keepdim=True) - 0.02
        word = torch.where(torch.arange(4) == 1, 1 - p, p)
        return torch.stack([0 * p, 1 - word, word], -1).log()

    model = Model(mask_id=0, forward=forward, eos_ids=(1,))
    for threshold in (None, 1):
        sampler = Sampler(stop_early=True, threshold=threshold)
        p = decode(model, Prompt([2]), gen_length=4, sampler=sampler)
        assert (p.tokens, p.unmask_step) == ([2, 1, 0, 0], [0, 1, -1, -1])
        assert (p.finished, p.forward_passes, p.answer_length, len(p.trace)) == (True, 2, 1, 2)
        wanted = {
            "average": (0.75 + 4 * 0.77) / 5,
            "decoded": (0.9 + 0.82 + 0.72 + 0.62) / 4,
            "answer": (0.9 + 4 * 0.92) / 5,
            "masked": (0.75 + 3 * 0.72) / 4,
            "least": 0.82,
        }
        assert p.scores == pytest.approx(wanted)


@pytest.mark.parametrize(
    "others",
    [
        dict(block_length=2),
        dict(threshold=0.5, block_length=4),
        dict(cache="block", block_length=4),
    ],
    ids=str,
)
def test_an_early_stop_keeps_the_text_and_best_first_exact(family, others):
    model, sampler = tiny(family), Sampler(**others)
    settings = Options.read(gen_length=12, stop=list("aeiou"), sampler=sampler)
    full = decode_one(resolve(model, "3 + 4", EXAMPLES, settings)).placements
    settings = dataclasses.replace(settings, sampler=Sampler(stop_early=True, **others))
    stopped, histories = decode_one(resolve(model, "3 + 4", EXAMPLES, settings))
    assert [(p.text, p.answer_length) for p in stopped] == [(p.text, p.answer_length) for p in full]
    assert sum(p.forward_passes for p in stopped) < sum(p.forward_passes for p in full)
    for score, search in (("average", BestFirst()), ("masked", BestFirst()), ("answer", Race(0))):
        options = values_of(settings, Options) | dict(score=score, search=search)
        result = route(model, "3 + 4", EXAMPLES, **options)
        replay = Replay(histories, score)
        assert result.position == replay.run(search).position
        # A race that goes back to a dropped placement rebuilds its cache, which no replay counts.
        more = {p.forward_passes - replay.passes[p.position] for p in result.placements}
        assert more <= ({0, 1} if sampler.cache and search == Race(0) else {0})
        if search == BestFirst():
            assert (
                result.position
                == max(stopped, key=lambda p: (bool(p.text), p.scores[score])).position
            )


@pytest.mark.parametrize(
    ("stop", "text", "reached"),
    [
        (["b"], b"xab", True),
        (["b", "abc"], b"xab", False),  # "c" may come, and the text would end before the "a"
        (["b", "abc"], b"xabd", True),
        (["\ufffd"], "x\u4e16".encode()[:2], False),  # half a character
        (["ab"], b"xa", False),
    ],
)
def test_an_answer_ends_only_once_no_later_token_can_change_it(stop, text, reached):
    ending = Ending((), stop, lambda tokens: bytes(tokens).decode(errors="replace"))
    assert ending.reached(list(text)) == reached
