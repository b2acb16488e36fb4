"""The grammar allows every ordinary spelling of a valid value, and what it enforces is exact."""

import contextlib
import datetime
import itertools
import json
import random
import re
from fractions import Fraction

import jsonschema
import pytest

from tests.decoding.schemas import draws
from tests.decoding.schemas.support import TEXT, WHOLE, answer, grammar, record


def is_valid(schema, value):
    checker = jsonschema.FormatChecker(draws.FORMATS)
    return jsonschema.Draft202012Validator(schema, format_checker=checker).is_valid(value)


@pytest.mark.parametrize("seed", range(4))
def test_a_valid_value_is_allowed_in_any_ordinary_spelling_and_an_invalid_one_in_none(seed):
    rng, barred = random.Random(seed), 0
    for _ in range(30):
        schema, value = draws.schema_and_value(rng)
        compiled = grammar(schema)
        assert is_valid(schema, value)
        for text in {draws.spelling(rng, value) for _ in range(4)}:
            assert compiled.matches(text), (schema, text)
            assert compiled.shape.parse(text) == value
        for other in (draws.changed(rng, value) for _ in range(6)):
            if not is_valid(schema, other):
                with pytest.raises(ValueError, match=r"^at \$"):
                    compiled.shape.parse(text := draws.spelling(rng, other))
                assert "1e-07" in text or not compiled.matches(text), (schema, text)
                barred += 1
    assert barred > 60


A = {"properties": {"a": WHOLE}}
AB = {"properties": {"a": WHOLE, "b": WHOLE}}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
MANY = {"properties": {f"k{i}": WHOLE for i in range(400)}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, '{"a": 1}', '{"a": 1, "b": 2}'),
        (A | {"additionalProperties": True}, '{"b": 2, "a": 1}', r'{"\u0061": "x"}'),
        (A | {"required": ["b"]}, '{"b": 2}', "{}"),
        ({"type": "object", "properties": {}}, '{"b": 2}', "[]"),
        ({"properties": {}, "additionalProperties": False}, "{}", '{"b": 2}'),
        (AB, '{"b": 1, "a": 2}', '{"a": 1, "a": 2}'),
        (AB | {"minProperties": 2}, '{"b": 1, "a": 2}', '{"a": 1}'),
        (AB | {"maxProperties": 1}, '{"b": 1}', '{"b": 1, "a": 2}'),
        (MANY, '{"k399": 1, "k7": 2}', '{"k400": 1}'),
        ({"allOf": [A, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', '{"a": ""}'),
        ({"anyOf": [record(a=WHOLE, b=WHOLE), record(b=TEXT)]}, '{"b": 1, "a": 2}', '{"b": 1}'),
        ({"propertyNames": {"pattern": "^[a-z]+$"}}, '{"ab": 1}', '{"a1": 1}'),
        ({"propertyNames": {"enum": ["a", "b"]}}, '{"b": 1}', '{"c": 1}'),
        ({"anyOf": [{"not": {}}, TEXT]}, '"a"', "1"),
        (TEXT | {"nullable": True}, "null", "1"),
        (WHOLE | {"format": "uint", "minimum": 0}, "7", "-7"),
        (DRAFT_4 | {"const": 1}, "1", "2"),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
        ({"items": [WHOLE, TEXT], "additionalItems": False}, '[1, "a"]', '[1, "a", 2]'),
        ({"enum": [2**64 + 1]}, "18446744073709551617", "18446744073709551616"),
        ({"type": "number", "minimum": 0}, "1e-07", "-1e-07"),
        ({"minimum": 1e-6, "maximum": 1}, "1e-3", "1e3"),
        ({"exclusiveMinimum": 0}, "2.5E+16", "0.0"),
        (WHOLE | {"maximum": 2**63 - 1}, str(2**63 - 1), str(2**63)),
        ({"const": "\x01\x7f"}, r'"\u0001\u007f"', r'"\u0001"'),
        (TEXT | {"maxLength": 1}, r'"\ud83d\ude00"', r'"\ud83d"'),
        ({"pattern": r"^\d[\w/]\p{Lu}{$"}, '"1/É{"', '"٣/É{"'),
        ({"pattern": r"^(?<n>[\w-.])[^]\u{1F600}$"}, r'"-\n😀"', r'",\n😀"'),
        ({"pattern": "^(?!-)[a-z-]+$"}, '"a-b"', '"a b"'),
        ({"format": "date-time"}, '"2024-02-29T23:59:59.5Z"', '"2024-02-28T23:59:60Z"'),
        ({"items": {"$ref": "#"}, "type": "array"}, "[[], [[]]]", "[[1]]"),
        (True, "[null]", "nothing"),
        (True, f"[\n{' ' * 80}1]", f"[\n{' ' * 81}1]"),
        (True, "[\n\n1]", "[\n\n\n1]"),
    ],
    ids=lambda x: x[:24] if isinstance(x, str) else "",
)
def test_what_a_schema_allows(schema, good, bad):
    before = repr(schema)
    compiled = grammar(schema)
    assert (compiled.matches(good), compiled.matches(bad), repr(schema)) == (True, False, before)
    assert compiled.shape.parse(good) == json.loads(good)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("step", [None, 3, 0.25])
def test_bounds_and_steps_are_exact_at_their_edges(kind, step):
    edges = [-100, -10.5, -1, -0.25, 0, 0.001, 0.5, 1, 9.99, 10, 1234.5]
    near = {Fraction(str(x)) + Fraction(i, 1000) for x in edges for i in range(-2, 3)}
    near |= {Fraction(int(x) + i) for x in edges for i in range(-2, 3)}
    rng = random.Random(0)
    for low, high in rng.sample([*itertools.combinations_with_replacement(edges, 2)], 20):
        own = {"type": kind} | ({"multipleOf": step} if step else {})
        own[rng.choice(["minimum", "exclusiveMinimum"])] = low
        own[rng.choice(["maximum", "exclusiveMaximum"])] = high
        schema = {"anyOf": [{"type": "null"}, own]}
        matches = grammar(schema).matches
        for value in (int(x) if x.denominator == 1 else float(x) for x in near):
            texts = {repr(value), f"{value:.4f}"} if kind == "number" else {repr(value)}
            assert set(map(matches, texts)) == {is_valid(schema, value)}, (schema, value)


def test_a_number_with_an_exponent_is_allowed_wherever_its_value_is_within_the_bounds():
    edges = [-2.5e16, -0.5, -5e-05, 0, 2.5e-07, 5e-05, 0.5, 20, 1e16, 2.5e16]
    sizes = [
        2.4e-07,
        2.5e-07,
        2.51e-07,
        4.9e-05,
        5e-05,
        5.1e-05,
        1e-300,
        1e16,
        2.5e16,
        2.6e16,
        3e99,
    ]
    rng = random.Random(0)
    for low, high in rng.sample([*itertools.combinations(edges, 2)], 20):
        schema = {"type": "number"}
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
        matches = grammar(schema).matches
        for value in (sign * size for size in sizes for sign in (1, -1)):
            # Digits that are within the bounds by themselves leave the exponent to the validator.
            if not is_valid(schema, float(repr(value).partition("e")[0])) or is_valid(
                schema, value
            ):
                spellings = repr(value), repr(value).replace("e-0", "E-").replace("+", "")
                assert set(map(matches, spellings)) == {is_valid(schema, value)}, (schema, value)
    rate = record(lr={"type": "number", "exclusiveMinimum": 0, "maximum": 1})
    assert answer(rate, '{"lr": 5e-05}', '{"lr": 0.5}').parsed == {"lr": 5e-05}


@pytest.mark.parametrize(
    "pattern",
    [
        *('^[^"]*$', r"^[^\\]*$", r"^[^\n]*$", r'^[^<>:"/\\|?*]+$', "^.$", "^..$", r"^\S+$"),
        *("^[ -~]+$", "^[^é]$", "^(a|\\\\)n$", "u", "^a|b$", r"^\x01$", r"^[\t/]{2}$", "^$", ""),
    ],
)
def test_a_pattern_speaks_of_characters_and_not_of_their_escapes(pattern):
    matches = grammar(TEXT | {"pattern": pattern}).matches
    letters = ["", *'abnu"\\/\n\t\x01é😀']
    for text in map("".join, itertools.product(letters, repeat=2)):
        wanted = bool(re.search(pattern.replace("$", r"\Z"), text))
        assert {matches(json.dumps(text, ensure_ascii=x)) for x in (True, False)} == {wanted}, text


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [0.5, 1, 1.5]},
        {"type": "number", "enum": [1, 10]},
        {"anyOf": [{"type": "number", "const": x} for x in (1, 1.5)]},
    ],
    ids=range(3),
)
def test_a_whole_constant_among_real_numbers_may_have_a_point(schema):
    for text in ('{"speed": 1}', '{"speed": 1.0}'):
        assert answer(record(speed=schema), text, gen_length=24).text == text


