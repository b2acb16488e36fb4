"""What a schema or a pattern is taken to mean, and what is refused."""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
import subprocess
import sys
import warnings
from typing import Literal

import pydantic
import pytest

from dllm_fast import Prompt, Sampler, route
from dllm_fast.decoding.shapes import Mismatch
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from tests.support import tiny
from tests.tokenizers import model_of


def grammar(**settings):
    return resolve(tiny(), "q", (), Options.read(gen_length=4, **settings)).grammar


def keyed(count, keyword="properties"):
    return {keyword: {f"k{i}": {} for i in range(count)}}


def chained(links, depth):
    def link(i):
        return nested(depth, {"$ref": f"#/$defs/{i + 1}"})

    return {"$ref": "#/$defs/0", "$defs": {i: link(i) for i in range(links)} | {links: {}}}


def nested(depth, inner=None):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), inner or {})


@pytest.mark.parametrize(
    ("schema", "error"),
    [
        ('{"type": "string"}', "must be a JSON schema, as a dict, or a pydantic model"),
        ({"enum": {1}}, "is not JSON: .* set"),
        ({"maximum": float("inf")}, "is not JSON"),
        ({"const": "\ud83d"}, "is not valid Unicode"),
        (False, "is false"),
        ({"type": "strin"}, "can't be enforced: Invalid type: strin$"),
        ({"properties": {"a/b": {"uniqueItems": True}}}, "at #/properties/a~1b: .*'uniqueItems'"),
        ({"anyOf": [{}, {"maxlength": 2}]}, "at #/anyOf/1: .* did you mean 'maxLength'"),
        ({"$defs": {"a": {"nullable": True}}}, "'nullable' can't be enforced"),
        ({"x-guidance": {"lenient": True}}, "'x-guidance' can't be enforced"),
        ({"type": "integer", "format": "int32"}, "'int32' can't be enforced"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"minProperties": 2}, "'minProperties' can't be enforced above 1"),
        ({"enum": [[2**53 + 1]]}, "'enum' can't be enforced past 2"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"pattern": "(?=a)"}, "look-around"),
        ({"$ref": "other.json#/a"}, "must point within the schema"),
        ({"$ref": "#/default", "default": {"typo": 1}}, "must point within the schema"),
        ({"$ref": "#/$defs/absent"}, "absent' does not exist"),
        ({"$ref": "#"}, "no token matches"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"description": "a" * 100_000}, "100,019 characters, and the limit is 100,000"),
        (keyed(401), "an object has 401 properties, and the limit is 400"),
        ({"allOf": [keyed(400)] * 6}, "2,400 keys under 'properties' in all"),
        (keyed(51, "patternProperties"), "51 keys under 'patternProperties'"),
        ({"required": [*map(str, range(2001))]}, "2,001 keys under 'required'"),
        ({"anyOf": [{"pattern": "a" * 5001}] * 2}, "10,002 characters under 'pattern'"),
        (chained(3000, 0), "6,001 levels deep through"),
        (chained(40, 55), "levels deep through"),
        ({"$ref": "#/$defs/a/default", "$defs": {"a": {"default": {}}}}, "must point within"),
        ({"$ref": "#/$defs/a%2Fdefault", "$defs": {"a": {"default": {}}}}, "must point within"),
        ({"$defs": [{"typo": 1}]}, "must be an object"),
        ({"type": "integer", "const": 1e22}, "past 2"),
        ({"items": {"pattern": "^a*+a$"}}, r"at #/items: .* has '\*\+'"),
        (nested(64), "more than 64 levels"),
        (nested(20_000), "more than 64 levels"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_schema_is_refused_in_one_line_that_names_the_cause(schema, error):
    with pytest.raises(ValueError, match=f"^schema .*{error}") as raised:
        grammar(schema=schema)
    assert "\n" not in str(raised.value)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("regex", "error"),
    [
        ("", "isn't empty"),
        (re.compile("a"), "must be a pattern, as text"),
        ("(a", "is not valid: missing"),
        (r"(a)\1", "backreferences"),
        (r"a\b", "lookarounds"),
        ("(?x)a # b", r"has '\(\?x'"),
        ("[^+--a]", "has '--'"),
        ("a++a", r"has '\+\+'"),
        (r"[^\s\S]", "no token matches"),
        ("a" * 10_001, "the limit is 10,000"),
    ],
    ids=lambda x: str(x)[:12],
)
def test_a_bad_pattern_is_refused(regex, error):
    with pytest.raises(ValueError, match=f"^regex .*{error}"):
        grammar(regex=regex, template="{input}\n{output}")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(schema=True), "regex"),
        (dict(choices=["a", "b"]), "choices"),
        (dict(template="{input} {a}", blanks={"a": 2}), "blanks"),
        (dict(sampler=Sampler(order="entropy")), "order 'entropy'"),
        (dict(sampler=Sampler(order=lambda c, t, m: c)), r"order '<lambda>\(\)'"),
        (dict(sampler=Sampler(ban_eos=True)), "ban_eos"),
        (dict(sampler=Sampler(defer_eos=True)), "defer_eos"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=f"so {named} can't apply"):
        Options.read(regex="a", **settings)


