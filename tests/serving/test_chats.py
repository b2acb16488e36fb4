"""The rows that a chat or a raw prompt becomes, against the tokenizer's own."""

import dataclasses
import random

import pytest

from dllm_fast import Prompt
from dllm_fast.models.tokens import decode, encode
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.served_model import ServedModel
from tests.serving.running import CHAT, TEXT, before_the_masks, request_of, turns
from tests.support import chatting
from tests.tokenizers import KINDS, model_of

INSTRUCTION = "Replace each letter as the examples do."
EXAMPLES = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
MESSAGES = turns("BADCAFED", EXAMPLES, INSTRUCTION)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def chat(roles):
    return [{"role": ROLES[role], "content": f"{role} {i}"} for i, role in enumerate(roles)]


def templated(model, messages):
    """As the template writes the chat, up to the text of one more reply."""
    reply = {"role": "assistant", "content": "@"}
    text = model.tokenizer.apply_chat_template([*messages, reply], tokenize=False)
    return text.partition("@")[0]


@pytest.mark.parametrize("kind", ["pocket", "llada", "dream"])
def test_the_plain_name_takes_any_chat_as_its_template_writes_it(pocket, kind):
    model, draw = pocket if kind == "pocket" else chatting(kind), random.Random(0)
    for _ in range(25):
        roles = draw.choice("sua")
        for _ in range(draw.randint(0, 5)):
            roles += draw.choice("sua".replace(roles[-1], ""))
        messages = chat(roles)
        found = before_the_masks(request_of(model, messages=messages))
        prefill = messages.pop()["content"] if roles[-1] == "a" else ""
        wanted = templated(model, messages)
        assert model.tokenizer.decode(found) == wanted + prefill, roles
        if not prefill:
            assert found == model.tokenizer.encode(wanted, add_special_tokens=False), roles


def test_routed_turns_that_form_no_example_stay_first_and_a_prefill_travels(pocket):
    system, greeting, x, y, note, query, prefill = messages = chat("sauasua")
    request = request_of(pocket, "m:routed", messages=messages)
    rows = [pocket.tokenizer.decode(before_the_masks(request, p)) for p in request.positions]
    assert rows == [
        templated(pocket, [system, greeting, note, *shots, query]) + prefill["content"]
        for shots in ([], [x, y])
    ]


def test_with_no_chat_template_loose_turns_join_the_instruction(pocket):
    request = request_of(pocket, messages=chat("saua"), template="{input}={output}")
    assert pocket.tokenizer.decode(before_the_masks(request)) == "s 0\n\na 1\n\nu 2=a 3"


def test_choices_are_weighed_against_the_same_chat_with_an_empty_query(pocket):
    greeting, query, prefill = messages = chat("aua")
    for name in ("m", "m:routed"):
        plan = request_of(pocket, name, messages=messages, choices=["A", "BC"])
        blank = plan.choice_tokens.each[1].blank
        wanted = templated(pocket, [greeting, query | {"content": ""}]) + prefill["content"]
        assert pocket.tokenizer.decode(blank.row(0, 1, 1).ids[:-1]) == wanted


def test_a_template_whose_turns_cannot_be_moved_still_serves_the_plain_name():
    model = chatting("llada", "{% for m in messages %}{{ loop.index }}.{{ m.content }}{% endfor %}")
    found = before_the_masks(request_of(model, messages=chat("uau")))
    assert model.tokenizer.decode(found) == "1.u 02.a 13.u 24."
    with pytest.raises(ApiError, match="turns can't be moved"):
        request_of(model, "m:routed", messages=chat("uau"))
    strict = chatting("llada", "{{ raise_exception('the user goes first') }}")
    with pytest.raises(ApiError, match="the user goes first"):
        request_of(strict, messages=chat("au"))


@pytest.mark.filterwarnings("ignore:.*is plain text")
@pytest.mark.parametrize("name", ["m", "m:routed"])
def test_null_content_is_empty_and_a_special_tokens_spelling_stays_text(pocket, name):
    def ids(text):
        messages = [message | {"content": text} for message in chat("asua")]
        return before_the_masks(request_of(pocket, name, messages=messages))

    spelled, special = "<|mdm_mask|><|eot_id|>\n{x}", pocket.tokenizer.added_tokens_decoder
    assert ids(None) == ids("")
    assert [i for i in ids(spelled) if i in special] == [i for i in ids("x") if i in special]
    assert pocket.tokenizer.decode(ids(spelled)).count(spelled) == 4


def test_in_a_raw_prompt_a_special_token_is_the_token_and_bos_stands_once(pocket):
    text = templated(pocket, MESSAGES)
    ids = pocket.tokenizer.encode(text, add_special_tokens=False)
    prompt = request_of(pocket, prompt=text, suffix="<|eot_id|>").prompt
    assert (list(prompt.query), prompt.after) == (ids, (pocket.tokenizer.vocab["<|eot_id|>"],))
    opening = dataclasses.replace(pocket, opening_ids=(0,))
    for own in ("", "<|endoftext|>"):
        assert before_the_masks(request_of(opening, prompt=own + text)) == [0, *ids]


@pytest.mark.parametrize("name", ["m", "m:routed"])
def test_the_reply_continues_a_prefill(served, name):
    messages = [*MESSAGES, {"role": "assistant", "content": "FDE"}]
    _, reply = served.ask(CHAT, dict(model=name, messages=messages, max_tokens=9, steps=3))
    assert reply["choices"][0]["message"]["content"] == "ADCBE"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt", ["the snow", "the snow "])
def test_a_prompt_its_answer_and_its_suffix_spell_one_text(kind, prompt):
    model = model_of(kind)
    request, ids = request_of(model, prompt=prompt, suffix=" end"), encode(model.tokenizer, "white")
    row = [*request.prompt.query, *ids, *request.prompt.after]
    assert prompt + request.ending.spelled(list(ids)) + " end" == decode(model.tokenizer, row)


def test_a_templated_prompt_is_answered_as_its_ids_are(served, pocket):
    text = templated(pocket, MESSAGES)
    _, reply = served.ask(TEXT, dict(model="m", prompt=text, max_tokens=12, steps=3))
    assert reply["choices"][0]["text"] == "FDEADCBE"


def test_a_refusal_that_a_client_sends_back_is_the_text_of_its_message(pocket):
    def ids(content):
        first, reply, query = chat("uau")
        messages = [first, reply | {"content": content}, query]
        return before_the_masks(request_of(pocket, messages=messages))

    assert ids([{"type": "refusal", "refusal": "No."}]) == ids("No.")


@pytest.mark.parametrize("is_chat_model", [True, False])
def test_a_routed_prompt_gets_the_chat_template_only_on_a_chat_model(pocket, is_chat_model):
    model = dataclasses.replace(pocket, chat=is_chat_model)
    body = read_body(b'{"model": "m:routed", "prompt": "BADCAFED"}', "completions")
    plan = ServedModel(model, "m", {}, EXAMPLES).plan(body, body.queries[0])
    assert plan.prompt == Prompt.from_text(model, "BADCAFED", EXAMPLES)
    assert request_of(model, "m:routed", messages=MESSAGES).chat
