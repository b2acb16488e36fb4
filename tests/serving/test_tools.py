"""Tool calls as models write them, under the schemas that programs generate."""

import dataclasses
import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from dllm_fast import Prompt
from dllm_fast.decoding import grammar
from dllm_fast.decoding.schemas.tool_calls import CallFinder
from dllm_fast.engine.core import complete
from dllm_fast.routing.options import Options
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.routing.resolve import resolve, with_length
from dllm_fast.serving import trial
from dllm_fast.serving.replies import Choice
from dllm_fast.serving.tool_shapes import OfferedTool, calls_shape
from tests import scripted
from tests.serving.running import CHAT, RESPONSES, before_the_masks, request_of, serving, turns
from tests.support import chatting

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
FORMAT = {"type": "json_schema", "schema": {"properties": {"w": {"type": "string"}}}}
ASKED = dict(model="m", messages=turns("Go."), gen_length=80)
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


@pytest.fixture(scope="module")
def wishing(pocket):
    """Given texts, a server whose model would like to write the first of them that it may."""

    def wish(*texts):
        wished[:] = texts
        return served

    wished = []
    with serving("--order=left", model=scripted.wishing(pocket, lambda _: wished)) as served:
        yield wish


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


def reply_of(served, **fields):
    """The content, the calls and the finish reason, in which a stream must equal a plain reply."""
    asked = ASKED | {"tools": TOOLS} | fields
    status, reply = served.ask(CHAT, asked)
    assert status == 200, reply
    with served.client() as client:
        own = {name: asked.pop(name) for name in ("model", "messages")}
        with client.chat.completions.stream(**own, extra_body=asked) as stream:
            both = ChatCompletion.model_validate(reply), stream.get_final_completion()
    plain, streamed = (
        (
            choice.message.content,
            [(x.function.name, x.function.arguments) for x in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for completion in both
        for choice in completion.choices
    )
    assert plain == streamed
    return plain


# Each reply, and the content that is left beside its call.
WRITTEN = {
    CALL: None,
    f"<tool_call>\n{CALL}\n</tool_call>": None,
    f"```json\n{CALL}\n```": None,
    f"[{CALL}]": None,
    f"I will {{look}}.\n{CALL}": "I will {look}.",
    f'{{"name": "Al"}} {{"name": "{CALL}': '{"name": "Al"} {"name": "',
    f"Né. <tool_call>{CALL}": "Né.",
    CALL.replace("arguments", "parameters"): None,
    '{"type": "function", ' + CALL[1:].replace("arguments", "parameters"): None,
    f'{{"type": "function", "function": {CALL}': None,
    json.dumps(json.loads(CALL), indent=1): None,
    'So: {"arguments": {"x": "}"}, "name": "paint"}': "So:",
    'So: {"parameters": {"x": "}"}, "name": "paint"}': "So:",
}
NO_CALLS = [
    '{"high": "06:10"}',
    '{"type": "function", "name": "other", "parameters": {}}',
    CALL.replace("paint", "painter"),
    '```json\n{"name": "paint", "age": 3}\n```',
    '{"arguments": {}, "name": "other"}',
    "A <tool_call> tag, or a [",
    'It ends with {"name": "',
]


@pytest.mark.parametrize("wish", WRITTEN, ids=range(len(WRITTEN)))
def test_a_call_is_recognised_as_models_write_it(wishing, wish):
    content, ((name, arguments),), reason = reply_of(wishing(wish))
    assert (content, reason) == (WRITTEN[wish], "tool_calls")
    assert (name, json.loads(arguments)) == ("paint", {"x": "}"})


def test_a_tools_name_alone_is_a_call_with_no_arguments(wishing):
    assert reply_of(wishing('<tool_call>{"name": "paint"}')) == (
        None,
        [("paint", "{}")],
        "tool_calls",
    )


@pytest.mark.parametrize("wish", NO_CALLS, ids=range(len(NO_CALLS)))
def test_json_that_calls_no_offered_tool_is_content(wishing, wish):
    assert reply_of(wishing(wish, CALL)) == (wish, [], "stop")


def test_whatever_a_stream_has_sent_begins_the_reply_wherever_the_text_is_cut():
    finder = CallFinder(["paint", "count"])
    for wish in [*WRITTEN, *NO_CALLS]:
        text = re.sub(r"(?<=}})(\n</tool_call>|\n```|])", "", wish) if wish in WRITTEN else wish
        whole = finder.parts(text)
        for n in range(len(text) + 1):
            sent = finder.parts(text[:n], final=False)
            for end in (whole, finder.parts(text[:n].strip(), cut_short=True)):
                assert end.content.startswith(sent.content), text[:n]
                assert end.arguments.startswith(sent.arguments), text[:n]
                assert sent.tool in (None, end.tool)
    assert len({finder.parts(CALL[:n], final=False) for n in range(len(CALL))}) > 8
    assert finder.parts(CALL[:-3], cut_short=True) == ("", "paint", '{"x": "}')


def test_the_grammar_holds_a_call_that_follows_a_sentence(wishing):
    wishes = ["Well. " + CALL.replace('"}"', x) for x in ('"blue"', '"red"')]
    assert reply_of(wishing(*wishes))[:2] == ("Well.", [("paint", '{"x": "red"}')])


def test_the_lexers_work_on_free_text_does_not_grow_with_the_number_of_tools(pocket, monkeypatch):
    """The limit is cut to fit this small vocabulary."""
    monkeypatch.setitem(grammar.LIMITS, "step_lexer_fuel", 5000)
    tools = [OfferedTool(f"tool_{i}", "{}", False) for i in range(128)]
    shape = calls_shape(tools, None, or_text=True)
    matcher = grammar.Matcher(resolve(pocket, "?", (), Options.read(schema=shape)).grammar)
    for token in pocket.tokenizer.encode('So, é.\n{ "name"', add_special_tokens=False):
        assert matcher.substitutes(pocket.mask_id, 385)[token]
        assert matcher.take(token)


def test_a_stop_string_ends_free_text_and_never_a_call(wishing):
    assert reply_of(wishing(f"No; {CALL}"), stop=";") == ("No", [], "stop")
    assert reply_of(wishing(f"```\n{CALL}"), stop=['"', "}"])[1] == [("paint", '{"x": "}"}')]


def test_optional_arguments_come_in_the_models_order(wishing):
    tools = tool(parameters={"properties": {"end": {}, "start": {}}})
    calls = (f'{{"name": "f", "arguments": {{"start": 3{x}}}}}' for x in (', "end": 9', ""))
    assert reply_of(wishing(*calls), tools=tools)[1] == [("f", '{"start": 3, "end": 9}')]


def test_an_argument_that_lists_no_properties_takes_any_though_such_a_tool_takes_none(wishing):
    """Go's MCP servers write `"properties": {}` for both."""
    empty = {"type": "object", "properties": {}}
    calls = [f'{{"name": "f", "arguments": {x}}}' for x in ('{"env": {"a": "b"}}', "{}")]
    tools = tool(parameters={"properties": {"env": empty}})
    assert reply_of(wishing(*calls), tools=tools)[1] == [("f", '{"env": {"a": "b"}}')]
    assert reply_of(wishing(*calls), tools=tool(parameters=empty))[1] == [("f", "{}")]


def test_a_response_has_the_sentence_and_then_the_call(wishing):
    asked = dict(model="m", input="?", tools=FLAT, extra_body={"gen_length": 80})
    served = wishing(f"I will look.\n<tool_call>\n{CALL}")
    with served.client() as client, client.responses.stream(**asked) as stream:
        done = [x.output_index for x in stream if x.type == "response.output_item.done"]
        both = stream.get_final_response(), client.responses.create(**asked)
    assert done == [0, 1]
    for message, call in (response.output for response in both):
        assert (message.content[0].text, call.arguments) == ("I will look.", '{"x": "}"}')


TEXT = {"type": "string"}
GENERATED = {
    "record": ({"propertyNames": TEXT, "additionalProperties": {"type": "number"}}, {"a": 1}),
    "optional": ({"anyOf": [{"not": {}}, TEXT]}, "a"),
    "nullable": (TEXT | {"nullable": True}, None),
    "lookahead": (TEXT | {"format": "email", "pattern": "^(?!-)[a-z.-]+@"}, "a@b.c"),
    "uint": ({"type": "integer", "format": "uint", "minimum": 0}, 7),
    "double": ({"type": "number", "format": "double"}, 0.5),
}
NOT_ENFORCEABLE = {
    "remote": {"$ref": "other.json"},
    "mixed drafts": {"minimum": 0, "exclusiveMinimum": True, "if": {}},
    "endless": {"$ref": "#"},
    "unreadable": {"patternProperties": {"(": {}}},
    "unrolled": {"patternProperties": {"(a{999}){999}": {}}},
    "deep": json.loads('{"not":' * 70 + "{}" + "}" * 70),
}


def test_generated_schemas_are_taken_and_keep_the_models_values(wishing):
    properties, values = ({k: pair[i] for k, pair in GENERATED.items()} for i in range(2))
    served = wishing(json.dumps({"name": "f", "arguments": values}))
    tools = tool(parameters={"type": "object", "properties": properties}, strict=True)
    _, reply = served.ask(CHAT, ASKED | dict(tools=tools, gen_length=160))
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == values


def test_a_nullable_argument_may_be_null_in_a_schema_that_names_its_draft(wishing):
    limit = {"type": "integer", "format": "uint", "minimum": 0, "nullable": True}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"limit": limit}}
    served = wishing(*(f'{{"name": "f", "arguments": {{"limit": {x}}}}}' for x in ("null", "0")))
    tools = tool(parameters=schema, strict=True)
    assert reply_of(served, tools=tools)[1] == [("f", '{"limit": null}')]


