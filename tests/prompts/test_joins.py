"""Rows have the ids of their whole text, for each kind of tokenizer."""

import copy
import dataclasses
import random
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from dllm_fast import Model, Prompt, decode
from dllm_fast.harness import RoutedLM
from dllm_fast.models.tokens import encode, encode_parts
from tests.scripted import watched
from tests.support import MODERNBERT
from tests.tokenizers import KINDS, SPECIAL, WORDS, model_of

TEMPLATE = "Question: {input}\nAnswer: {output}"
SEPARATORS = ["\n\n", "\n", " ", "\n\n\n", ".\n"]
CHATS = [
    "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|user|>assistant\n' if add_generation_prompt }}",
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
]


@pytest.fixture(params=KINDS)
def model(request):
    return model_of(request.param)


def phrase(draw):
    gaps = draw.choices([" ", " ", "", "  ", "\n"], k=draw.randrange(3))
    return draw.choice(WORDS) + "".join(gap + draw.choice(WORDS) for gap in gaps)


def few_shots(count):
    """An instruction, examples, a query and a separator."""
    for draw in map(random.Random, range(count)):
        pairs = [(phrase(draw), phrase(draw)) for _ in range(draw.randrange(4))]
        yield draw.choice(["", "Say it."]), pairs, phrase(draw), draw.choice(SEPARATORS)


def worded(pairs, separator, template=TEMPLATE):
    return "".join(template.format(input=x, output=y) + separator for x, y in pairs)


def spelled(model, ids):
    return model.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def saying(model, tokens):
    logits = 9.0 * torch.nn.functional.one_hot(torch.tensor(tokens), len(model.tokenizer))
    return dataclasses.replace(model, forward=lambda ids, _: logits.expand(len(ids), -1, -1))


def generated(model, context, length=1, until=(), **options):
    """The last placement's ids between the BOS and the masks, and the answer."""
    model, passes = watched(model)
    lm = RoutedLM(model, positions=-1, steps=1, **options)
    context = context if isinstance(context, str) else lm.apply_chat_template(context)
    request = SimpleNamespace(args=(context, {"until": list(until), "max_gen_toks": length}))
    (answer,) = lm.generate_until([request], True)
    (row,) = passes[0]
    return tuple(row[row[0] in model.opening_ids : row.index(model.mask_id)]), answer


@pytest.mark.parametrize("marker", ["Question: ", ""])
def test_with_the_query_last_the_harnesss_row_is_the_whole_contexts_ids(model, marker):
    for instruction, pairs, query, separator in few_shots(15):
        shots = worded(pairs, separator, marker + "{input}\nAnswer: {output}")
        context = f"{instruction and instruction + chr(10)}{shots}{marker}{query}\nAnswer:"
        options = dict(marker=marker.strip(), separator=separator)
        whole = encode(model.tokenizer, context)
        assert generated(model, context, **options)[0] == whole

        watching, passes = watched(model)
        asked = [SimpleNamespace(args=(context, " the"))]
        RoutedLM(watching, positions=-1, **options).loglikelihood(asked, True)
        assert passes[0] == [[*model.opening_ids, *whole, model.mask_id]]


def test_every_placement_has_the_ids_of_its_own_text(model):
    tokenizer, split = model.tokenizer, 0
    (the,) = encode(tokenizer, "Answer: the")[-1:]
    for instruction, pairs, query, separator in few_shots(40):
        pairs = [(x, f"the {y}") for x, y in pairs]
        words = dict(template=TEMPLATE, separator=separator, instruction=instruction)
        prompt = Prompt.from_text(model, f"a {query}", pairs, **words)
        for p in range(len(pairs) + 1):
            placed = [*pairs[:p], (f"a {query}", "the"), *pairs[p:]]
            text = (instruction and instruction + separator) + worded(placed, separator)
            row, whole = prompt.row(p, 1, the).ids[1:], encode(tokenizer, text[: -len(separator)])
            assert len(row) == prompt.length
            if p == len(pairs) and tuple(row) != whole:
                # One token would span the last output and its separator, so it is split.
                before = text[: text.rindex("Question")]
                parts = [before.removesuffix(separator), separator, text[len(before) :]]
                assert encode_parts(tokenizer, parts)[0] != encode(tokenizer, parts[0])
                assert spelled(model, row) == spelled(model, whole)
                split += 1
            else:
                assert tuple(row) == whole
    assert split < 5


