"""Label sets."""

import dataclasses
import json
import math

import pytest
import tokenizers
import torch
import transformers

from dllm_fast import Model, Prompt, Sampler, decode, log_likelihood, route, route_many
from dllm_fast.evaluation import read_run
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from tests.scripted import EXAMPLES, watched
from tests.support import FIXTURES, jsonl, tiny

SHOTS = [("up", "yes"), ("down", "no")]


def joint(model, query, position, choice):
    """The log-probability of `choice` under as many masks as it has tokens, in float64."""
    ids = model.tokenizer.encode(" " + choice, add_special_tokens=False)
    row = Prompt.from_text(model, query, SHOTS).row(position, len(ids), model.mask_id)
    logits = model.forward(torch.tensor([row.ids]), torch.tensor([row.answer]))[0]
    return logits.double().log_softmax(-1)[range(len(ids)), ids].sum()


def test_one_token_labels_at_one_placement_cost_one_pass(family):
    model, passes = watched(tiny(family))
    placement = decode(model, "q", SHOTS, choices=["a", "the"])
    wanted = torch.stack([joint(tiny(family), "q", 2, c) for c in ("a", "the")]).softmax(0)
    assert (len(passes), placement.forward_passes, placement.finish_reason) == (1, 1, "choice")
    assert list(placement.probabilities.values()) == pytest.approx(wanted.tolist(), rel=1e-3)
    assert placement.text == ("a", "the")[wanted.argmax()]


def test_a_label_of_several_tokens_is_weighed_against_an_empty_query(family):
    model, choices = tiny(family), ["a", "a b", "a c", "sci/tech"]  # three share a first token
    result = route(model, "q", SHOTS, choices=choices, max_rows=2)
    lengths = torch.tensor([len(model.tokenizer.encode(" " + choice)) for choice in choices])
    for p in result.placements:
        asked, empty = (
            torch.stack([joint(model, query, p.position, c) for c in choices])
            for query in ("q", "")
        )
        wanted = (asked - empty + empty / lengths).softmax(0).tolist()
        assert [p.probabilities[c] for c in choices] == pytest.approx(wanted, abs=1e-3)
        assert p.probabilities[p.text] == p.average_confidence == max(p.probabilities.values())
    assert result.winner == max(result.placements, key=lambda p: p.average_confidence)


def test_length_does_not_pick_the_class():
    model = dataclasses.replace(tiny(), forward=lambda _, at: torch.zeros(*at.shape, 448))
    choices = ["a", "sci/tech", "a b"]  # to this model, each further token costs a factor of 448
    shares = route(model, "q", SHOTS, choices=choices).winner.probabilities
    assert list(shares.values()) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("weigh", ["contrast", "bound", "chain", "confident"])
@pytest.mark.parametrize("pair", [("a", "the"), ("a b", "a c"), ("7", "8"), ("7", "a b")])
def test_the_odds_of_two_choices_do_not_depend_on_the_others(pair, weigh):
    def log_odds(*others):
        shares = decode(tiny(), "q", SHOTS, choices=[*others, *pair], weigh=weigh).probabilities
        return math.log(shares[pair[0]] / shares[pair[1]])

    for others in (["in"], ["sci/tech"], ["1"], ["123", "a b c d"]):
        assert log_odds(*others) == pytest.approx(log_odds(), abs=1e-3)


def test_a_digit_and_a_word_each_have_their_own_space():
    tokenizer = tiny().tokenizer
    for choice in resolve(tiny(), "q", SHOTS, Options(choices=["7", "the"])).choice_tokens.each:
        written = f"Q: q\nA: {choice.text}"
        assert [*choice.prompt.query, *choice.ids] == tokenizer.encode(written)
        assert len(choice.ids) == 1


@pytest.mark.parametrize("choice", ["a", "sci/tech"])
def test_a_single_choice_is_certain(choice):
    result = route(tiny(), "q", SHOTS, choices=[choice])
    assert (result.text, result.winner.probabilities) == (choice, {choice: 1.0})


@pytest.mark.parametrize("token_budget", [1, None])
def test_queries_share_the_empty_querys_passes(token_budget):
    (model, passes), choices = watched(tiny()), ["a", "a b"]
    results = list(
        route_many(model, ["a", "b", "c"], SHOTS, choices=choices, token_budget=token_budget)
    )
    assert [result.forward_passes for result in results] == [9, 6, 6]
    assert sum(map(len, passes)) == 21
    assert (max(map(len, passes)) > 3) == (token_budget is None)  # more than one query's rows
    for query, result in zip("abc", results, strict=True):
        alone = route(tiny(), query, SHOTS, choices=choices)
        assert result.winner.probabilities == pytest.approx(alone.winner.probabilities, abs=1e-4)


