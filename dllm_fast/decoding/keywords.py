"""Holds a JSON schema to the keywords that llguidance enforces, since it skips unknown ones."""

import difflib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from dllm_fast.decoding.patterns import MAX_PATTERN, in_rust

MAX_DEPTH = 64  # levels of JSON
MAX_OBJECT = 400  # properties of one object, any of which the parser may have to expect at once
# llguidance follows references by recursion, and overflows a stack of 8 MB at about 1,500 levels.
MAX_CHAIN = 500
# In all of a schema. The time to compile them grows faster than they do.
MAX_IN_ALL = {"properties": 2000, "required": 2000, "patternProperties": 50, "pattern": MAX_PATTERN}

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

_STEP = rf"/(?:{'|'.join(map(re.escape, _BY_NAME))})/[^/]*|/(?:{'|'.join(_NESTING)})(?:/\d+)?"
_TO_A_SUBSCHEMA = re.compile(rf"#(?:[\w.-]+|(?:{_STEP})*)")

# llguidance's formats have a year 0, a 29 February in every year, and a 60th second.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DAY = f"^({_YEAR}-((0[13-9]|1.)-..|02-([01].|2[0-8]))|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_REAL = {"date": _DAY, "date-time": f"{_DAY}...:..:[0-5]", "time": "^..:..:[0-5]"}


class _Place(NamedTuple):
    pointer: str = "#"
    depth: int = 1
    base: int = 0  # tells apart the subschemas with an "$id", where references start anew

    def below(self, step: object) -> "_Place":
        return self._replace(pointer=f"{self.pointer}/{step}")


def _levels(value: Any) -> Iterator[list[Any]]:
    """Yield the values of a JSON document, one depth at a time."""
    level = [value]
    while level:
        yield level
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        )
        level = [inner for values in nested for inner in values]


@functools.lru_cache(maxsize=64)
def enforceable(text: str) -> str:
    """Check a schema's JSON text, and return it as llguidance is to see it."""
    root = json.loads(text)
    if sum(1 for _ in _levels(root)) > MAX_DEPTH:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep")
    if root is False:
        raise ValueError("schema is false, so no answer can match it")
    root = {} if root is True else root
    found = list(_subschemas(root, _Place()))
    nodes = [node for _, node in found]
    _check_totals(found)
    for place, node in found:
        try:
            if fault := next(_faults(node), None):
                raise ValueError(fault)
            _rewrite(node)
        except ValueError as error:
            raise ValueError(f"schema at {place.pointer:.200}: {error}") from None
    # Keys that nobody asked for only use up masks. But closed objects don't intersect as open do.
    if not any(map(_intersects, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    return json.dumps(root | {"x-guidance": _AS_JSON_DUMPS})


def _check_totals(found: list[tuple[_Place, Json]]) -> None:
    for keyword, most in MAX_IN_ALL.items():
        values = (node.get(keyword) for _, node in found)
        if (size := sum(len(x) for x in values if isinstance(x, dict | list | str))) > most:
            unit = "characters" if keyword == "pattern" else "keys"
            raise ValueError(
                f"schema has {size:,} {unit} under {keyword!r} in all, and the limit is {most:,}"
            )
    # No chain follows a reference twice, so none is longer than their deepest uses together.
    uses = sorted((at.depth, at.base, str(node["$ref"])) for at, node in found if "$ref" in node)
    if (chain := sum({(base, to): depth for depth, base, to in uses}.values())) > MAX_CHAIN:
        raise ValueError(
            f'schema may nest {chain:,} levels deep through "$ref", and the limit is {MAX_CHAIN}'
        )


def _rewrite(node: Json) -> None:
    node.pop("$schema", None)  # under an old draft's name, newer keywords would be skipped
    node.pop("uniqueItems", None)
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = in_rust(pattern, narrow=True)
    elif real := _REAL.get(str(node.get("format"))):
        node.setdefault("pattern", real)


def _named(node: Json, keyword: str) -> Json:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _subschemas(node: Any, place: _Place) -> Iterator[tuple[_Place, Json]]:
    if isinstance(node, list):
        for i, inner in enumerate(node):
            yield from _subschemas(inner, place.below(i))
    elif isinstance(node, dict):
        place = place._replace(base=id(node)) if "$id" in node else place
        yield place, node
        place = place._replace(depth=place.depth + 1)
        for keyword, value in node.items():
            if keyword in _NESTING:
                yield from _subschemas(value, place.below(keyword))
            elif keyword in _BY_NAME:
                for name, inner in _named(node, keyword).items():
                    step = name[:40].replace("~", "~0").replace("/", "~1")  # as in a JSON pointer
                    yield from _subschemas(inner, place.below(f"{keyword}/{step}"))


def _faults(node: Json) -> Iterator[str]:
    """Yield the faults that llguidance would let pass, or would refuse without saying where."""
    for keyword, value in node.items():
        remark = keyword in _REMARKS or (keyword.startswith("x-") and keyword != "x-guidance")
        if not (remark or keyword in _ENFORCED or (keyword, value) == ("uniqueItems", False)):
            nearest = difflib.get_close_matches(keyword, _ENFORCED, 1, 0.85)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "remove it"
            yield f"the keyword {keyword!r:.80} can't be enforced; {advice}"
        if keyword in _BY_NAME and not isinstance(value, dict):
            yield f"{keyword!r} must be an object, got {value!r:.80}"
        if keyword in ("const", "enum", *_BOUNDS):
            kind = int if keyword in _BOUNDS else int | float  # 1e308 is a common bound
            numbers = (x for level in _levels(value) for x in level if isinstance(x, kind))
            if large := next((x for x in numbers if abs(x) > 2**53), None):
                yield f"{keyword!r} can't be enforced past 2^53, and holds {large!s:.80}"
    if (count := len(_named(node, "properties"))) > MAX_OBJECT:
        yield f"an object has {count:,} properties, and the limit is {MAX_OBJECT}"
    if not _TO_A_SUBSCHEMA.fullmatch(unquote(str(reference := node.get("$ref", "#")))):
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
