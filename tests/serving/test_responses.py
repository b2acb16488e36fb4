"""`/v1/responses`, every route against openai-python's types, and what real clients send."""

import json
from pathlib import Path

import openai.types
import pytest
from openai.types import chat, responses
from pydantic import TypeAdapter

from tests.serving.running import CHAT, RESPONSES, TEXT, turns

INSTRUCTION = "Replace each letter as the examples do."
TURNS = turns("BADCAFED", [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")])
ASKED = dict(model="m", instructions=INSTRUCTION, input=TURNS)
# `make clients` writes it.
SENT = [*map(json.loads, Path(__file__).with_name("sent.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("name", ["m", "m:routed"])
def test_a_response_is_the_chats_reply(served, name):
    more = dict(model=name, steps=3)
    _, wanted = served.ask(CHAT, dict(messages=[*turns("", (), INSTRUCTION)[:1], *TURNS], **more))
    found = responses.Response.model_validate(served.ask(RESPONSES, ASKED | more)[1])
    assert (found.output_text, found.status) == ("FDEADCBE", "completed")
    assert found.model_extra.get("routing") == wanted["choices"][0].get("routing")
    assert found.usage.total_tokens == wanted["usage"]["total_tokens"]


def test_a_stream_has_the_events_that_the_client_builds_a_response_from(client):
    more = dict(max_output_tokens=4, extra_body={"order": "left"})
    with client.responses.stream(**ASKED, **more) as stream:
        assert [event for event in stream if event.type.endswith("delta")][-1].snapshot == "FDEA"
    events = [event.to_dict() for event in client.responses.create(**ASKED, **more, stream=True)]
    events = TypeAdapter(list[responses.ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    last = events[-1].response
    assert (last.output_text, last.incomplete_details.reason) == ("FDEA", "max_output_tokens")


def test_input_is_a_text_or_items_among_which_an_earlier_output_may_be(client):
    def ask(given):
        return client.responses.create(model="m", input=given, max_output_tokens=2)

    first, parts = ask("AB"), [{"type": "input_text", "text": "AB"}]
    assert ask([{"role": "user", "content": parts}]).usage == first.usage
    second = ask(
        [{"role": "user", "content": "AB"}, *first.output, {"role": "user", "content": "C"}]
    )
    assert second.usage == ask(turns("C", [("AB", first.output_text)])).usage


@pytest.mark.parametrize(
    "fields",
    [
        dict(previous_response_id="resp_1"),
        dict(conversation="conv_1"),
        dict(store=True),
        dict(background=True),
        dict(prompt={"id": "pmpt_1"}),
        dict(input=[{"type": "item_reference", "id": "msg_1"}]),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_stored_state_is_refused_by_name(served, fields):
    status, reply = served.ask(RESPONSES, ASKED | fields)
    assert (status, [reply["error"]["param"]]) == (400, list(fields))
    assert "stores nothing" in reply["error"]["message"]


# A value of each field that asks for nothing which we lack, or None where only null does.
PLAIN = dict(
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "temperature"), 0),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "seed"), 1),
    **dict.fromkeys(("n", "best_of", "top_p", "max_tool_calls"), 1),
    **dict.fromkeys(("echo", "store", "background"), False),
    **{name: [] for name in ("functions", "tools", "stop", "include", "context_management")},
    **{name: {} for name in ("logit_bias", "metadata", "prompt_cache_options", "reasoning")},
    **dict.fromkeys(("function_call", "tool_choice", "reasoning_effort"), "none"),
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key", "instructions"), "u"),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "logprobs", "image")),
    **dict.fromkeys(("access_programs", "background_options", "storage_routing")),
    **dict.fromkeys(("conversation", "previous_response_id", "prompt")),
    modalities=["text"],
    parallel_tool_calls=True,
    prediction={"type": "content", "content": "A"},
    prompt_cache_retention="24h",
    response_format={"type": "text"},
    service_tier="auto",
    stream_options={"include_obfuscation": False},
    suffix="",
    text={"format": {"type": "text"}, "verbosity": "low"},
    truncation="disabled",
    verbosity="medium",
)


@pytest.mark.parametrize(
    ("path", "asked", "fields", "reply"),
    [
        (CHAT, dict(messages=turns("A")), chat.completion_create_params, chat.ChatCompletion),
        (TEXT, dict(prompt="A"), openai.types.completion_create_params, openai.types.Completion),
        (RESPONSES, dict(input="A"), responses.response_create_params, responses.Response),
    ],
)
def test_every_field_of_the_client_is_taken_and_the_reply_has_its_type(
    served, path, asked, fields, reply
):
    (base,) = (kind for name, kind in vars(fields).items() if name.endswith("CreateParamsBase"))
    body = {name: PLAIN.get(name) for name in base.__annotations__} | asked | {"model": "m"}
    status, found = served.ask(path, body)
    assert status == 200, found
    assert reply.model_validate(found).usage.total_tokens > 1
    if path == CHAT:
        assert chat.ChatCompletionChunk.model_validate(
            served.ask(path, body | {"stream": True})[1][0]
        )


@pytest.mark.filterwarnings("ignore::dllm_fast.decoding.shapes.Mismatch")
@pytest.mark.parametrize("sent", SENT, ids=lambda sent: sent["client"])
def test_what_the_real_clients_send_is_answered(served, sent):
    quickly = dict(model="m:routed", gen_length=1, positions=[-1])
    status, reply = served.ask(sent["path"], sent["body"] | quickly)
    assert status == 200, reply
    last = reply[-1] if sent["body"].get("stream") else reply
    assert last.get("choices") or last.get("usage") or last.get("response", last)["output"]
