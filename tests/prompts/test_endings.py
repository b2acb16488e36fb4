"""An answer's text, read in the context of its prompt, for each kind of tokenizer."""

import random

import pytest

from dllm_fast import Prompt
from dllm_fast.decoding.ending import Ending
from dllm_fast.models.tokens import decode, encode, encode_after
from tests.tokenizers import KINDS, WORDS, model_of


@pytest.fixture(params=KINDS)
def model(request):
    return model_of(request.param)


def ending_of(model, answer, *stop):
    """For an `answer` in which special tokens are tokens, and with its ids."""
    query = encode(model.tokenizer, "Answer:")
    ids = encode_after(model.tokenizer, query, answer, markup=True)
    return Ending.of(model, Prompt(query, stop=stop)), list(ids)


def test_any_cut_of_a_text_gives_a_prompt_and_an_answer_that_join_to_it(model):
    draw = random.Random(0)
    for _ in range(40):
        ids = encode(model.tokenizer, "".join(draw.choices([*WORDS, " ", " ", "\n", "世"], k=12)))
        for cut in range(1, len(ids)):
            if not (before := decode(model.tokenizer, ids[:cut])).endswith("\ufffd"):
                answer = Ending.of(model, Prompt(ids[:cut])).spelled(list(ids[cut:]))
                assert before + answer == decode(model.tokenizer, ids)


def test_a_special_token_stops_an_answer_only_if_a_stop_string_holds_it(model):
    ending, ids = ending_of(model, " the<|end|> snow<|user|> white", "<|user|>")
    answer = ending.read(ids)
    assert (answer.text, answer.reason) == ("the snow", "stop")
    assert ending.partial([*ids, model.mask_id]) == "the snow"
    user = ids.index(model.tokenizer.convert_tokens_to_ids("<|user|>"))
    assert [ending.reached(ids[:n]) for n in (user, user + 1)] == [False, True]
    ending, _ = ending_of(model, "", "user", "<|")
    assert ending.read(ids).text == "the snow white"


def test_a_stop_string_may_mix_a_special_token_with_text(model):
    ending, ids = ending_of(model, " the<|user|> snow<|user|> end white", "<|user|> end")
    assert ending.read(ids).text.split() == ["the", "snow"]
    streamed = [ending.spelled([*ids[:n], model.mask_id], False) for n in range(len(ids))]
    assert all(ending.spelled(ids).startswith(text) for text in streamed)
    assert streamed[-1].split() == ["the", "snow"]


def test_a_stop_string_also_matches_a_special_token_that_is_spelled_out():
    model = model_of("gpt2")
    ending, _ = ending_of(model, "", "<|user|>")
    assert ending.read(list(encode(model.tokenizer, "the<|user|>end"))).text == "the"


def test_text_after_a_special_token_has_the_ids_of_the_whole_and_stays_text(model):
    tokenizer = model.tokenizer
    before = encode(tokenizer, "the<|user|>", markup=True)
    for text in ("snow", " snow", "\nPeru"):
        whole = encode(tokenizer, f"the<|user|>{text}", markup=True)
        assert before + encode_after(tokenizer, before, text) == whole
    spelled = decode(tokenizer, encode_after(tokenizer, before, "<mask><|end|>"))
    assert spelled.replace(" ", "") == "<mask><|end|>"
