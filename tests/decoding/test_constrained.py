"""Answers under a schema or a pattern, judged by `jsonschema`, `re` and the free decode."""

import dataclasses
import json
import pickle
import random
import re
import threading

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from scipy.stats import chisquare

import dllm_fast
from dllm_fast import Engine, Prompt, Router, Sampler, decode, route, route_many
from dllm_fast.decoding import grammar
from dllm_fast.engine.core import complete
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decoding
from dllm_fast.routing.resolve import resolve
from dllm_fast.search import SEARCHES
from dllm_fast.search.replay import Replay
from tests.scripted import EXAMPLES, fixed, saying, watched
from tests.support import chatting, tiny
from tests.tokenizers import model_of

pytestmark = pytest.mark.filterwarnings("ignore::dllm_fast.decoding.shapes.Mismatch")

BARE = dict(template="{input}\n{output}")  # after which an answer brings no space


def ids(text, model=None):
    return (model or tiny()).tokenizer.encode(text, add_special_tokens=False)


def reciting(text, length=24):
    """Predicts `text`, and then the end."""
    return saying(tiny(), [*ids(text), *tiny().eos_ids[:1] * length][:length])


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def draw_schema(rng, depth=2):
    leaves = [
        {"type": "boolean"},
        {"type": "integer", "minimum": rng.randint(-50, 0), "maximum": rng.randint(0, 500)},
        {"type": "integer", "minimum": 1, "exclusiveMaximum": 99, "multipleOf": 7},
        {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 3)},
        {"type": "string", "pattern": "^[a-fé]{2}$"},
        {"type": "string", "format": "ipv4"},
        {"enum": ['a "b"', "\n\nQ:", None, 2.5, [1]]},
        {"$ref": "#/$defs/small"},
    ]
    if not depth or rng.random() < 0.25:
        return rng.choice(leaves)
    a, b = draw_schema(rng, depth - 1), draw_schema(rng, depth - 1)
    return rng.choice(
        [
            record(a=a, é=b),
            record(a=a) | {"properties": {"b": b, "a": a}},
            {"type": "array", "items": a, "minItems": 1, "maxItems": 2},
            {"type": "array", "prefixItems": [a, b], "items": False, "minItems": 2},
            {"anyOf": [a, b]},
        ]
    )


def draw_pattern(rng):
    atoms = [r"\d", r"\w", r"\W", r"\s", r"\S", ".", "[^a-y]", "(ab|c)", "é", " ", "/", r"[\w&&[-]"]
    return "".join(rng.choice(atoms) + rng.choice(["", "?", "{2}", "{,2}"]) for _ in range(3))


