import copy
import dataclasses
import functools
import json

import pytest
import transformers

from dllm_fast import Prompt, decode, route
from dllm_fast.prompts.chat import chat_fields
from tests.scripted import EXAMPLES, saying
from tests.support import END_OF_TURN, MODERNBERT, TEMPLATES, chatting, expected, text_of, tiny

_HEADER = "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
# LLaDA's trims each message, and always opens one more reply.
TRIMMING = TEMPLATES["llada"].replace("m.content", "m.content | trim") + _HEADER
ASKING = TEMPLATES["dream"] + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
# Qwen3's gives the last reply, and no other, a block of thought.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>\n\n' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>\n\n' if enable_thinking is false }}{% endif %}"
)
WORDS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def base_llada():
    """It has the chat template, and none of its tokens."""
    tokenizer = copy.deepcopy(tiny().tokenizer)
    tokenizer.chat_template = TRIMMING
    return dataclasses.replace(tiny(), tokenizer=tokenizer)


@functools.cache
def joining_newlines():
    """As in real vocabularies, a message's first newline can join the markup's last."""
    model = chatting("dream")
    pieces = json.loads(model.tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary, merges = pieces["vocab"], [tuple(merge) for merge in pieces["merges"]]
    for pair in [("\u010a", "\u010a"), (".", "<"), (">", "<"), (".", "\u010a")]:
        if "".join(pair) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            merges.insert(0, pair)
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return dataclasses.replace(model, tokenizer=tokenizer)


@functools.cache
def on_a_real_vocabulary():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODERNBERT)
    return dataclasses.replace(tiny(), tokenizer=tokenizer)


@pytest.mark.parametrize("template", [TRIMMING, ASKING, THINKING, WORDS], ids=range(4))
@pytest.mark.parametrize("build", [joining_newlines, on_a_real_vocabulary])
def test_up_to_the_masks_the_ids_are_the_templates_for_any_text(template, build):
    model = build()
    model.tokenizer.chat_template = template
    texts = ["the sum", "\nBe brief.\n", " a ", "Peru.", "\n", "", "{x} \ue001\ue003 \u4e16"]
    for text, instruction in [*zip(texts, texts, strict=True), *((text, "") for text in texts)]:
        messages = [{"role": "system", "content": text}] if instruction else []
        for shots in range(3):
            messages.append({"role": "user", "content": text})
            wanted = model.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False
            )
            examples, wanted = [(text, text)] * shots, [*wanted["input_ids"], model.mask_id]
            alone = Prompt(**chat_fields(model, text, examples, instruction, last_only=True))
            assert alone.row(shots, 1, model.mask_id).ids == wanted
            prompt = Prompt.from_text(model, text, examples, instruction=instruction, chat=True)
            rows = [prompt.row(p, 1, model.mask_id).ids for p in range(shots + 1)]
            assert {len(row) for row in rows} == {prompt.length + 1}
            assert text_of(model, rows[-1]) == text_of(model, wanted)
            if rows[-1] != wanted:  # a token spanned the last output and a textual end of turn
                assert alone.examples[-1][-len(alone.after) :] != alone.after
                assert prompt.examples[:-1] == alone.examples[:-1]
            messages.append({"role": "assistant", "content": text})


@pytest.mark.parametrize("shots", [0, 2])
def test_with_the_query_last_the_row_is_the_official_one_and_ends_at_the_masks(shots):
    model, examples = chatting("dream", ASKING), [("Peru?", "Lima."), ("a", "b\n")][:shots]
    texts = [*(text for pair in examples for text in pair), "q"]
    messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    wanted = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert decode(model, "q", examples, -1, 2, chat=True).input_ids == wanted + [model.mask_id] * 2


@pytest.mark.parametrize(("family", "first"), [("llada", []), ("dream", []), ("dqwen", [402])])
def test_a_chat_has_no_tokens_around_its_template_but_dqwens_bos(family, first):
    bare = chatting("llada")
    model = dataclasses.replace(bare, opening_ids=(402,), closing_ids=(403,), family=family)
    for examples in ([], EXAMPLES[:1]):
        ids, wanted = (
            Prompt.from_text(x, "q", examples, chat=True).row(0, 2, x.mask_id).ids
            for x in (model, bare)
        )
        assert ids == first + wanted


@pytest.mark.parametrize("stop", [None, "Milan"])
def test_an_end_of_turn_that_is_mere_text_ends_the_answer(stop):
    model = base_llada()
    tokens = model.tokenizer("Rome<|eot_id|>Paris").input_ids
    answer = decode(
        saying(model, tokens), "Italy", [("Peru", "Lima")], -1, len(tokens), chat=True, stop=stop
    )
    assert answer.text == "Rome"
    assert "Lima<|eot_id|>" in text_of(model, answer.input_ids)


def test_plain_completion_gives_the_official_decodes(family):
    for case in expected(family)["decodes"][:3]:  # one block, by confidence
        lengths = {key: case[key] for key in ("gen_length", "steps")}
        answer = decode(
            tiny(family), case["prompt"], template="{input}{output}", separator="", **lengths
        )
        assert answer.input_ids == case["prompt_ids"] + [tiny(family).mask_id] * case["gen_length"]
        assert answer.tokens == case["tokens"]


def test_a_template_whose_markup_depends_on_the_text_is_refused():
    marking = TEMPLATES["llada"].replace(
        "{{ m.role }}", "{{ m.role }}{{ '!' if '?' in m.content }}"
    )
    with pytest.raises(ValueError, match="changes its markup for the message 'q\\?'"):
        route(chatting("llada", marking), "q?", gen_length=2, chat=True)


@pytest.mark.parametrize("instruction", ["", "Do sums."])
def test_each_row_is_the_templates_own_rendering(family, instruction):
    model = chatting(family)
    result = route(model, "q", EXAMPLES[:3], 2, instruction=instruction, chat=True)
    assert len({len(placement.input_ids) for placement in result.placements}) == 1
    for p, placement in enumerate(result.placements):
        messages = [{"role": "system", "content": instruction}] if instruction else []
        for x, y in [*EXAMPLES[:p], ("q", "__"), *EXAMPLES[p:3]]:
            messages += [{"role": "user", "content": x}, {"role": "assistant", "content": y}]
        rendered = model.tokenizer.apply_chat_template(messages, tokenize=False)
        assert text_of(model, placement.input_ids) == rendered.rpartition(END_OF_TURN[family])[0]


def test_a_generation_prompt_that_the_template_always_adds_is_left_out():
    always = TEMPLATES["llada"] + "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
    rows = [
        route(chatting("llada", template), "q", EXAMPLES[:1], 2, chat=True).placements[0].input_ids
        for template in (None, always)
    ]
    assert rows[0] == rows[1]


def test_text_ends_at_the_end_of_turn_and_users_cannot_write_one(family):
    model, end = chatting(family), END_OF_TURN[family]
    tokens = model.tokenizer.convert_tokens_to_ids(["a", end, "b"])
    result = route(saying(model, tokens), end, [(end, end)], 3, instruction=end, chat=True)
    assert result.text == "a"
    assert result.placements[0].input_ids.count(tokens[1]) == 4


def test_a_template_whose_turns_differ_is_refused():
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="every turn alike"):
        route(chatting("llada", numbered), "q", EXAMPLES, 2, chat=True)


def test_a_template_that_fails_as_a_program_is_refused():
    with pytest.raises(ValueError, match="the chat template refuses this conversation"):
        Prompt.from_text(chatting("llada", "{{ messages[0].content + 1 }}"), "q", chat=True)
