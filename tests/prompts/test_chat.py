import pytest

from dllm_fast import route
from tests.scripted import EXAMPLES, saying
from tests.support import END_OF_TURN, TEMPLATES, chatting, text_of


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
        assert text_of(model, placement.input_ids) == rendered


def test_a_generation_prompt_that_the_template_always_adds_is_left_out():
    always = TEMPLATES["llada"] + "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
    rows = [
        route(chatting("llada", template), "q", gen_length=2, chat=True).placements[0].input_ids
        for template in (None, always)
    ]
    assert rows[0] == rows[1]


def test_text_ends_at_the_end_of_turn_and_users_cannot_write_one(family):
    model, end = chatting(family), END_OF_TURN[family]
    tokens = model.tokenizer.convert_tokens_to_ids(["a", end, "b"])
    result = route(saying(model, tokens), end, [(end, end)], 3, instruction=end, chat=True)
    assert result.text == "a"
    assert result.placements[0].input_ids.count(tokens[1]) == 5


def test_a_template_whose_turns_differ_is_refused():
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="every turn alike"):
        route(chatting("llada", numbered), "q", EXAMPLES, 2, chat=True)
