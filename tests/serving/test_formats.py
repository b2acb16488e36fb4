"""Response formats, against an independent validator and the client's own types."""

import dataclasses
import functools
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
from torch.nn.functional import one_hot

from dllm_fast import Beam, SettingError, route
from dllm_fast.decoding.grammar import Matcher
from dllm_fast.engine.core import complete
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from dllm_fast.serving.replies import Choice
from tests import scripted
from tests.serving.running import (
    CHAT,
    RESPONSES,
    TEXT,
    request_of,
    serving,
    turns,
)

WORD = {"type": "string", "pattern": "^[A-F]{3}$"}
SCHEMA = {"type": "object", "properties": {"w": WORD}, "required": ["w"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
ASKED = dict(model="m", messages=turns("Go."), gen_length=48)


class Word(pydantic.BaseModel):
    letter: Literal["A", "B"]


@pytest.fixture(scope="module")
def wishing(pocket):
    """Given a text, a server whose model would like to go on with it, a letter at a time."""

    def rest(answer):
        begun = answer[: [*answer, pocket.mask_id].index(pocket.mask_id)]
        letters = wished[len(pocket.tokenizer.decode(begun)) :]
        return [*begun, *map(letter, letters), *[0] * len(answer)][: len(answer)]

    def forward(ids, positions):
        tokens = torch.tensor([*map(rest, ids.gather(1, positions).tolist())])
        return torch.linspace(30, 20, positions.shape[1])[:, None] * one_hot(tokens, 385)

    def wish(text):
        nonlocal wished
        wished = text
        return served

    wished, letter = "", functools.cache(lambda c: pocket.tokenizer.encode(c)[0])
    with serving(model=dataclasses.replace(pocket, forward=forward)) as served:
        yield wish


@pytest.mark.parametrize("name", ["m", "m:routed"])
def test_a_json_schema_gives_what_route_does_and_logs_no_turn(pocket, recwarn, name):
    shots, wording = [("AB", "secret")], dict(gen_length=16, chat=True, schema=SCHEMA)
    with serving(model=pocket) as served:
        asked = dict(model=name, messages=turns("CD", shots), gen_length=16, response_format=FORMAT)
        (choice,) = served.ask(CHAT, asked)[1]["choices"]
    assert not recwarn
    wanted = route(pocket, "CD", shots, positions=None if name != "m" else [-1], **wording)
    assert (choice["message"]["content"], choice["finish_reason"]) == (wanted.text, "stop")
    jsonschema.validate(json.loads(wanted.text), SCHEMA)


def test_the_clients_helpers_parse_a_reply_on_both_routes(client):
    chat = client.chat.completions.parse(
        model="m", messages=turns("A"), response_format=Word, max_tokens=20
    )
    response = client.responses.parse(model="m", input="A", text_format=Word, max_output_tokens=20)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert isinstance(response.output_parsed, Word)


def test_a_json_object_or_a_pattern_holds_whatever_the_model_would_write(wishing):
    _, reply = wishing("[}").ask(CHAT, ASKED | {"response_format": {"type": "json_object"}})
    assert reply["choices"][0]["message"]["content"] == "{}"
    for path, asked in ((CHAT, ASKED), (TEXT, dict(model="m", prompt="Go.", max_tokens=9))):
        _, chunks = wishing(" ab x").ask(path, asked | dict(regex=" [a-c]{2} ", stream=True))
        parts = [chunk["choices"][0] for chunk in chunks]
        assert (
            "".join(x["text"] if path == TEXT else x["delta"]["content"] for x in parts) == " ab "
        )


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (dict(response_format={"type": "json_schema"}), "response_format", "needs a schema"),
        (
            dict(response_format={"type": "json_schema", "schema": {"not": {}}}),
            "response_format",
            "schema allows no value",
        ),
        (dict(schema={"$ref": "file:///a"}), "schema", "nothing is fetched"),
        (dict(regex="("), "regex", "not valid"),
        (dict(response_format=FORMAT, order="random"), "response_format", "order 'random'"),
        (dict(response_format=FORMAT, regex="a"), "regex", "can't go with"),
        (dict(regex="a", ignore_eos=True), "ignore_eos", "can't go with"),
        (dict(regex="a", messages=[dict(role="assistant", content="a")]), None, "can't continue"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(served, fields, param, cause):
    status, reply = served.ask(CHAT, ASKED | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_fails_a_strict_schema_is_no_success(wishing, stream):
    served, schema = wishing("[1,1]"), {"type": "array", "uniqueItems": True}
    strict = dict(type="json_schema", name="s", schema=schema, strict=True)
    for fields in (dict(response_format=strict), dict(schema=schema)):
        status, reply = served.ask(CHAT, ASKED | fields | {"stream": stream})
        *chunks, last = reply if stream else [reply]
        assert (status, last["error"]["code"]) == (200 if stream else 422, "invalid_answer")
        assert "at $: [1, 1] has an item twice" in last["error"]["message"]
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    asked = dict(model="m", input="?", gen_length=8, text={"format": strict}, stream=stream)
    status, reply = served.ask(RESPONSES, asked)
    assert reply[-1]["type"] == "response.failed" if stream else status == 422


def test_an_answer_that_fails_a_schema_that_is_not_strict_says_why(wishing):
    lenient = dict(type="json_schema", json_schema=dict(schema={"uniqueItems": True}))
    (choice,) = wishing("[1,1]").ask(CHAT, ASKED | {"response_format": lenient})[1]["choices"]
    assert choice["message"]["content"] == "[1,1]"
    assert choice["parse_error"] == "at $: [1, 1] has an item twice"


def test_a_stream_sends_nothing_of_an_invalid_answer_that_a_search_leaves_again(pocket):
    """The beam keeps the placement that is sure of [1,1], and then goes back to the other."""

    def is_last(row):
        return "[5]" in row.partition("?")[0]

    wish = scripted.wishing(pocket, lambda row: ["[1,1,1,1,1]" if is_last(row) else "[2]"])

    def forward(ids, positions):
        logits = wish.forward(ids, positions)
        logits[[not is_last(pocket.tokenizer.decode(row)) for row in ids]] /= 3
        return logits

    model, sent = dataclasses.replace(wish, forward=forward), []
    settings = Options.read(gen_length=12, schema={"uniqueItems": True}, search=Beam(1, 1 / 4))
    choice = Choice(resolve(model, "?", [("A", "[5]")], settings), lambda: sent.append(choice.text))
    complete(model, choice.program(), choice.watch)
    assert (sent, choice.text) == (["["], "[2]")


def test_a_grammar_that_fails_midway_is_the_clients_fault(wishing, monkeypatch):
    def costly(*_):
        raise SettingError("regex", "regex can't be enforced: too many items")

    monkeypatch.setattr(Matcher, "substitutes", costly)
    status, reply = wishing("?").ask(CHAT, ASKED | {"regex": "[ab]"})
    assert (status, "too many items" in reply["error"]["message"]) == (400, True)


def test_a_json_object_keeps_the_flags_schema_if_that_is_an_objects(pocket):
    asked = dict(messages=turns("?"), response_format={"type": "json_object"})
    for flag, wanted in ((SCHEMA, SCHEMA), (WORD, {"type": "object"})):
        assert request_of(pocket, defaults={"schema": flag}, **asked).grammar.shape.given == wanted


def test_a_formats_description_joins_the_instruction(pocket):
    described = dict(type="json_schema", json_schema=dict(schema=SCHEMA, description="A word."))
    request = request_of(pocket, messages=turns("?", (), "Go."), response_format=described)
    assert request.instruction == "Go.\n\nA word."


def test_a_format_replaces_the_flags_that_cannot_go_with_it(pocket):
    flags = dict(choices=["A", "B"], weigh="chain"), dict(regex="a")
    for defaults in flags:
        request = request_of(pocket, defaults=defaults, messages=turns("?"), response_format=FORMAT)
        assert request.grammar.shape.given == SCHEMA
    for fields in (
        dict(prompt="?", ignore_eos=True),
        dict(messages=[*turns("?", [("A", "B")])[:2]]),
    ):
        assert request_of(pocket, defaults=flags[1], **fields).grammar is None
    assert request_of(pocket, defaults=flags[1], prompt="?", choices=["A", "B"]).choices
