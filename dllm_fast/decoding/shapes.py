"""What an answer must match: a JSON schema or a pattern, checked without a model.

llguidance skips keywords that it doesn't know, and reads a pattern as Rust does. So here a schema
is held to the keywords that it enforces, and a pattern is rewritten to mean what it does in Python.
"""

import difflib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dllm_fast.checks import check_unicode

MAX_SCHEMA, MAX_DEPTH, MAX_PATTERN = 100_000, 64, 10_000  # characters, levels, characters
# In all of a schema. The time to compile them grows with their square.
MAX_KEYS = {"properties": 2000, "patternProperties": 50}
MAX_OBJECT = 400  # properties of one object, any of which the parser may have to expect at once

Json = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = ("allOf", "anyOf", "oneOf")
_NESTING = (*_COMBINING, "additionalProperties", "items", "prefixItems", "additionalItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ENFORCED = {
    *("$ref", "type", "const", "enum", "properties", "patternProperties", "required"),
    *("minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", *_BOUNDS, *_NESTING),
}
_REMARKS = {
    *("$schema", "$id", "$anchor", "$defs", "definitions", "$comment", "title", "description"),
    *("default", "example", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
}
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}

# Fixed spacing lets the grammar force the keys. Without \u a key has one spelling, so no additional
# property can pose as a listed one.
_AS_JSON_DUMPS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'nrbtf\\"',
}

_WORD, _SPACE = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
_IN_RUST = {
    **{r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]"},
    **{r"\Z": r"\z", r"\<": "<", r"\>": ">", "/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"},
    **{"{,": "{0,", "{": r"\{", "[": r"\[", "&": r"\&", "~": r"\~"},
}
_OUTSIDE_A_CLASS = re.compile(
    r"(?P<members>\[\^?\]?(?:\\.|[^\]\\])*\])|\\.|\{,(?=\d*\})|\{(?!\d+,?\d*\})|[/\n\r]", re.DOTALL
)
_INSIDE_A_CLASS = re.compile(r"\\.|[\[&~/\n\r]", re.DOTALL)
# Comments in verbose mode, and possessive repeats, which Rust reads as a repeat of a repeat.
_MISREAD = re.compile(r"\(\?[a-z]*x|(?:[*+?]|\{[\d,]+\})\+")


class Mismatch(UserWarning):
    """An example shows what the answer isn't allowed to be."""


class OrText(NamedTuple):
    """For a tool call that is optional: an object of this schema, or text that opens with no {."""

    schema: Any


@dataclass(frozen=True)
class Shape:
    """A checked schema or pattern. Equal ones share their compiled grammars."""

    setting: str  # "schema" or "regex"
    rule: str  # its right-hand side in llguidance's Lark
    or_text: bool = False
    given: Any = field(default=None, compare=False)  # as a run stores it
    parse: Callable[[str], Any] | None = field(default=None, compare=False)

    def lark(self, lead: bool) -> str:
        """With `lead`, a space may come first."""
        space = '" "? ' * lead
        if self.setting == "regex":  # one lexeme, since the lexer never gives a space back
            return f"start: VALUE\nVALUE: {space}{self.rule}"
        start = f"{space}value"
        if self.or_text:
            start = f"/[{_SPACE}]*([^{{{_SPACE}](?s:.*))?/ | /[{_SPACE}]+/? value"
        return f"start: {start}\nvalue: {self.rule}"

    def respaced(self, text: str) -> str:
        """JSON as an answer would write it. Other text stays as it is."""
        try:
            return json.dumps(json.loads(text), ensure_ascii=False) if self.parse else text
        except (ValueError, RecursionError):
            return text


SchemaLike = Mapping[str, Any] | bool | type | OrText | Shape


def read_schema(path: str | Path) -> Any:
    try:
        schema = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema in {path} is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise ValueError(f"the schema in {path} must be a JSON object, got {schema!r:.80}")
    return schema


def schema_shape(schema: SchemaLike) -> Shape:
    if isinstance(schema, Shape):
        return schema
    or_text = isinstance(schema, OrText)
    given: Any = schema.schema if isinstance(schema, OrText) else schema
    parse = json.loads
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given, parse = given.model_json_schema(), given.model_validate_json
    if not isinstance(given, Mapping | bool):
        raise ValueError(
            f"schema must be a JSON schema, as a dict, or a pydantic model, got {given!r:.80}"
        )
    try:
        text = json.dumps(
            dict(given) if isinstance(given, Mapping) else given,
            ensure_ascii=False,
            allow_nan=False,
        )
    except RecursionError:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not JSON: {error}") from None
    _check_size("schema", text, MAX_SCHEMA)
    return Shape("schema", f"%json {_enforceable(text)}", or_text, json.loads(text), parse)


def _check_size(setting: str, text: str, most: int) -> None:
    if len(text) > most:
        raise ValueError(f"{setting} has {len(text):,} characters, and the limit is {most:,}")
    check_unicode(setting, text)