def test_the_last_example_keeps_a_full_stop_that_shares_a_token_with_the_separator():
    model, pairs = model_of("byte-level"), [("snow", "white."), ("Peru", "end.")]
    (joined,) = encode(model.tokenizer, ".\n\n")
    prompt = Prompt.from_text(model, "42", pairs, template=TEMPLATE)
    rows = [prompt.row(p, 1, 0).ids for p in range(3)]
    assert [row.count(joined) for row in rows] == [1, 1, 1]
    assert len({*map(len, rows)}) == 1
    assert spelled(model, rows[0]).endswith("Answer: end.")
    assert spelled(model, rows[2]).endswith("Answer: end.\n\nQuestion: 42\nAnswer:<mask>")


def test_text_after_the_output_stays_after_the_masks(model):
    template, (the,) = TEMPLATE + "?", encode(model.tokenizer, "Answer: the")[-1:]
    prompt = Prompt.from_text(model, "42", [("snow", "the")], template=template)
    rows = [prompt.row(p, 1, the).ids for p in range(2)]
    assert len(rows[0]) == len(rows[1])
    assert all(spelled(model, row).replace(" ", "").endswith("Answer:the?") for row in rows)


def test_a_masked_lm_keeps_a_separator_after_its_masks():
    model = dataclasses.replace(model_of("gpt2"), closing_ids=(2,))
    row = Prompt.from_text(model, "42", [("snow", "white")]).row(1, 1, 0).ids
    assert spelled(model, row).endswith("A:<mask>\n\n</s>")


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
@pytest.mark.parametrize("indents", [("", "\t\t", ""), ("", "", "    "), ("  ", "  ", "  ")])
def test_indentation_takes_no_separator_along(separator, indents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODERNBERT)
    model = Model(mask_id=tokenizer.mask_token_id, tokenizer=tokenizer)  # a masked LM
    cat, oak, dog = (a + b for a, b in zip(indents, ("cat", "oak", "dog"), strict=True))
    words = dict(template="{input} -> {output}", separator=separator)
    prompt = Prompt.from_text(model, dog, [(cat, "Animal"), (oak, "Plant")], **words)
    for p in range(3):
        lines = [f"{cat} -> Animal", f"{oak} -> Plant"]
        lines.insert(p, f"{dog} ->[MASK]")
        text = spelled(model, prompt.row(p, 1, model.mask_id).ids)
        assert text.rstrip() == separator.join(lines)


def test_examples_that_share_no_opening_gain_and_lose_no_space(model):
    template, (the,) = "{input} = {output}", encode(model.tokenizer, "a the")[-1:]
    for separator in ("\n", " ", "", "."):
        pairs = [("snow", "white"), ("Peru", "end")]
        prompt = Prompt.from_text(model, "42", pairs, template=template, separator=separator)
        for p in range(3):
            text = worded([*pairs[:p], ("42", "the"), *pairs[p:]], separator, template)
            text, found = (
                text.removesuffix(separator),
                spelled(model, prompt.row(p, 1, the).ids[1:]),
            )
            if model is model_of("wordpiece"):
                found, text = (re.sub(r"\s", "", x) for x in (found, text))
            assert found.strip() == text.strip()


def test_the_text_between_blanks_gains_no_space(model):
    prompt = Prompt.from_text(model, "", template="a {x}. end {y}!", blanks={"x": 1, "y": 1})
    (the,) = encode(model.tokenizer, "a the")[-1:]
    assert prompt.row(0, 2, the).ids[1:] == list(encode(model.tokenizer, "a the. end the!"))