@pytest.mark.parametrize(
    ("name", "pattern", "good", "bad"),
    [
        ("time", r"^\d\d:\d\d(?::\d\d)?$", "09:30", "29:30"),
        ("date-time", r"^[\d-]+T\d\d:\d\dZ$", "2031-05-06T09:30Z", "2031-02-30T09:30Z"),
        ("date-time", "^2031", "2031-05-06T09:30:00Z", "2031-05-06T09:30:00"),
    ],
    ids=range(3),
)
def test_a_pattern_of_a_whole_time_decides_about_its_zone_and_seconds(name, pattern, good, bad):
    compiled = grammar(TEXT | {"format": name, "pattern": pattern})
    assert (compiled.matches(f'"{good}"'), compiled.matches(f'"{bad}"')) == (True, False)
    assert compiled.shape.parse(f'"{good}"') == good
    with pytest.raises(ValueError, match="is not a"):
        compiled.shape.parse(f'"{bad}"')


def test_a_date_is_one_of_the_calendar():
    def exists(text):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(text)

    years = "0000", "0004", "0100", "1000", "1900", "2000", "2010", "2023", "2024"
    days = "01-31", "02-00", "02-19", "02-28", "02-29", "02-30", "04-31", "12-29", "13-01"
    texts = [f"{year}-{day}" for year in years for day in days]
    matches = grammar(TEXT | {"format": "date"}).matches
    assert [text for text in texts if matches(f'"{text}"')] == [*filter(exists, texts)]


def chained(links, **more):
    """Arrays within arrays, through so many references."""
    defined = {i: {"items": {"$ref": f"#/$defs/{i + 1}"}} | more for i in range(links)}
    return {"$ref": "#/$defs/0", "$defs": defined | {links: {}}}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (chained(1200, type="array"), "[[[]]]"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]}, "7"),
        ({"prefixItems": [{}] * 3000}, "[1, 2]"),
        ({"items": WHOLE, "maxItems": 10**9}, "[1, 2]"),
        (TEXT | {"maxLength": 2**31}, '"a"'),
        ({"type": "number", "maximum": 1e308, "multipleOf": 1e-12}, "2.5"),
        ({"pattern": "^[ab]*a[ab]{400}$|^c$"}, '"c"'),
        (record(**{f"k{i}": WHOLE for i in range(1500)}) | {"type": ["object", "null"]}, "null"),
    ],
    ids=range(8),
)
def test_a_schema_that_is_too_much_for_a_grammar_is_still_decoded(schema, text):
    assert answer(schema, text).parsed == json.loads(text)