def draw_settings(rng):
    def maybe(*values):
        return rng.choice([None, *values])

    cache = maybe("examples", "block", "nested")
    sampler = Sampler(
        block_length=maybe(4, 7),
        threshold=maybe(0.01, 0.5),
        temperature=rng.choice([0, 0, 1.5]),
        top_k=maybe(None, 20),
        top_p=maybe(None, 0.8),
        guidance=rng.choice([0, 0, 1.0]),
        cache=cache,
        share_examples=cache in ("examples", "nested") and rng.random() < 0.5,
        seed=rng.randrange(99),
    )
    length = rng.choice([8, 40])
    return dict(
        sampler=sampler,
        gen_length=length,
        steps=None if sampler.threshold else maybe(length // 2),
        positions=rng.sample(range(3), 2),
        search=rng.choice(list(SEARCHES)),
        max_rows=maybe(2),
        chat=rng.random() < 0.3,
        stop=maybe("a", '"'),
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of re, about the && in a class
def test_every_answer_that_ends_matches(family):
    rng, model, ended = random.Random(family), tiny(family), 0
    for case in range(24):
        settings = draw_settings(rng)
        model = chatting("llada") if settings["chat"] else tiny(family)
        if case % 2:
            settings["regex"] = draw_pattern(rng)
        else:
            settings["schema"] = draw_schema(rng) | {"$defs": {"small": {"enum": [0, "x"]}}}
        result = route(model, "7 + 5", EXAMPLES[:2], **settings)
        finished = [p for p in result.placements if p.finished]
        for p in finished:
            assert not set(p.tokens[: p.answer_length]) & set(model.tokenizer.all_special_ids)
            committed = [step for step in p.unmask_step if step >= 0]
            assert committed == sorted(committed) == p.unmask_step[: len(committed)]
            if p.finish_reason == "length":
                assert (p.parsed, p.answer_length) == (None, settings["gen_length"])
            elif case % 2:
                assert re.fullmatch(settings["regex"], p.text), settings
            else:
                assert p.parsed == json.loads(p.text)
                checker = jsonschema.FormatChecker()
                jsonschema.validate(p.parsed, settings["schema"], format_checker=checker)
        reasons = {p.finish_reason for p in finished} - {"length"}
        assert (result.winner.finish_reason != "length") == bool(reasons)
        ended += bool(reasons)
    assert 14 <= ended < 24


@pytest.mark.parametrize(
    ("steps", "sampler"),
    [
        (12, {}),
        (5, dict(temperature=0.7, top_k=30, seed=3)),
        (12, dict(temperature=0.5, seed=1, guidance=1.0, block_length=4, cache="nested")),
    ],
)
def test_a_constraint_that_is_already_met_changes_no_token(family, steps, sampler):
    """The random weights spell broken characters, so here the head has only whole ones."""
    net = tiny(family).forward
    spelled = map(tiny(family).tokenizer.decode, range(400))
    bias = torch.full((net.shape.vocab,), -1e4)
    bias[[i for i, text in enumerate(spelled) if text.isascii()]] = 0
    model = dataclasses.replace(tiny(family), forward=None)
    prompt = Prompt.from_text(model, "7 + 5", EXAMPLES[:2])

    def placements(**settings):
        sampled = Sampler(order="left", **sampler)
        router = Router(model, prompt, 12, steps, sampler=sampled, **settings)
        while not router.done:
            router.advance(net(router.input_ids, router.answer_positions) + bias)
        return router.result().placements

    for free, held in zip(placements(), placements(regex="(?s).*"), strict=True):
        assert held.tokens == free.tokens
        assert held.forward_passes == free.forward_passes
        assert {row.tobytes() for row in held.trace} == {row.tobytes() for row in free.trace}


@pytest.mark.parametrize(("top_k", "allowed"), [(None, "abcd"), (5, "abc"), (1, "a")])
def test_draws_follow_the_softmax_over_the_allowed_tokens(top_k, allowed):
    """Half of the mass is refused, so both draws count. A filter keeps x and y first."""
    logits, scores = torch.full((1, 448), -30.0), dict(x=2, y=1.9, a=1.8, b=1.2, c=0.5, d=0)
    for letter, score in scores.items():
        logits[0, ids(letter)] = score * 0.8
    model = dataclasses.replace(tiny(), forward=fixed(logits).forward)
    prompt = Prompt(ids("\n"), [[i] for i in range(24)])  # each placement draws by itself
    texts = [
        p.text
        for seed in range(12 if len(allowed) > 1 else 1)
        for sampler in [Sampler(temperature=0.8, top_k=top_k, seed=seed)]
        for p in route(model, prompt, gen_length=1, regex="[a-d]", sampler=sampler).placements
    ]
    assert set(texts) == set(allowed)
    if len(allowed) > 1:
        shares = np.exp([scores[letter] for letter in allowed])
        seen = [texts.count(letter) for letter in allowed]
        assert chisquare(seen, len(texts) * shares / shares.sum()).pvalue > 0.01


def test_a_second_draw_is_independent_of_the_refused_one():
    """a has half of the mass and is refused, so b and c must each come half of the time.

    The random numbers that draw a are those below 1/2. Used again among b and c, all of them would
    give b, which would then come three times in four.
    """
    logits, masses = torch.full((1, 448), -30.0), dict(a=0.5, b=0.25, c=0.25)
    assert ids("a") < ids("b") < ids("c")
    for letter, mass in masses.items():
        logits[0, ids(letter)] = np.log(mass)
    model = dataclasses.replace(tiny(), forward=fixed(logits).forward)
    prompt = Prompt(ids("\n"), [[i] for i in range(49)])  # each placement draws by itself
    texts = [
        placement.text
        for seed in range(40)
        for sampler in [Sampler(temperature=1.0, seed=seed)]
        for placement in route(
            model, prompt, gen_length=1, regex="[bc]", sampler=sampler
        ).placements
    ]
    assert chisquare([texts.count("b"), texts.count("c")], [1000, 1000]).pvalue > 0.001


def test_forced_tokens_take_no_pass():
    schema = record(first={"type": "boolean"}, second={"type": "boolean"})
    model, passes = watched(reciting('{"first": true, "second": false}', 40))
    examples = [("p", '{"first": false, "second": true}')]  # which show the spacing
    answer = decode(model, "q", examples, gen_length=40, schema=schema, **BARE)
    assert (answer.parsed, answer.finish_reason) == ({"first": True, "second": False}, "eos")
    assert len(passes) == answer.forward_passes <= 4  # a space may join the letter after it
    assert model.tokenizer.decode(passes[0][0]).count('q\n{"first":') == 1


@pytest.mark.parametrize("score", ["average", None])
@pytest.mark.parametrize("text", ["x", "so it is", "e\u0301 <|endoftext|><|mdm_mask|>", " a\n"])
def test_an_answer_that_is_all_forced_is_spelled_in_plain_tokens(text, score):
    """This tokenizer would join the accent to its letter, and read the special tokens as such."""
    for wording in (BARE, {}):
        answer = decode(tiny(), "q", gen_length=40, regex=re.escape(text), score=score, **wording)
        assert (answer.text, answer.finish_reason) == (text, "eos")
        assert max(answer.tokens[: answer.answer_length]) < 400


def test_a_threshold_takes_the_sure_tokens_that_stand_in_a_row():
    """The third is unsure, and the mask leads the fifth."""
    logits = 20.0 * torch.nn.functional.one_hot(torch.tensor(ids("123456")), 448)
    logits[2] /= 4
    logits[4, tiny().mask_id] = 30
    model = dataclasses.replace(tiny(), forward=fixed(logits).forward)
    for more in ({}, {"top_k": 400}):
        sampler = Sampler(threshold=0.9, **more)
        answer = decode(model, "q", gen_length=6, regex=r"\d{6}", sampler=sampler)
        assert (answer.text, answer.unmask_step) == ("123456", [0, 0, 1, 1, 2, 2])
        assert answer.finish_reason == "eos"  # though no position is left for an end token


def test_proposals_after_a_refused_one_wait_for_the_next_pass():
    answer = decode(reciting("1x3456", 6), "q", gen_length=6, steps=1, regex="[0-9]{6}", **BARE)
    assert (answer.text, answer.unmask_step) == ("103456", [0, 1, 2, 2, 2, 2])


@pytest.mark.parametrize(
    ("said", "settings", "text", "reason"),
    [
        (" 42\n\nQ: 1", dict(regex="[0-9]+"), "42", "stop"),
        (" 42", dict(regex="[0-9]{3}"), "420", "eos"),
        ('"a;b"', dict(schema={"type": "string"}, stop=";"), '"a;b"', "eos"),
        ("1.5.", dict(regex=r"[0-9](\.[0-9]+)?", stop="."), "1.5", "stop"),
        ("1" * 24, dict(schema={"type": "integer"}), "1" * 24, "length"),
    ],
)
def test_an_answer_ends_only_where_it_matches(said, settings, text, reason):
    answer = decode(reciting(said), "q", gen_length=24, **settings)
    assert (answer.text, answer.finish_reason) == (text, reason)
    assert answer.parsed == (json.loads(text) if text[0] in '{"' else None)


def rambling_where_last(ids_in, positions):
    """With the query last it is sure of digits without end; elsewhere, less sure of 7 and EOS."""
    logits = torch.zeros(*positions.shape, 448)
    for row, at in zip(logits, positions, strict=True):
        if at[0] > 8:
            row[:, ids("1")] = 30
        else:
            row[0, ids("7")], row[1:, tiny().eos_ids[0]] = 5, 5
    return logits


@pytest.mark.parametrize(
    "settings",
    [{}, {"search": "best_first"}, {"vote": "text"}, {"score": lambda p: len(p.text)}],
    ids=lambda how: next(iter(how), "default"),
)
def test_an_answer_that_is_cut_off_never_wins_over_one_that_ended(settings):
    model = dataclasses.replace(tiny(), forward=rambling_where_last)
    prompt = Prompt(ids("\n"), [[1] * 20])
    result = route(model, prompt, gen_length=4, schema={"type": "integer"}, **settings)
    ended, cut = result.placements
    assert cut.average_confidence > ended.average_confidence
    assert (result.position, result.parsed, cut.parsed, cut.finish_reason) == (0, 7, None, "length")
    assert "parsed" not in cut.to_dict()


@pytest.mark.parametrize("search", SEARCHES)
def test_a_replay_picks_and_spends_as_the_live_search(search):
    def decodes(search):
        settings = Options.read(gen_length=6, regex="[a-m]{2,9}", search=search)
        return complete(tiny(), decoding(resolve(tiny(), "7 + 5", EXAMPLES, settings)))

    histories = decodes("exhaustive").histories
    assert {history.flaw for history in histories.values()} == {None, "cut_off"}
    live = route(tiny(), "7 + 5", EXAMPLES, 6, regex="[a-m]{2,9}", search=search)
    outcome = Replay(histories, "average").run(SEARCHES[search]())
    assert outcome == (live.position, live.forward_passes)


@pytest.mark.parametrize("settings", [{"gen_length": "auto"}, {"fast": True}], ids=str)
def test_an_automatic_length_grows_until_the_value_fits(settings):
    result = route(tiny(), "7 + 5", EXAMPLES[:1], regex="[0-9]{14}", **settings)
    assert re.fullmatch("[0-9]{14}", result.text)
    assert result.gen_length >= 14


@pytest.mark.parametrize("cache", ["examples", "block", "nested"])
def test_a_row_that_lost_its_cache_gets_the_same_one_back(cache):
    schema = record(name={"type": "string", "maxLength": 4}, sure={"type": "boolean"})
    settings = dict(schema=schema, sampler=Sampler(cache=cache, block_length=12), **BARE)
    settings |= dict(gen_length=40, search="best_first")
    roomy, tight = (route(tiny(), "q", EXAMPLES[:2], max_rows=n, **settings) for n in (None, 1))
    assert tight.forward_passes > roomy.forward_passes
    for a, b in zip(roomy.placements, tight.placements, strict=True):
        assert a.tokens == b.tokens
        np.testing.assert_allclose(a.trace, b.trace, atol=1e-5)


def test_constrained_and_free_queries_share_passes_and_keep_their_answers(monkeypatch):
    owns = [
        {"regex": "[a-z]{4}"},
        {},
        {"schema": record(a={"type": "null"})},
        {"regex": "[0-9]{3}"},
    ]
    alone = [route(tiny(), "q", EXAMPLES[:1], 12, **own).placements for own in owns]
    net, sizes = tiny().forward, []
    packed = type(net).packed
    monkeypatch.setattr(
        type(net), "packed", lambda *xs: (out := packed(*xs), sizes.append(len(out)))[0]
    )
    queries = [{"input": "q", "settings": own} for own in owns]
    together = [result.placements for result in route_many(tiny(), queries, EXAMPLES[:1], 12)]
    assert sizes[0] == 4 * 2 * 12
    for ours, theirs in zip(together, alone, strict=True):
        assert [p.tokens for p in ours] == [p.tokens for p in theirs]


def test_a_grammar_compiles_once_and_on_the_callers_thread(monkeypatch):
    threads, build = [], grammar._matcher
    monkeypatch.setattr(
        grammar, "_matcher", lambda *xs: threads.append(threading.current_thread()) or build(*xs)
    )
    with Engine(tiny()) as engine:
        first = engine.submit("q", EXAMPLES[:1], "auto", regex="[1-8]{9}")
        compiled = len(threads)
        second = engine.submit("r", EXAMPLES[:1], "auto", regex="[1-8]{9}")
        assert len(threads) == compiled > 0
        assert re.fullmatch("[1-8]{18}", first.result().text + second.result().text)
    assert set(threads) == {threading.current_thread()}


def test_a_pattern_that_needs_a_letter_which_the_tokenizer_lacks_fails_in_our_words():
    with pytest.raises(ValueError, match=r"^regex can't be enforced: .* no token matches$"):
        decode(model_of("unigram"), "q", gen_length=8, regex="[ab]ö")


def test_a_pass_forces_a_bounded_number_of_bytes():
    schema = {"const": "ab" * 20_000}
    answer = decode(tiny(), "q", gen_length=8, schema=schema, **BARE)
    assert (answer.finish_reason, answer.text[:5]) == ("length", '"abab')
    request = resolve(tiny(), "q", (), Options.read(schema=schema, gen_length=8, **BARE))
    list((matcher := grammar.Matcher(request.grammar)).force(most=4096))
    assert 1000 < len(matcher.text) <= grammar.MOST_FORCED
    steps = [len([*grammar.Matcher(request.grammar).force(most)]) for most in (0, 2)]
    assert steps[0] == 0 < steps[1] <= 32  # little more is walked than the masks have room for


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)
    tame: bool


def test_a_pydantic_model_gives_its_instance():
    result = route(reciting(' {"legs": 4, "tame": true}', 32), "q", gen_length=32, schema=Pet)
    assert result.parsed == pickle.loads(pickle.dumps(result)).parsed == Pet(legs=4, tame=True)
    assert json.loads(json.dumps(result.to_dict()))["parsed"] == {"legs": 4, "tame": True}


def test_logits_that_allow_nothing_or_hold_nan():
    logits = torch.full((2, 448), -torch.inf)
    logits[:, 447] = 0  # a row of the head that the tokenizer has no token for
    model = dataclasses.replace(tiny(), forward=fixed(logits).forward)
    assert re.fullmatch("[a-c]", decode(model, "q", gen_length=2, regex="[a-c]", **BARE).text)
    model = dataclasses.replace(tiny(), forward=fixed(logits * 0).forward)
    with pytest.raises(ValueError, match="logits hold NaN"):
        decode(model, "q", gen_length=2, regex="[a-c]")


def test_the_pocket_model_keeps_its_answer_under_a_pattern():
    examples = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    cipher = dict(instruction="Replace each letter as the examples do.", chat=True, gen_length=12)
    result = route(dllm_fast.load("pocket"), "BADCAFED", examples, regex="[A-F]{8}", **cipher)
    assert result.text == "FDEADCBE"


@pytest.mark.parametrize("kind", ["byte-level", "gpt2", "sentencepiece", "unigram"])
def test_each_kind_of_tokenizer_spells_the_text_that_was_matched(kind):
    model, examples = model_of(kind), [("p", '{"the cat": "is"}')]
    for wording in (BARE, {}):
        schema = {"const": {"the cat": "is"}}
        answer = decode(model, "q", examples, gen_length=40, schema=schema, **wording)
        assert answer.text == model.tokenizer.decode(answer.tokens[: answer.answer_length]).strip()
        assert answer.parsed == {"the cat": "is"}
        assert answer.forward_passes <= 2