def _levels(value: Any) -> Iterator[list[Any]]:
    """The values of a JSON document, by depth."""
    level = [value]
    while level:
        yield level
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        )
        level = [inner for values in nested for inner in values]


@functools.lru_cache(maxsize=64)
def _enforceable(text: str) -> str:
    """The schema as llguidance is to see it."""
    root = json.loads(text)
    if sum(1 for _ in _levels(root)) > MAX_DEPTH:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep")
    if root is False:
        raise ValueError("schema is false, so no answer can match it")
    root = {} if root is True else root
    nodes = []
    for place, node in _subschemas(root, "#"):
        if fault := next(_faults(node), None):
            raise ValueError(f"schema at {place:.200}: {fault}")
        node.pop("$schema", None)  # under an old draft's name, newer keywords would be skipped
        node.pop("uniqueItems", None)
        nodes.append(node)
    for keyword, most in MAX_KEYS.items():
        if (count := sum(len(_named(node, keyword)) for node in nodes)) > most:
            raise ValueError(f"schema has {count:,} {keyword} in all, and the limit is {most:,}")
    # Keys that nobody asked for only use up masks. But closed objects don't intersect as open do.
    if not any(map(_intersects, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    return json.dumps(root | {"x-guidance": _AS_JSON_DUMPS})


def _named(node: Json, keyword: str) -> Json:
    """A value of the wrong type is for llguidance to refuse."""
    return value if isinstance(value := node.get(keyword), dict) else {}


def _subschemas(node: Any, place: str) -> Iterator[tuple[str, Json]]:
    if isinstance(node, list):
        for i, inner in enumerate(node):
            yield from _subschemas(inner, f"{place}/{i}")
    elif isinstance(node, dict):
        yield place, node
        for keyword, value in node.items():
            if keyword in _NESTING:
                yield from _subschemas(value, f"{place}/{keyword}")
            elif keyword in _BY_NAME:
                for name, inner in _named(node, keyword).items():
                    step = name[:40].replace("~", "~0").replace("/", "~1")  # as in a JSON pointer
                    yield from _subschemas(inner, f"{place}/{keyword}/{step}")


def _faults(node: Json) -> Iterator[str]:
    """What llguidance would let pass, and what it would refuse without saying where."""
    for keyword, value in node.items():
        remark = keyword in _REMARKS or (keyword.startswith("x-") and keyword != "x-guidance")
        if not (remark or keyword in _ENFORCED or (keyword, value) == ("uniqueItems", False)):
            nearest = difflib.get_close_matches(keyword, _ENFORCED, 1, 0.85)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "remove it"
            yield f"the keyword {keyword!r:.80} can't be enforced; {advice}"
        if keyword in ("const", "enum", *_BOUNDS):
            integers = (x for level in _levels(value) for x in level if isinstance(x, int))
            if large := next((x for x in integers if abs(x) > 2**53), None):
                yield f"{keyword!r} can't be enforced past 2^53, and holds {large!s:.80}"
    if (count := len(_named(node, "properties"))) > MAX_OBJECT:
        yield f"an object has {count:,} properties, and the limit is {MAX_OBJECT}"
    if "$ref" in node:
        reference = str(node["$ref"])
        start, *steps = reference.split("/")
        if not start.startswith("#") or (steps and steps[0] not in (*_BY_NAME, *_NESTING)):
            yield f'"$ref" must point within the schema, as "#/$defs/a" does, got {reference!r:.80}'
    if "format" in node and "string" not in str(node.get("type", "string")):
        yield f"the format {node['format']!r:.80} can't be enforced, since it is not a string's"
    if isinstance(least := node.get("minProperties"), int | float) and least > 1:
        yield "'minProperties' can't be enforced above 1, since a key may repeat; use 'required'"


def _intersects(node: Json) -> bool:
    enforced = (node.keys() & _ENFORCED) - {"type"}
    several = isinstance(parts := node.get("allOf"), list) and len(parts) > 1
    return (
        several or "oneOf" in node or (len(enforced) > 1 and bool(enforced & {"$ref", *_COMBINING}))
    )


def _lists_its_keys(node: Json) -> bool:
    listed, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(key) in listed for key in required)
        and not node.keys() & _ABOUT_OTHER_KEYS
    )


def regex_shape(pattern: str) -> Shape:
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"regex must be a pattern, as text that isn't empty, got {pattern!r:.80}")
    _check_size("regex", pattern, MAX_PATTERN)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"regex {pattern!r:.80} is not valid: {error}") from None
    if misread := _MISREAD.search(_OUTSIDE_A_CLASS.sub("_", pattern)):
        raise ValueError(f"regex {pattern!r:.80} has {misread[0]!r}, which can't be enforced")
    return Shape("regex", f"/{_OUTSIDE_A_CLASS.sub(_in_rust, pattern)}/", given=pattern)


def _in_rust(piece: re.Match[str]) -> str:
    if piece.lastgroup == "members":
        return "[" + _INSIDE_A_CLASS.sub(_in_rust, piece[0][1:])
    return _IN_RUST.get(piece[0], piece[0])
