"""The log probabilities of `choices`, in each route's form and by the client's own types."""

import math

import pytest

from dllm_fast.serving.logprobs import token_entries
from dllm_fast.serving.replies import Outcome, Parts, Update
from tests.serving.running import CHAT, RESPONSES, TEXT, turns

CHOICES = ["A", "B C", " é"]
OURS = {"choices": CHOICES}


def ranked(probabilities):
    """Each choice with its logarithm, the likeliest first."""
    assert (list(probabilities), sum(probabilities.values())) == (CHOICES, pytest.approx(1))
    order = sorted(CHOICES, key=probabilities.get, reverse=True)
    return [(choice, pytest.approx(math.log(probabilities[choice]))) for choice in order]


def pairs(entries):
    return [(entry.token, entry.logprob) for entry in entries]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "top"), [("m", None), ("m", 20), ("m:routed", 2)])
def test_a_chat_has_the_answer_as_one_token_and_the_likeliest_choices(client, stream, name, top):
    asked = dict(model=name, messages=turns("AB", [("CD", "A")]), extra_body=OURS, stream=stream)
    reply = client.chat.completions.create(**asked, logprobs=True, top_logprobs=top)
    ((choice,),) = [chunk.choices for chunk in reply] if stream else [reply.choices]
    (entry,), wanted = choice.logprobs.content, ranked(choice.probabilities)
    assert (choice.delta if stream else choice.message).content == bytes(entry.bytes).decode()
    assert (pairs([entry]), pairs(entry.top_logprobs)) == (wanted[:1], wanted[: top or 0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, of this route
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("top", [0, 2])
def test_each_prompt_of_a_completion_has_its_own(client, stream, top):
    asked = dict(model="m", prompt=["AB", "1 + 1"], extra_body=OURS, stream=stream)
    reply = client.completions.create(**asked, logprobs=top)
    first, second = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert first.logprobs != second.logprobs
    for choice in (first, second):
        found, wanted = choice.logprobs, ranked(choice.probabilities)
        assert [*zip(found.tokens, found.token_logprobs, strict=True)] == wanted[:1]
        assert (found.tokens, found.top_logprobs) == ([choice.text], [dict(wanted[: top or 1])])


def test_a_response_has_them_in_its_text_and_in_its_events(client):
    asked = dict(model="m", input="AB", include=["message.output_text.logprobs"], extra_body=OURS)
    response = client.responses.create(**asked, top_logprobs=3)
    (entry,), wanted = response.output[0].content[0].logprobs, ranked(response.probabilities)
    assert (pairs([entry]), pairs(entry.top_logprobs)) == (wanted[:1], wanted)
    events = client.responses.create(**asked, stream=True)
    assert [pairs(x.logprobs) for x in events if ".output_text." in x.type] == [wanted[:1]] * 2


def test_none_are_given_unasked(served):
    _, reply = served.ask(CHAT, dict(model="m", messages=turns("AB"), logprobs=False) | OURS)
    assert reply["choices"][0]["logprobs"] is None


def test_a_probability_of_zero_has_the_apis_stand_in():
    outcome = Outcome(False, 1, 0, {"probabilities": {"no": 0.0, "yes": 1.0}})
    (entry,) = token_entries(Update(0, Parts(""), Parts("yes"), outcome), top=2)
    assert [x["logprob"] for x in entry["top_logprobs"]] == [0, -9999]


@pytest.mark.parametrize(
    ("path", "asked", "fields"),
    [
        (CHAT, dict(messages=turns("A"), logprobs=False), dict(top_logprobs=2)),
        (TEXT, dict(prompt="A"), dict(logprobs=2)),
        (RESPONSES, dict(input="A"), dict(include=["message.output_text.logprobs"])),
        (RESPONSES, dict(input="A", include=[]), dict(top_logprobs=2)),
    ],
)
def test_free_text_has_none_and_the_refusal_names_the_field(served, path, asked, fields):
    status, reply = served.ask(path, {"model": "m"} | asked | fields)
    assert (status, [reply["error"]["param"]]) == (400, list(fields))
    assert "only of choices" in reply["error"]["message"]