@pytest.mark.parametrize("name", NOT_ENFORCEABLE)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_used(name):
    def shape(strict):
        tools = (("paint", PAINT, False), ("f", NOT_ENFORCEABLE[name], strict))
        return calls_shape([OfferedTool(x, json.dumps(y), z) for x, y, z in tools], None, True)

    with pytest.raises(ValueError, match=r"^the tool f: schema [^\n]*$"):
        shape(strict=True)
    parse = shape(strict=False).parse
    assert parse('{"name": "f", "arguments": {"a": 1}}') == {"a": 1}
    with pytest.raises(ValueError, match="the arguments of paint: at "):
        parse('{"name": "paint", "arguments": {"x": 1}}')


def test_a_tool_that_no_arguments_fit_is_still_offered_unless_it_is_strict(wishing):
    tools = TOOLS + tool(parameters={"properties": {"a": False}, "required": ["a"]})
    assert reply_of(wishing(CALL), tools=tools)[1] == [("paint", '{"x": "}"}')]


def test_tools_that_are_slow_to_read_lose_their_schemas_unless_they_are_strict(
    wishing, monkeypatch
):
    monkeypatch.setattr(trial, "COMPILE_SECONDS", 0.1)
    slow = {"properties": {"a": {"anyOf": [{"not": {"not": {}}}] * 4000}}}
    served = wishing('{"name": "f", "arguments": {"b": 1}}')
    monkeypatch.setattr("dllm_fast.serving.structure.Structure.instruction", lambda *_, **__: "")
    assert reply_of(served, tools=tool(parameters=slow), gen_length=40)[1] == [("f", '{"b": 1}')]
    status, reply = served.ask(CHAT, ASKED | dict(tools=tool(parameters=slow, strict=True)))
    assert (status, reply["error"]["param"]) == (400, "tools")
    assert "can't be compiled within" in reply["error"]["message"]