def test_a_model_or_a_prompt_that_cannot_be_used_is_refused():
    wordpiece = model_of("wordpiece").tokenizer
    for changes, error in (
        (dict(tokenizer=wordpiece), "can't use this model's tokenizer, .* WordPiece"),
        (dict(tokenizer=None), "regex needs a model with a tokenizer"),
        (dict(eos_ids=()), "and eos_ids"),
    ):
        with pytest.raises(ValueError, match=error):
            route(dataclasses.replace(tiny(), **changes), Prompt([1]), gen_length=2, regex="a")
    prompt = Prompt.from_text(tiny(), "q", template="{input} {a}", blanks={"a": 2})
    with pytest.raises(ValueError, match="so blanks can't apply"):
        route(tiny(), prompt, regex="a")


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of re, about what sets may come to mean
@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w", r"\W", r"[^\w-]", r"\s", r"[\S]", r"\d", r"\D", ".", "(?i)é", r"^a\Z", "a{,2}"),
        *("{a}", "a{}", r"\{2}", "[[:a]", "[a&&b]", "[~~/]", "[]a]", "[^]a]", r"\<", "/", "\n"),
        *(r"\\w", r"\++", "[+]+", '"', "\\\n", "a|", r"\/", "\t"),
    ],
)
def test_a_pattern_means_what_it_does_in_python(pattern):
    texts = [
        *'aAbÉ_-1٣½\u0301 \x1c\xa0\n\r\t[]:&~/<"+',
        "",
        "aa",
        "aaa",
        "{a}",
        "a{}",
        "{2}",
        r"\w",
    ]
    matches = grammar(regex=pattern).matches
    assert [*filter(matches, texts)] == [text for text in texts if re.fullmatch(pattern, text)]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind", description="Who lives here.")
    next_door: "Home | None" = None


A = {"properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, '{"a": 1}', '{"a": 1, "b": 2}'),
        (A | {"additionalProperties": True}, '{"a": 1, "b": 2}', r'{"\u0061": "x"}'),
        (A | {"required": ["b"]}, '{"b": 2}', "{}"),
        ({"allOf": [A, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', '{"a": ""}'),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"properties": {"not": {"uniqueItems": False, "x-order": 1}}}, '{"not": 1}', '{"not":1}'),
        (Home, '{"pet": {"kind": "cat"}, "next_door": {"pet": {"kind": "dog"}}}', '{"pet": {}}'),
        (keyed(400), '{"k7": 1, "k399": 2}', '{"k8": 1, "k7": 2}'),
        (chained(8, 58), "[[]]", "["),
        ({"pattern": r"^\W[^\w]\D$"}, '"---"', '"-é-"'),
        ({"pattern": r"^\d[\w/]\p{Lu}{$"}, '"1/É{"', '"٣/É{"'),
        ({"format": "date-time"}, '"2024-02-29T23:59:59.5Z"', '"2024-02-28T23:59:60Z"'),
        (True, "[null]", "nothing"),
        (nested(63), "[[]]", "["),
    ],
    ids=range(14),
)
def test_what_a_schema_allows(schema, good, bad):
    before = repr(schema)
    matches = grammar(schema=schema).matches
    assert (matches(good), matches(bad), repr(schema)) == (True, False, before)


def test_a_date_is_one_of_the_calendar():
    def exists(text):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(text)

    years = "0000", "0004", "0100", "1000", "1900", "2000", "2010", "2023", "2024"
    days = "01-31", "02-00", "02-19", "02-28", "02-29", "02-30", "04-31", "12-29", "13-01"
    texts = [f"{year}-{day}" for year in years for day in days]
    matches = grammar(schema={"type": "string", "format": "date"}).matches
    assert [text for text in texts if matches(f'"{text}"')] == [*filter(exists, texts)]


def test_an_example_that_does_not_match_draws_a_warning():
    examples = [("x", json.dumps({"a": 1}, indent=2)), ("y", '{"a": "one"}'), ("z", "one")]
    with warnings.catch_warnings(record=True, action="always", category=Mismatch) as caught:
        route(tiny(), "q", examples, 1, schema=A)
    assert [str(w.message).split("'s output")[0] for w in caught] == ["example 1", "example 2"]


def test_only_a_grammar_needs_llguidance():
    code = "import sys; from dllm_fast.decoding import grammar; print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
