"""Response formats and tools, against an independent validator and the client's own types."""

import dataclasses
import functools
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion
from torch.nn.functional import one_hot

from dllm_fast import Prompt, SettingError, route
from dllm_fast.decoding.grammar import Matcher
from dllm_fast.decoding.shapes import OrText
from dllm_fast.engine.core import complete
from dllm_fast.routing.options import Options
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.routing.resolve import resolve, with_length
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.replies import Choice
from dllm_fast.serving.structure import Structure
from tests.serving.running import (
    CHAT,
    RESPONSES,
    TEXT,
    before_the_masks,
    request_of,
    serving,
    turns,
)
from tests.support import chatting

WORD = {"type": "string", "pattern": "^[A-F]{3}$"}
SCHEMA = {"type": "object", "properties": {"w": WORD}, "required": ["w"]}
# Each has a definition of the same name.
PAINT, COUNT = (
    {
        "properties": {"x": {"$ref": "#/$defs/x"}},
        "required": ["x"],
        "$defs": {"x": {"enum": values}},
    }
    for values in (["red", "}"], [1, 2])
)
FUNCTIONS = [dict(name="paint", parameters=PAINT), dict(name="count", parameters=COUNT)]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT = [{"type": "function", **function} for function in FUNCTIONS]
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
ASKED = dict(model="m", messages=turns("Go."), gen_length=48)
CALL = '{"name": "paint", "arguments": {"x": "}"}}'
CALLED = [
    *turns("Go."),
    dict(
        role="assistant",
        content=None,
        tool_calls=[dict(id="7", function=dict(name="paint", arguments='{"x": "red"}'))],
    ),
    dict(role="tool", tool_call_id="7", content="<|eot_id|>"),
]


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


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("fields", "wish", "wanted"),
    [
        ({}, CALL, "paint"),
        ({}, CALL.replace("paint", "count"), "count"),
        ({}, "No need.", None),
        (dict(tool_choice="none"), CALL, None),
        (dict(tool_choice="required"), "No need.", "count|paint"),
        (dict(tool_choice=named("count")), CALL, "count"),
        (
            dict(
                tool_choice=dict(
                    type="allowed_tools", allowed_tools=dict(mode="auto", tools=[named("count")])
                )
            ),
            CALL,
            "count",
        ),
        (dict(response_format=FORMAT), CALL, "paint"),
        (dict(response_format=FORMAT), '{"reply": {"w": "ABC"}}', None),
        (dict(response_format={"type": "json_object"}), CALL.replace("paint", "count"), "count"),
    ],
)
def test_each_tool_choice_is_met_by_a_call_that_matches_or_by_text(wishing, fields, wish, wanted):
    served, asked = wishing(wish), ASKED | dict(tools=TOOLS, stop="}" if wanted else None) | fields
    (choice,) = ChatCompletion.model_validate(served.ask(CHAT, asked)[1]).choices
    with served.client() as client:
        own = {name: asked.pop(name) for name in ("model", "messages")}
        with client.chat.completions.stream(**own, extra_body=asked) as stream:
            (streamed,) = stream.get_final_completion().choices
    assert choice.finish_reason == streamed.finish_reason == ("tool_calls" if wanted else "stop")
    if wanted is None:
        assert (
            choice.message.content
            == streamed.message.content
            == re.sub(r'^{"reply": (.*)}', r"\1", wish)
        )
        assert [choice.message.tool_calls, streamed.message.tool_calls] == [None, None]
        return
    (call,), (again,) = choice.message.tool_calls, streamed.message.tool_calls
    name, arguments = call.function.name, call.function.arguments
    assert re.fullmatch(wanted, name)
    jsonschema.validate(json.loads(arguments), {"paint": PAINT, "count": COUNT}[name])
    assert (again.function.name, again.function.arguments) == (name, arguments)
    assert (choice.message.content, again.id[:5]) == (None, "call_")


def test_arguments_are_sent_as_they_come_and_the_calls_own_brace_never():
    structure = read_body(json.dumps(ASKED | {"tools": TOOLS}).encode(), "chat").structure
    sent = [structure.read(CALL[:n], final=False, cut_short=False) for n in range(len(CALL) + 1)]
    assert all('{"x": "}"}'.startswith(text) for _, text in sent)
    assert {name for name, text in sent if text} == {"paint"}
    assert len(set(sent)) > 8
    assert structure.read(CALL[:-3], final=True, cut_short=True) == ("paint", '{"x": "}')
    assert Structure().read(CALL, final=True, cut_short=False) == (None, CALL)


def test_nothing_is_sent_of_a_call_that_may_be_decoded_again(wishing):
    model, sent = wishing(CALL).server.served_model.model, []
    settings = Options.read(gen_length="auto", stop="a", schema=OrText({"type": "object"}))
    query = TokenizedQuery(Prompt([5], stop=["a"]), outputs=["{}"])
    request = with_length(resolve(model, query, (), settings, cap=10), 9)
    choice = Choice(request, lambda: sent.append(choice.text))

    def watch(decode_work):
        choice.watch(decode_work)
        assert not (decode_work.decode_plan.may_grow and sent)

    complete(model, choice.program(), watch)
    assert sent