def test_the_empty_querys_weights_belong_to_their_placements():
    queries = [{"input": "a", "settings": {"positions": [p]}} for p in (0, 2)]
    results = route_many(tiny(), queries, SHOTS, choices=["a", "a b"])
    for p, result in zip((0, 2), results, strict=True):
        alone = decode(tiny(), "a", SHOTS, p, choices=["a", "a b"])
        assert result.winner.probabilities == pytest.approx(alone.probabilities, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(choices="yes,no"), "list of one or more"),
        (dict(choices=[]), "list of one or more"),
        (dict(choices=["yes", " "]), "list of one or more"),
        (dict(choices=["yes", "yes"]), "the same tokens"),
        (dict(query=" \n"), "the query is empty"),
        (dict(weigh="mean"), "unknown weigh 'mean'"),
        (dict(choices=None, weigh="bound"), "so it needs choices"),
        (dict(search="beam"), "must be 'exhaustive'"),
        (dict(sampler=Sampler(cache="block")), "cache can't apply"),
        (dict(query=Prompt([1]), examples=[]), "need the query as text"),
    ],
)
def test_what_cannot_go_with_choices_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        route(**dict(model=tiny(), query="q", examples=EXAMPLES, choices=["a", "b"]) | change)


def test_the_choices_and_not_the_query_decide_the_space():
    queries, choices = ["hello there", "12345"], ["the", "and of it"]
    for query, result in zip(queries, route_many(tiny(), queries, choices=choices), strict=True):
        assert result.winner.probabilities == pytest.approx(
            route(tiny(), query, choices=choices).winner.probabilities
        )
        assert tiny().tokenizer.decode(result.winner.tokens) == " " + result.text


def sentencepiece():
    pieces = ["<unk>", "<mask>", "▁", "猫", "松", "是", "动物", "植物", "▁植物", "是动物"]
    scores = [(piece, -1.0) for piece in pieces]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=0))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")
    return Model(mask_id=1, tokenizer=tokenizer, forward=lambda _, at: torch.zeros(*at.shape, 10))


@pytest.mark.parametrize(
    ("template", "choice", "pieces"),
    [
        ("{input}是{output}", "植物", ["植物"]),
        ("{input}是{output}", "动物", ["动物"]),  # one piece would span it and the template
        ("{input}是 {output}", "植物", ["▁植物"]),
    ],
)
def test_a_choice_has_a_word_start_mark_only_after_a_space(template, choice, pieces):
    model, wording = sentencepiece(), dict(template=template, separator="")
    result = route(model, "松", [("猫", "动物")], choices=[choice, "猫"], weigh="chain", **wording)
    assert model.tokenizer.convert_ids_to_tokens(result.winner.tokens) == pieces
    assert log_likelihood(model, "松", choice, **wording) == pytest.approx(-2.302585)


def test_text_that_the_tokenizer_cannot_spell_is_named():
    with pytest.raises(ValueError, match="the choice '矿物' holds the unknown token"):
        route(sentencepiece(), "松", choices=["动物", "矿物"])
    with pytest.raises(ValueError, match="the answer '矿物' holds the unknown token"):
        log_likelihood(sentencepiece(), "松", "矿物")


def test_the_empty_query_has_nothing_of_the_real_one():
    model, passes = watched(tiny())
    decode(model, "Z", choices=["a", "a b"], template="{input}: {output} ({input})")
    texts = [model.tokenizer.decode(row) for own in passes for row in own]
    assert sorted(text.count("Z") for text in texts) == [0, 2, 2]


def test_a_run_keeps_its_way_of_weighing_and_an_older_one_its_own(cli, tmp_path):
    rows = jsonl(tmp_path / "rows.jsonl", [{"input": "q", "output": "a"}])
    flags = ["--model", FIXTURES / "tiny-llada", "--choices", "a,a b", "--weigh", "chain"]
    cli("eval", "custom", "--data", rows, "--shots", 0, "--out", tmp_path / "run", *flags)
    run = read_run(tmp_path / "run")
    wanted = route(tiny(), "q", choices=["a", "a b"], weigh="chain").winner.probabilities
    assert run.records[0]["placements"][0]["probabilities"] == pytest.approx(wanted, abs=1e-4)
    assert run.like()["weigh"] == "chain"

    (path,) = (tmp_path / "run").glob("*.json")
    manifest = json.loads(path.read_text())
    del manifest["settings"]["weigh"]
    path.write_text(json.dumps(manifest))
    older = route(tiny(), "q", **read_run(tmp_path / "run").like()).winner.probabilities
    assert older == route(tiny(), "q", choices=["a", "a b"], weigh="contrast").winner.probabilities
