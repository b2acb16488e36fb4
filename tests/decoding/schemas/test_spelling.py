"""The model's own spelling is kept, and a spelling that the examples show costs no passes."""

import dataclasses
import json
import random
import re
import warnings

import pytest
import torch

from dllm_fast import route
from dllm_fast.decoding.shapes import Mismatch
from tests.decoding.schemas import draws
from tests.decoding.schemas.support import TEXT, WHOLE, answer, record
from tests.scripted import fixed
from tests.support import tiny

PEOPLE = record(people={"type": "array", "items": TEXT})
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t", "ensure_ascii": False}]


def shown(values, **layout):
    return [(f"q{i}", json.dumps(value, **layout)) for i, value in enumerate(values)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("people", [["Zoë", "Sarah"], []], ids=len)
@pytest.mark.parametrize("examples", [[], [["Malmö"], ["Tom", "Ann"]], [[]]], ids=len)
def test_a_list_keeps_its_items_and_its_letters(layout, people, examples):
    wish = json.dumps({"people": people}, **layout)
    examples = shown([{"people": own} for own in examples], **layout)
    assert answer(PEOPLE, wish, '{"people": []}', examples=examples).text == wish


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_what_the_examples_spell_alike_takes_no_pass(layout):
    schema = record(größe={"enum": [1, 2]}, inner=record(a={"enum": [3, 4]}))
    wish = json.dumps({"größe": 2, "inner": {"a": 4}}, **layout)
    examples = shown([{"größe": 1, "inner": {"a": 3}}], **layout)
    taught, untaught = answer(schema, wish, examples=examples), answer(schema, wish)
    assert taught.text == untaught.text == wish
    assert taught.forward_passes <= 6 < untaught.forward_passes


def test_where_the_examples_disagree_the_model_decides():
    examples = [("a", '{"n": 1}'), ("b", '{"n":1}')]
    for wish in ('{"n": 2}', '{"n":2}'):
        assert answer(record(n=WHOLE), wish, examples=examples).text == wish


@pytest.mark.parametrize(
    ("examples", "wanted"),
    [([], '{"a": 1, "b": 1}'), (shown([[0]], indent=0), '{\n"a"\n:\n1\n,\n"b"\n:\n1\n}')],
    ids=["on one line", "on several"],
)
@pytest.mark.filterwarnings("ignore::dllm_fast.decoding.shapes.Mismatch")
def test_whitespace_in_the_place_of_refused_tokens_does_not_fill_the_masks(examples, wanted):
    """This model would like to write x, or else whitespace, and a single space least."""
    logits = torch.zeros(32, 448)
    for rank, letter in enumerate("x\n\t 1"):
        logits[:, tiny().tokenizer.encode(letter, add_special_tokens=False)] = 9.0 - rank
    model = dataclasses.replace(tiny(), forward=fixed(logits).forward)
    schema = record(a={"enum": [1, 2]}, b={"enum": [1, 2]})
    assert route(model, "q", examples, 32, schema=schema).text == wanted


def test_in_indented_json_a_new_line_may_take_the_place_of_a_refused_token():
    indented = shown([{"people": ["Ann"]}], indent=1)
    wishes = '{\n "people": [x', '{\n "people": [\n  "Tom"\n ]\n}', '{\n "people": []\n}'
    assert answer(PEOPLE, *wishes, examples=indented).text == wishes[1]


def test_required_keys_come_in_the_examples_order_and_optional_ones_in_any():
    schema, wish = record(end=WHOLE, start=WHOLE), '{"start": 3, "end": 9}'
    assert answer(schema, wish, examples=shown([{"start": 1, "end": 2}])).text == wish
    assert answer(schema | {"required": []}, wish, '{"start": 3}').text == wish


@pytest.mark.slow
def test_forcing_a_spelling_never_changes_a_value():
    rng = random.Random(0)
    for _ in range(40):
        (schema, value), layout = draws.schema_and_value(rng), rng.choice(LAYOUTS)
        wish = json.dumps(value, **layout)
        examples = shown([value, draws.changed(rng, value)][rng.randrange(2) :], **layout)
        with warnings.catch_warnings(action="ignore", category=Mismatch):
            found = answer(schema, wish, examples=examples, gen_length=len(wish.encode()) + 2)
        assert found.parsed == value, (schema, examples)


def test_an_example_that_does_not_match_draws_a_warning_that_says_why():
    examples = [("x", '{\n  "a": 1\n}'), ("y", '{"a": "one"}'), ("z", '{"a": 1, "b": 2}')]
    with warnings.catch_warnings(record=True, action="always", category=Mismatch) as caught:
        route(tiny(), "q", examples, 1, schema=record(a=WHOLE))
    second, third = (str(warning.message) for warning in caught)
    assert re.match(r"example 1.* \(at \$\.a: 'one' is not of type", second)
    assert re.match(r"example 2.* only the listed keys", third)