@pytest.mark.parametrize("template", CHATS, ids=["tokens", "words"])
def test_a_chat_and_a_begun_reply_have_the_ids_of_their_rendering(model, template):
    model = dataclasses.replace(model, tokenizer=copy.deepcopy(model.tokenizer))
    model.tokenizer.chat_template = template
    for instruction, pairs, query, _ in few_shots(6):
        texts = [text for pair in pairs for text in pair] + [query]
        chat = [{"role": "system", "content": instruction}] if instruction else []
        chat += [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        text = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert generated(model, chat)[0] == encode(model.tokenizer, text, markup=True)
        chat.append({"role": "assistant", "content": "42 snow"})
        assert generated(model, chat)[0] == encode(model.tokenizer, text + "42 snow", markup=True)


@pytest.mark.filterwarnings("ignore:<mask> in a query")
def test_a_message_that_spells_a_special_token_stays_text(model):
    model = dataclasses.replace(model, tokenizer=copy.deepcopy(model.tokenizer))
    model.tokenizer.chat_template = CHATS[0]
    for text in SPECIAL:
        ids = Prompt.from_text(model, f"a{text}", chat=True).query
        assert [token for token in ids if token < len(SPECIAL)] == [4, 5, 4]
        assert f"usera{text}<|end|>" in re.sub(r"\s", "", spelled(model, ids))


@pytest.mark.parametrize("ending", ["Answer:", "Answer: ", "Answer:\n", "def f():\n    ", "snow"])
def test_a_context_and_its_answer_join_to_what_the_row_spells(model, ending):
    tokenizer, joined = model.tokenizer, 0
    for _, pairs, query, _ in few_shots(2):
        context = f"{worded(pairs, SEPARATORS[0])}Question: {query}\n{ending}"
        row, _ = generated(model, context)
        for rest in ("the end", " the end", "ing", "\n世"):
            if (whole := encode(tokenizer, context + rest))[: len(row)] != row:
                continue  # a token spans the two, so no answer spells this
            said = whole[len(row) :]
            _, answer = generated(saying(model, said), context, len(said))
            if model is model_of("wordpiece"):  # to which all whitespace is one space
                assert encode(tokenizer, context + answer) == whole
                assert not (context[-1] + answer[0]).isspace()
            else:
                assert context + answer == context + rest == spelled(model, whole)
            joined += 1
    assert joined >= 2


def test_the_space_that_a_context_ends_in_is_no_stop(model):
    context = "Question: a\nAnswer: "
    said = encode(model.tokenizer, context + "the end")[-2:]
    assert generated(saying(model, said), context, 2, until=[" "])[1] == "the"


def test_a_special_token_is_a_token_in_a_stop_string_and_text_in_a_query(model):
    said = encode(model.tokenizer, "a the<|user|> end", markup=True)[-3:]
    speaker, user = saying(model, said), said[1]
    answer = decode(speaker, "<|user|>", [("<|user|>", "the")], gen_length=3, stop="<|user|>")
    assert (answer.text, answer.finish_reason, user in answer.input_ids) == ("the", "stop", False)
    row, text = generated(speaker, "Question: <|user|>\nAnswer:", 3, until=["<|user|>"])
    assert (text.rstrip(), user in row) == (" the", False)


def test_a_choice_starts_a_word_after_whitespace_that_the_tokenizer_drops():
    model = model_of("wordpiece")
    for template in ("{input} snow {output}", "{input} snow\n{output}"):
        answer = decode(model, "a", template=template, choices=["ing", "ings"])
        assert answer.tokens in [list(encode(model.tokenizer, text)) for text in ("ing", "ings")]


def test_a_tokenizer_with_no_offsets_is_cut_too():
    model = dataclasses.replace(model_of("gpt2"), tokenizer=transformers.ByT5Tokenizer())
    prompt = Prompt.from_text(model, "é", [("a", "b"), ("c", "d")], instruction="Go.")
    pieces = prompt.opening[1:], *prompt.examples, prompt.query, prompt.after
    texts = ["Go.\n\n", "Q: a\nA: b\n\n", "Q: c\nA: d\n\n", "Q: é\nA: ", "\n\n"]
    assert [spelled(model, ids) for ids in pieces] == texts