@pytest.mark.parametrize(
    "wish",
    ['{"name": "f", "arguments": {"a": [1,1]}}', '{"arguments": {"a": [1,1]}, "name": "f"}'],
    ids=["name first", "name last"],
)
def test_arguments_that_fail_their_schema_are_an_error_if_strict_and_else_marked(wishing, wish):
    served, schema = wishing(wish), {"properties": {"a": {"uniqueItems": True}}}
    cause = "the arguments of f: at $.a: [1, 1] has an item twice"
    status, reply = served.ask(CHAT, ASKED | dict(tools=tool(parameters=schema)))
    assert (status, reply["choices"][0]["parse_error"]) == (200, cause)
    asked = ASKED | dict(tools=tool(parameters=schema, strict=True))
    status, reply = served.ask(CHAT, asked)
    assert (status, reply["error"]["message"].endswith(cause)) == (422, True)
    *chunks, last = served.ask(CHAT, asked | {"stream": True})[1]
    assert last == reply
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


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
            CALL.replace("paint", "count"),
            "count",
        ),
        (dict(response_format=FORMAT), CALL, "paint"),
        (dict(response_format=FORMAT), '{"reply": {"w": "ABC"}}', None),
        (dict(response_format={"type": "json_object"}), CALL.replace("paint", "count"), "count"),
    ],
)
def test_each_tool_choice_is_met_by_a_call_that_matches_or_by_text(wishing, fields, wish, wanted):
    content, calls, reason = reply_of(wishing(wish), stop="}" if wanted else None, **fields)
    if wanted is None:
        assert (content, calls, reason) == (re.sub(r'^{"reply": (.*)}', r"\1", wish), [], "stop")
        return
    ((name, arguments),) = calls
    assert re.fullmatch(wanted, name)
    jsonschema.validate(json.loads(arguments), {"paint": PAINT, "count": COUNT}[name])
    assert (content, reason) == (None, "tool_calls")