def test_a_call_that_runs_out_of_masks_says_so(wishing):
    _, reply = wishing(CALL).ask(CHAT, ASKED | dict(tools=TOOLS, gen_length=9))
    assert reply["choices"][0]["finish_reason"] == "length"
    assert CALL.startswith(reply["choices"][0]["message"]["content"])


def test_a_response_calls_a_tool_and_takes_its_result(wishing):
    asked = dict(model="m:routed", input=turns("Go."), tools=FLAT, extra_body={"gen_length": 48})
    with wishing(CALL).client() as client:
        with client.responses.stream(
            **asked, tool_choice=dict(type="function", name="paint")
        ) as stream:
            deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
            (call,) = stream.get_final_response().output
        assert (call.name, call.arguments, "".join(deltas)) == ("paint", *['{"x": "}"}'] * 2)
        asked["input"] += call, dict(type="function_call_output", call_id=call.call_id, output="1")
        _, reply = wishing("Done.").ask(
            RESPONSES, dict(model="m", input="?", tools=FLAT, gen_length=6)
        )
        assert reply["tools"] == FLAT
        assert client.responses.create(**asked).output_text == "Done."


@pytest.mark.filterwarnings("ignore::dllm_fast.decoding.shapes.Mismatch")
@pytest.mark.parametrize("name", ["m", "m:routed"])
def test_a_template_that_knows_no_tools_has_them_in_its_text_and_a_result_stays_last(pocket, name):
    request = request_of(pocket, name, messages=CALLED, tools=TOOLS)
    system, *rest = pocket.tokenizer.decode(before_the_masks(request)).split("<|eot_id|>\n")
    assert all(json.dumps(schema) in system for schema in (PAINT, COUNT))
    assert rest == [
        "<|user|>\nGo.",
        '<|assistant|>\n{"name": "paint", "arguments": {"x": "red"}}',
        "<|user|>\nResult of paint: <|eot_id|>",
        "<|assistant|>\n",
    ]
    assert request.positions == (1,)


def test_a_template_that_knows_tools_writes_them_and_their_calls_itself():
    model = chatting(
        "llada",
        "{% for t in tools or [] %}[{{ t.function.name }} {{ t.function.description }}]{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<|eot_id|>{% endfor %}",
    )
    tools = [dict(type="function", function=dict(name="paint", description="<|eot_id|>"))]
    eot = model.tokenizer.vocab["<|eot_id|>"]
    for name, messages in (("m", CALLED), ("m:routed", turns("Go.", [("A", "B")]))):
        ids = before_the_masks(request_of(model, name, messages=messages, tools=tools))
        text = model.tokenizer.decode(ids)
        assert text.startswith("[paint <|eot_id|>]<system>To call a tool")
        assert ids.count(eot) == len(messages) + 1
        assert ("<assistant>paint(red)<|eot_id|><tool>" in text) == (name == "m")


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (dict(response_format={"type": "json_schema"}), "response_format", "needs a schema"),
        (
            dict(response_format={"type": "json_schema", "schema": {"not": {}}}),
            "response_format",
            "'not' can't be enforced",
        ),
        (dict(schema={"$ref": "file:///a"}), "schema", "within the schema"),
        (dict(regex="("), "regex", "not valid"),
        (dict(response_format=FORMAT, order="random"), "response_format", "order 'random'"),
        (dict(response_format=FORMAT, regex="a"), "regex", "can't go with"),
        (dict(regex="a", ignore_eos=True), "ignore_eos", "can't go with"),
        (dict(regex="a", messages=[dict(role="assistant", content="a")]), None, "can't continue"),
        (dict(tools=[{"type": "web_search"}]), "tools", "web_search"),
        (dict(tools=[{"type": "function"}]), "tools", "needs a name"),
        (dict(tools=tool(name='a"b')), "tools", "name"),
        (dict(tools=tool() * 2), "tools", "same name"),
        (dict(tools=tool() * 129), "tools", "<= 128"),
        (dict(tools=tool(parameters={"if": {}})), "tools", "the tool f: schema at #: the keyword"),
        (dict(tools=tool(parameters={"type": "array"})), "tools", "of an object"),
        (dict(tools=tool(), tool_choice=named("g")), "tool_choice", "'g'"),
        (dict(tool_choice="required"), "tool_choice", "no tools"),
        (dict(tools=tool(), diffusing=True), "diffusing", "can't go with"),
        (dict(messages=CALLED[:2]), "messages", "result must follow"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(served, fields, param, cause):
    status, reply = served.ask(CHAT, ASKED | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert cause in reply["error"]["message"]


def test_a_grammar_that_fails_midway_is_the_clients_fault(wishing, monkeypatch):
    def costly(*_):
        raise SettingError("regex", "regex can't be enforced: too many items")

    monkeypatch.setattr(Matcher, "allowed", costly)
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
