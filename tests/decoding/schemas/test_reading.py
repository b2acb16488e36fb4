"""A schema is refused only if it is invalid or past a limit, and the error is ours."""

import functools
import socket

import pytest

from tests.decoding.schemas.support import TEXT, WHOLE, answer, grammar, record


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("schema", "error"),
    [
        ('{"type": "string"}', "must be a JSON schema, as a dict, or a pydantic model"),
        ({"enum": {1}}, "is not JSON: .* set"),
        ({"maximum": float("inf")}, "is not JSON"),
        ({"const": "\ud83d"}, "is not valid Unicode"),
        ({"type": "strin"}, "at #/type is not valid: 'strin'"),
        ({"properties": {"a/b": {"minLength": -1}}}, "at #/properties/a~1b/minLength is not valid"),
        ({"anyOf": [{}, {"required": "a"}]}, "at #/anyOf/1/required is not valid"),
        ({"prefixItems": [{"type": "str"}]}, "at #/prefixItems/0/type is not valid"),
        ({"items": {"pattern": "(a"}}, r"at #/items: the pattern '\(a' can't be read"),
        ({"patternProperties": {"[": {}}}, r"at #: the pattern '\[' can't be read"),
        ({"items": {"$ref": "other.json#/a"}}, "at #/items: .* must point to a part of this"),
        ({"$ref": "#/$defs/absent"}, "must point to a part of this schema, .*absent'"),
        ({"$ref": "#/default", "default": {"type": 1}}, "at #/default/type is not valid"),
        ({"$ref": "#/title", "title": "a"}, "at #/title is not valid"),
        ({"$ref": "#"}, "at # refers to itself without end"),
        (False, "allows no value"),
        (WHOLE | {"minimum": 2, "maximum": 1}, "allows no value"),
        (record(a=TEXT | {"enum": [1]}), "its required key 'a' can have no value"),
        ({"description": "a" * 100_000}, "100,019 characters, and the limit is 100,000"),
        ({"pattern": "(a{400}){400}"}, "written out, the schema has more than the limit"),
        (nested(64), "more than 64 levels"),
        (nested(20_000), "more than 64 levels"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) else "",
)
def test_a_bad_schema_is_refused_in_one_line_that_names_the_place(schema, error):
    with pytest.raises(ValueError, match=f"^schema .*{error}") as raised:
        grammar(schema)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "extra",
    [
        {"$schema": "http://json-schema.org/draft-04/schema#", "id": "lamp"},
        {"$schema": "https://example.org/my-own-dialect"},
        {"self": {"vendor": "example", "version": "1-0-0"}},
        {"contentMediaType": "text/plain", "format": "colour"},
        {"description": None, "examples": "on", "deprecated": "since May"},
        {"$ref": "#/more/a", "more": {"a": {"examples": "on"}}},
        {"x-guidance": {"lenient": True}},
        nested(63),
    ],
    ids=range(8),
)
def test_a_keyword_that_constrains_nothing_changes_nothing(extra):
    assert answer({"enum": ["on", "off"], **extra}, '"dim"', '"off"').parsed == "off"


def test_nothing_is_fetched(monkeypatch, tmp_path):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    (file := tmp_path / "a.json").write_text("{}")
    for reference in ("http://localhost/a.json", file.as_uri()):
        with pytest.raises(ValueError, match="since nothing is fetched"):
            grammar({"$ref": reference})
    assert not attempts