def test_nothing_is_sent_of_a_call_that_may_be_decoded_again(wishing):
    model, sent = wishing(CALL).server.served_model.model, []
    shape = calls_shape([OfferedTool("paint", "{}", False)], None, or_text=True)
    settings = Options.read(gen_length="auto", stop="a", schema=shape)
    query = TokenizedQuery(Prompt([5], stop=["a"]), outputs=["{}"])
    request = with_length(resolve(model, query, (), settings, cap=60), 36)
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


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ('{ "x":\n"r\\u00e9d \\"" }', {"x": 'réd "'}),
        ({"x": True}, {"x": True}),
        (json.dumps('{"x": null}'), {"x": None}),
        ("", {}),
        (None, {}),
        ("null", {}),
        ("{'x': 1}", {"text": "{'x': 1}"}),
        ('{"x": "cut', {"text": '{"x": "cut'}),
        ('{"x": NaN}', {"text": '{"x": NaN}'}),
        ("[7]", {"text": "[7]"}),
    ],
    ids=range(10),
)
def test_an_earlier_call_is_shown_as_valid_json_however_it_was_sent(pocket, sent, shown):
    native = chatting(
        "llada",
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "\n{{ c.function | tojson }}{% endfor %}<|eot_id|>{% endfor %}",
    )
    call = dict(id="7", function=dict(name="f", arguments=sent))
    messages = [CALLED[0], CALLED[1] | {"tool_calls": [call]}, CALLED[2]]
    for model in (pocket, dataclasses.replace(native, max_length=4096, trained_length=None)):
        ids = before_the_masks(request_of(model, messages=messages, tools=tool()))
        written = re.search(r'({"name": "f", "arguments.*?)<\|eot', model.tokenizer.decode(ids))
        assert json.loads(written[1]) == {"name": "f", "arguments": shown}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (dict(tools=[{"type": "web_search"}]), "tools", "web_search"),
        (dict(tools=[{"type": "function"}]), "tools", "needs a name"),
        (dict(tools=tool(name='a"b')), "tools", "name"),
        (dict(tools=tool() * 2), "tools", "same name"),
        (dict(tools=tool() * 129), "tools", "<= 128"),
        (dict(tools=tool(parameters={"not": {"type": 1}})), "tools", "f: schema at #/not/type is"),
        (dict(tools=tool(parameters=TEXT, strict=True)), "tools", "f: schema allows no object"),
        (dict(tools=tool(), tool_choice=named("g")), "tool_choice", "'g'"),
        (dict(tool_choice="required"), "tool_choice", "no tools"),
        (dict(tools=tool(), diffusing=True), "diffusing", "can't go with"),
        (dict(messages=CALLED[:2]), "messages", "result must follow"),
    ],
)
def test_tools_that_cannot_be_offered_are_refused_by_name(served, fields, param, cause):
    status, reply = served.ask(CHAT, ASKED | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert cause in reply["error"]["message"]
