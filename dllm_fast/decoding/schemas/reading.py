"""Reads a JSON schema: checks it against its draft and our limits, and resolves its references."""

import graphlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dllm_fast.checks import check_unicode
from dllm_fast.decoding.schemas.formats import beside_pattern
from dllm_fast.decoding.schemas.patterns import compile_pattern, unrolled_size
from dllm_fast.extras import require

MAX_SCHEMA = 100_000  # characters
MAX_DEPTH = 64  # levels of JSON

Json = dict[str, Any]

IN_EVERY_DRAFT = ("const", "dependencies")  # people write these whichever draft they name
# Draft 4's exclusive bounds are switches on the others, so it has no validators for them.
_ALWAYS_READ = (*IN_EVERY_DRAFT, "exclusiveMinimum", "exclusiveMaximum")

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# The keywords that hold subschemas. Those of the first group apply them to the same value.
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
_NESTING = (
    *(*_IN_PLACE, "dependencies", "$defs", "definitions"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "prefixItems", "items", "additionalItems", "unevaluatedItems", "contains"),
)
_BY_NAME = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)
# These constrain nothing. One of another type is a common slip, so it is dropped and not refused.
_ANNOTATIONS = {
    **dict.fromkeys(("title", "description", "$comment"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
}


class InvalidSchema(ValueError):
    """Raised for a schema that breaks the rules of every draft of JSON Schema."""


@dataclass(frozen=True, eq=False)
class Schema:
    """A checked schema. Get one from `read`, and never change it."""

    root: Json | bool
    size: int  # its characters, and what the repeats of its patterns add to them
    draft: Any  # jsonschema's validator class
    nodes: list[Json]  # the root and every subschema
    targets: dict[int, Json | bool]  # what each "$ref" points to, by the id of its subschema
    patterns: dict[str, Any]  # each one compiled

    def keywords(self, node: Json) -> Json:
        """Return the keywords of a subschema that constrain a value under this draft."""
        known = self.draft.VALIDATORS
        if "$ref" in node and "dependentSchemas" not in known:  # up to draft 7 it hid its siblings
            return {"$ref": node["$ref"]}
        return {name: x for name, x in node.items() if name in known or name in _ALWAYS_READ}


def as_text(schema: Json | bool) -> str:
    """Return a schema as JSON text, which can be a cache's key, or raise if it isn't JSON."""
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not JSON: {error}") from None


def levels(value: Any) -> Iterator[list[Any]]:
    """Yield the values of a JSON document, one depth at a time."""
    level = [value]
    while level:
        yield level
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        )
        level = [inner for values in nested for inner in values]


def read(text: str, *, of_a_tool: bool = False) -> Schema:
    """Return the schema in this JSON text, or raise an error that names the place of a fault.

    OpenAPI's `nullable` counts in a schema that names no draft. In the schema `of_a_tool` it always
    counts, since Rust's MCP servers write it beside a draft's name.
    """
    if len(text) > MAX_SCHEMA:
        raise ValueError(f"schema has {len(text):,} characters, and the limit is {MAX_SCHEMA:,}")
    check_unicode("schema", text)
    root = json.loads(text)
    if sum(1 for _ in levels(root)) > MAX_DEPTH:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep")
    _drop_bad_annotations(root)
    reader = _Reader(root, len(text), of_a_tool)
    return Schema(root, reader.size, reader.draft, reader.nodes, reader.targets, reader.patterns)


def _drop_bad_annotations(root: Any) -> None:
    nodes = [root] if isinstance(root, dict) else []
    for node in nodes:
        for name, kind in _ANNOTATIONS.items():
            if name in node and not isinstance(node[name], kind):
                del node[name]
        nodes += (inner for _, _, inner in _subschemas(node))


def _step(name: object) -> str:
    """Return a key or an index as a step of a JSON pointer."""
    return "/" + str(name)[:60].replace("~", "~0").replace("/", "~1")


def _fault(draft: Any, schema: Any, place: str) -> InvalidSchema | None:
    """Return the first way in which `schema` breaks the rules of `draft`, if there is one."""
    errors = draft(draft.META_SCHEMA).iter_errors(schema)
    if (error := next(errors, None)) is None:
        return None
    error = require("jsonschema.exceptions", "schema").best_match([error])
    place += "".join(map(_step, error.absolute_path))
    return InvalidSchema(f"schema at {place:.200} is not valid: {error.message:.200}")


def _draft_of(root: Json | bool) -> tuple[Any, dict[str, InvalidSchema]]:
    """Return the draft that the schema names if it fits, and else the newest draft that fits.

    Many schemas name no draft, or use a form from another draft than the one that they name. The
    other draft must not drop a keyword in silence, so each such keyword comes with the first fault.
    """
    jsonschema = require("jsonschema", "schema")
    drafts = [getattr(jsonschema, f"Draft{n}Validator") for n in (202012, 201909, 7, 6, 4)]
    if isinstance(root, dict) and isinstance(name := root.get("$schema"), str):
        address = name.partition("://")[2].rstrip("#")
        drafts.sort(key=lambda draft: address not in draft.META_SCHEMA["$schema"])
    if (fault := _fault(drafts[0], root, "#")) is None:
        return drafts[0], {}
    for draft in drafts[1:]:
        if _fault(draft, root, "#") is None:
            dropped = drafts[0].VALIDATORS.keys() - draft.VALIDATORS.keys() - {*_ALWAYS_READ}
            return draft, dict.fromkeys(dropped, fault)
    raise fault


def _subschemas(node: Json) -> Iterator[tuple[str, str, Json]]:
    """Yield a schema's own subschemas, each after its keyword and the steps that lead to it."""
    for keyword in filter(node.__contains__, _NESTING):
        value = node[keyword]
        steps: Iterable[tuple[str, Any]] = [("", value)]
        if isinstance(value, list):
            steps = ((_step(i), inner) for i, inner in enumerate(value))
        elif isinstance(value, dict) and keyword in _BY_NAME:
            steps = ((_step(name), inner) for name, inner in value.items())
        yield from ((keyword, f"/{keyword}{x}", inner) for x, inner in steps if type(inner) is dict)


class _Reader:
    """Visits every subschema that a validator may reach, and prepares it in place."""

    def __init__(self, root: Json | bool, size: int, of_a_tool: bool) -> None:
        (self.draft, self._dropped), self.size = _draft_of(root), size
        self.patterns: dict[str, Any] = {}
        self.nodes: list[Json] = []
        self.targets: dict[int, Json | bool] = {}
        self._places: dict[int, str] = {}  # by a subschema's id
        self._applied: dict[int, list[int]] = {}  # the subschemas that each applies to its value
        self._references: list[tuple[Json, str, Any]] = []  # each with its keyword and resolver
        if not isinstance(root, dict):
            return
        referencing = require("referencing.jsonschema", "schema")
        self._rules = referencing.specification_with(self.draft.META_SCHEMA["$schema"])
        self._reads_nullable = of_a_tool or "$schema" not in root
        resource = self._rules.create_resource(root)
        # This registry has no way to fetch anything.
        self._visit(root, "#", referencing.EMPTY_REGISTRY.resolver_with_root(resource))
        for reference in self._references:  # which grows as they lead to more subschemas
            self._follow(*reference)
        try:
            graphlib.TopologicalSorter(self._applied).prepare()
        except graphlib.CycleError as error:
            place = self._places[error.args[1][0]]
            raise ValueError(f"schema at {place:.200} refers to itself without end") from None

    def _visit(self, node: Json, place: str, resolver: Any) -> None:
        if id(node) in self._places:
            return
        if dropped := node.keys() & self._dropped:  # the schema is valid, but not as it was meant
            raise ValueError(str(self._dropped[dropped.pop()]))
        self.nodes.append(node)
        self._places[id(node)] = place
        node.pop("$schema", None)  # jsonschema would change to a validator that has no bounds
        if self._reads_nullable and node.get("nullable") is True and "type" in node:
            types = node["type"]
            node["type"] = [*(types if isinstance(types, list) else [types]), "null"]
        for pattern in node.get("patternProperties", ()):
            self._compile(pattern, place)
        if "pattern" in node:
            self._compile(node["pattern"], place)
            if "format" in node:
                node["format"] = beside_pattern(node["format"], node["pattern"])
        references = (x for x in _REFERENCES if x in node and x in self.draft.VALIDATORS)
        self._references += [(node, keyword, resolver) for keyword in references]

        self._applied[id(node)] = []
        # The draft's rules have checked only the subschemas that the draft knows.
        checked = {id(inner) for inner in self._rules.subresources_of(node)}
        for keyword, steps, inner in _subschemas(node):
            if id(inner) not in checked and (fault := _fault(self.draft, inner, place + steps)):
                if keyword in (*self.draft.VALIDATORS, *IN_EVERY_DRAFT):
                    raise fault
                continue
            if keyword in _IN_PLACE:
                self._applied[id(node)].append(id(inner))
            own = resolver.in_subresource(self._rules.create_resource(inner))
            self._visit(inner, place + steps, own)

    def _compile(self, pattern: str, place: str) -> None:
        if pattern in self.patterns:
            return
        self.size += max(0, unrolled_size(pattern) - len(pattern))
        try:
            if self.size > MAX_SCHEMA:
                raise ValueError(
                    f"with the repeats of {pattern!r:.80} written out, the schema has more than "
                    f"the limit of {MAX_SCHEMA:,} characters"
                )
            self.patterns[pattern] = compile_pattern(pattern)
        except ValueError as error:
            raise ValueError(f"schema at {place:.200}: {error}") from None

    def _follow(self, node: Json, keyword: str, resolver: Any) -> None:
        reference, place = node[keyword], self._places[id(node)]
        try:
            target = resolver.lookup(reference)
        except Exception:  # a pointer that leads into a number or a text raises other errors too
            raise ValueError(
                f'schema at {place:.200}: "{keyword}" must point to a part of this schema, as '
                f'"#/$defs/a" does, since nothing is fetched; got {reference!r:.80}'
            ) from None
        contents = target.contents
        if not isinstance(contents, bool):
            if id(contents) not in self._places:
                _drop_bad_annotations(contents)
                if fault := _fault(self.draft, contents, reference):
                    raise fault
                self._visit(contents, reference, target.resolver)
            self._applied[id(node)].append(id(contents))
        if keyword == "$ref":
            self.targets[id(node)] = contents
