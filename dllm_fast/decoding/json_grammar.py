"""Turns JSON schemas into rules in llguidance's dialect of Lark.

The rules enforce what a grammar can, and ignore every other keyword. So they allow all valid values
and some invalid ones, which the validator then finds. llguidance's own compiler of schemas allows
only one order of the keys, and refuses what it can't enforce.

A value often has to match several subschemas at once, through `allOf`, `$ref`, or a union's branch
and the keywords beside the union. So a rule is made for a list of subschemas, which are merged one
type at a time.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dllm_fast.decoding import json_numbers
from dllm_fast.decoding.formats import FORMATS
from dllm_fast.decoding.json_strings import NOTHING, Terminals, repeats
from dllm_fast.decoding.schemas import Json, Schema
from dllm_fast.decoding.validation import Allowance

# Between two tokens: a space or two, or up to two new lines and an indent. So it can't run on.
WHITESPACE = r"([ \t]{0,2}|[ \t]?(\r?\n){1,2}[ \t]{0,80})"

# Past these limits, a value may be any JSON as far as the grammar goes.
_MOST_LEVELS = 64
_MOST_CONTAINERS = 500  # llguidance follows rules by recursion, and a stack holds about 1,500
_MOST_MERGED = 50_000  # subschemas, in all of one grammar
_MOST_BRANCHES = 64  # that unions may multiply into; further unions are ignored
_MATCHING_SECONDS = 1.0  # to find the listed keys that `patternProperties` match

# A rule of llguidance may carry 64 bits. Of an object's, the first say which keys it has had, and
# the rest count its commas.
_KEY_BITS, _COMMAS, _MOST_COMMAS = 56, "[56:64]", 255

_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_UNIONS = ("anyOf", "oneOf")
_MAY_ADD_KEYS = ("if", "dependencies", "dependentSchemas", "dependentRequired", "$dynamicRef")
_ANY: Json = {}
_OBJECT, _STRING = {"type": "object"}, {"type": "string"}

Subschema = Json | bool
KeyOrders = Mapping[frozenset[str], tuple[str, ...]]


class _Merged(NamedTuple):
    """Subschemas that apply together, each as the keywords that count."""

    nodes: list[Json]
    partly: bool  # a union among them is ignored

    def values(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def bounds(self, noun: str) -> tuple[int, int | None]:
        """Return the least and the most of "Length", "Items" or "Properties"."""
        most = min(self.values(f"max{noun}"), default=None)
        return int(max(self.values(f"min{noun}"), default=0)), None if most is None else int(most)

    @property
    def types(self) -> set[str]:
        types = set(_TYPES)
        for named in self.values("type"):
            named = {named} if isinstance(named, str) else set(named)
            types &= named | {"integer"} if "number" in named else named
        return types

    @property
    def constants(self) -> list[Any] | None:
        """The values that `const` and `enum` allow, or None if there is neither."""
        lists, types = [*([x] for x in self.values("const")), *self.values("enum")], self.types
        if not lists:
            return None
        allowed = [x for x in lists[0] if _type_of(x) in types]
        for others in lists[1:]:
            known = {_scalar(x) for x in others}
            allowed = [x for x in allowed if _scalar(x) in known]
        return allowed


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("number" if value % 1 else "integer")


def _scalar(value: Any) -> object:
    """Return a key that tells scalars apart. All arrays share one, and so do all objects."""
    return _type_of(value), None if isinstance(value, list | dict) else value


class JsonGrammar:
    """The rules of one or more schemas. The rule `any` allows every JSON value."""

    def __init__(self) -> None:
        self.terminals = Terminals()
        self._rules: dict[str, str] = {}
        # The objects whose keys come in one order: each one's rule, and the text of each member.
        self._records: dict[str, dict[str, str]] = {}
        self.containers = self.merged = 0
        self.allowance = Allowance(_MATCHING_SECONDS)

    def add(self, schema: Schema, *, as_object: bool = False, any_letter: bool = False) -> str:
        r"""Add a schema and return its rule, or raise if it allows no value.

        With `any_letter`, \w in a pattern is not only ASCII.
        """
        compiler = _Compiler(self, schema, any_letter)
        try:
            rule = compiler.rule([schema.root, *[_OBJECT] * as_object])
        except TimeoutError:
            raise ValueError("schema has patternProperties that take too long to match") from None
        if rule is None:
            kind, key = "object" if as_object else "value", compiler.impossible_key
            cause = "" if key is None else f": its required key {key!r:.80} can have no value"
            raise ValueError(f"schema allows no {kind}{cause}")
        return "object" if as_object and rule == "any" else rule

    def reserve(self) -> str:
        """Return the name of a new rule, which allows nothing until it is defined."""
        self._rules[name := f"r{len(self._rules)}"] = NOTHING
        return name

    def define(self, name: str, expression: str) -> str:
        self._rules[name] = expression
        return name

    def define_with_bits(self, name: str, expression: str) -> None:
        """Define a rule that carries 64 bits, which its conditions read."""
        self._rules[f"{name}::_"] = expression
        del self._rules[name]

    def record(self, members: dict[str, str]) -> str:
        """Return the rule of an object that has just these members, in one order."""
        self._records[name := f"record{len(self._records)}"] = members
        return name

    def is_another_order(self, keys: tuple[str, ...]) -> bool:
        """Return whether some object has just these keys, fixed in another order."""
        own, records = set(keys), self._records.values()
        return any(members.keys() == own and tuple(members) != keys for members in records)

    def lark(self, orders: KeyOrders) -> str:
        """Return all the rules. `orders` replaces the schema's order of some objects' keys."""
        lines = [f"{name}: {expression}" for name, expression in self._rules.items()]
        for name, members in self._records.items():
            keys = orders.get(frozenset(members), members)
            lines.append(f"{name}: LBRACE {' COMMA '.join(members[key] for key in keys)} RBRACE")
        string = self.terminals.quoted(f"{self.terminals.character}*")
        return "\n".join([*lines, *self.terminals.lines(), f"STRING: {string}", _COMMON])


_COMMON = rf"""
any: object | LBRACKET (any (COMMA any)*)? RBRACKET | STRING | NUMBER | "true" | "false" | "null"
object: LBRACE (STRING COLON any (COMMA STRING COLON any)*)? RBRACE
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
WS: /{WHITESPACE}/
LBRACE: "{{" WS
RBRACE: WS "}}"
LBRACKET: "[" WS
RBRACKET: WS "]"
COMMA: WS "," WS
COLON: WS ":" WS
"""


class _Compiler:
    """Adds one schema to a `JsonGrammar`. A method returns None where no value is allowed."""

    def __init__(self, grammar: JsonGrammar, schema: Schema, any_letter: bool) -> None:
        self._grammar, self._terminals = grammar, grammar.terminals
        self._schema, self._any_letter = schema, any_letter
        self._rules: dict[frozenset[int], str | None] = {}  # by the ids of the subschemas
        self._made: list[Json] = []  # subschemas of our own, kept so that their ids stay theirs
        self._level = 0
        self.impossible_key: str | None = None  # the latest that made its object impossible

    def rule(self, subschemas: Iterable[Subschema]) -> str | None:
        """Return the rule of a value that must match all these subschemas."""
        if (nodes := self._gathered({}, subschemas)) is None:
            return None
        if not nodes:
            return "any"
        if (key := frozenset(nodes)) in self._rules:
            return self._rules[key]
        if self._level >= _MOST_LEVELS or self._grammar.merged > _MOST_MERGED:
            return "any"
        self._rules[key] = name = self._grammar.reserve()  # a recursive schema refers to it already
        self._level += 1
        branches = list(self._branches(nodes))
        alone = sum("object" in branch.types for branch in branches) == 1
        forms = [form for branch in branches for form in self._forms(branch, alone) if form]
        self._level -= 1
        self._rules[key] = (
            self._grammar.define(name, " | ".join(dict.fromkeys(forms))) if forms else None
        )
        return self._rules[key]

    def _gathered(
        self, found: dict[int, Json], subschemas: Iterable[Subschema]
    ) -> dict[int, Json] | None:
        """Add subschemas to `found`, with all that `allOf` and `$ref` bring. Each is by its id."""
        found, todo, seen = dict(found), list(subschemas), set(found)
        for node in todo:
            if node is False:
                return None
            if node is True or id(node) in seen:
                continue
            seen.add(id(node))
            keywords = self._schema.keywords(node)
            if keywords.get("not", False) in (True, {}):
                return None
            todo += keywords.pop("allOf", ())
            if keywords.pop("$ref", None) is not None:
                todo.append(self._schema.targets[id(node)])
            if keywords:
                found[id(node)] = keywords
        self._grammar.merged += len(seen)
        return found

    def _branches(self, nodes: dict[int, Json]) -> Iterator[_Merged]:
        """Yield the subschemas that apply under each way to pick a branch of every union."""
        todo: list[tuple[dict[int, Json], set[int], int]] = [(nodes, set(), 1)]
        for found, picked, ways in todo:
            unions = (x[name] for x in found.values() for name in _UNIONS if name in x)
            union = next((x for x in unions if id(x) not in picked), None)
            if union is None:
                yield _Merged(list(found.values()), False)
            elif self._grammar.merged > _MOST_MERGED or _MOST_BRANCHES < ways * len(union) > len(
                union
            ):
                yield _Merged(list(found.values()), True)
            else:
                each = (self._gathered(found, [branch]) for branch in union)
                todo += [
                    (x, picked | {id(union)}, ways * len(union)) for x in each if x is not None
                ]

    def _forms(self, merged: _Merged, alone: bool) -> Iterator[str | None]:
        """Yield an expression for each type of value. An object is `alone` if it has no rival."""
        if (constants := merged.constants) is not None:
            yield from self._constants(constants)
            return
        types = merged.types
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield '"true" | "false"'
        if "integer" in types and (
            found := json_numbers.number(merged.nodes, "number" not in types)
        ):
            digits = self._grammar.define(self._grammar.reserve(), found[0])
            yield f"{digits} {found[1]}?" if found[1] else digits
        if "string" in types and (conditions := self._string(merged)):
            yield self._terminals.quoted(*conditions)
        for kind in ("array", "object"):
            if kind in types:
                self._grammar.containers += 1
                if self._grammar.containers > _MOST_CONTAINERS:
                    yield "object" if kind == "object" else "LBRACKET (any (COMMA any)*)? RBRACKET"
                else:
                    yield self._array(merged) if kind == "array" else self._object(merged, alone)

    def _constants(self, values: list[Any]) -> Iterator[str | None]:
        if texts := [x for x in values if isinstance(x, str)]:
            yield self._terminals.quoted(self._terminals.constants(texts))
        if numbers := [x for x in values if type(x) in (int, float)]:
            yield self._terminals.name(f"/{'|'.join(map(json_numbers.constant, numbers))}/")
        for value in values:
            if value is None or isinstance(value, bool):
                yield f'"{json.dumps(value)}"'
            elif isinstance(value, list):
                items = " COMMA ".join(str(self._only(item)) for item in value)
                yield f"LBRACKET {items} RBRACKET"
            elif isinstance(value, dict):
                members = {key: self._member(key, self._only(x)) for key, x in value.items()}
                yield self._in_any_order(members, len(members), [], 0, None)

    def _only(self, value: Any) -> str | None:
        self._made.append(node := {"const": value})
        return self.rule([node])

    def _string(self, merged: _Merged) -> list[str] | None:
        """Return the terminals that the inside of a string must all match."""
        least, most = merged.bounds("Length")
        if most is not None and least > most:
            return None
        patterns = [
            *merged.values("pattern"),
            *filter(None, map(FORMATS.get, merged.values("format"))),
        ]
        conditions = [self._terminals.pattern(x, self._any_letter).terminal for x in patterns]
        if least or most is not None or not conditions:
            conditions.append(
                '""' if most == 0 else self._terminals.character + repeats(least, most)
            )
        return conditions

    def _array(self, merged: _Merged) -> str | None:
        def parts(node: Json) -> tuple[list[Subschema], Subschema]:
            if isinstance(items := node.get("items", True), list):  # as before draft 2020-12
                return items, node.get("additionalItems", True)
            return node.get("prefixItems", []), items

        (least, most), each = merged.bounds("Items"), list(map(parts, merged.nodes))
        count, items = max((len(first) for first, _ in each), default=0), []
        for i in range(count + 1):  # the last stands for all the rest
            if (
                item := self.rule(first[i] if i < len(first) else rest for first, rest in each)
            ) is None:
                most = i if most is None else min(most, i)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        # From the back, so that each optional item holds all that may follow it.
        listed, tail = min(max(count, 1), len(items), len(items) if most is None else most), ""
        if most is None or most > listed:
            more = repeats(max(least - listed, 0), None if most is None else most - listed)
            tail = f"(COMMA {items[-1]}){more}"
        for i in reversed(range(listed)):
            tail = f"{'COMMA ' * bool(i)}{items[i]} {tail}"
            if i >= least:
                self._grammar.containers += bool(i)
                tail = self._grammar.define(self._grammar.reserve(), tail) + "?"
        return f"LBRACKET {tail} RBRACKET"

    def _object(self, merged: _Merged, alone: bool) -> str | None:
        required = dict.fromkeys(key for keys in merged.values("required") for key in keys)
        listed = dict.fromkeys(key for keys in merged.values("properties") for key in keys)
        names = self._gathered({}, [*merged.values("propertyNames"), _STRING])
        naming = None if names is None else _Merged(list(names.values()), False)
        allowed = [] if naming is None else naming.constants  # None allows any key
        keys = listed | required | dict.fromkeys(allowed or ())
        values = {
            key: self.rule(self._of_key(merged, key))
            for key in keys
            if allowed is None or key in allowed
        }
        members = {key: self._member(key, value) for key, value in values.items() if value}
        least, most = merged.bounds("Properties")

        others = []
        if naming is not None and allowed is None and not self._is_closed(merged, listed, required):
            others = list(self._other_members(merged, naming, keys))
        if impossible := [key for key in required if key not in members]:
            self.impossible_key = impossible[0]
            return None
        if least > len(members) and not others:
            return None
        if most is not None and most < max(least, len(required)):
            return None
        if alone and not others and len(members) == len(required):
            return self._grammar.record(members)
        members = {key: members[key] for key in required} | members
        return self._in_any_order(members, len(required), others, least, most)

    def _member(self, key: str, value: str | None) -> str:
        return f"{self._terminals.quoted(self._terminals.constants([key]))} COLON {value}"

    def _of_key(self, merged: _Merged, key: str) -> Iterator[Subschema]:
        """Yield the subschemas that the value of a key must match."""
        for node in merged.nodes:
            patterns = node.get("patternProperties", {}).items()
            own = [x for pattern, x in patterns if self._grammar.allowance.search(pattern, key)]
            own += [node["properties"][key]] if key in node.get("properties", ()) else []
            yield from own or [node.get("additionalProperties", True)]

    def _is_closed(self, merged: _Merged, listed: Json, required: Json) -> bool:
        """Return whether the object gets only its listed keys, although it bars no others.

        Keys that nobody asked for only use up masks. But where several subschemas describe an
        object, one that the grammar doesn't see may ask for more keys.
        """
        opening = ("additionalProperties", "patternProperties", "unevaluatedProperties")
        return (
            len(merged.values("properties")) == 1
            and not (merged.partly or required.keys() - listed.keys())
            and not any(merged.values(name) for name in _MAY_ADD_KEYS)
            and all(x is False for name in opening for x in merged.values(name))
            and merged.bounds("Properties")[0] <= len(listed)
        )

    def _other_members(self, merged: _Merged, naming: _Merged, keys: Json) -> Iterator[str]:
        """Yield an expression for each kind of member whose key is not listed."""
        terminals, nodes = self._terminals, merged.nodes
        if (conditions := self._string(naming)) is None:
            return
        conditions.append(f"{terminals.key_character}*")
        conditions += [f"~{terminals.constants(keys)}"] if keys else []
        plain = [
            x.get("additionalProperties", True) for x in nodes if not x.get("patternProperties")
        ]
        unmatched = []
        for patterns in merged.values("patternProperties"):
            for pattern, inner in patterns.items():
                terminal, exact = terminals.pattern(pattern, self._any_letter)
                unmatched += [f"~{terminals.name(terminal)}"] * exact
                if value := self.rule([inner, *plain]):
                    yield f"{terminals.quoted(*conditions, terminal)} COLON {value}"
        if value := self.rule(merged.values("additionalProperties")):
            yield f"{terminals.quoted(*conditions, *unmatched)} COLON {value}"

    def _in_any_order(
        self, members: Json, required: int, others: Sequence[str], least: int, most: int | None
    ) -> str:
        """Return an object that has the first `required` of `members`, and none of them twice."""
        if most == 0 or not (members or others):
            return "LBRACE RBRACE"
        member, rest = self._grammar.reserve(), self._grammar.reserve()
        tracked, untracked = [*members.values()][:_KEY_BITS], [*members.values()][_KEY_BITS:]
        forms = [f"{x} {rest}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(tracked)]
        forms += [f"{x} {rest}::_" for x in (*untracked, *others)]
        may_go_on = [] if untracked or others else [f"not(is_ones([0:{len(tracked)}]))"]
        may_end = [f"is_ones([0:{min(required, _KEY_BITS)}])"] if required else []
        if most is not None and most <= _MOST_COMMAS:
            may_go_on.append(f"lt({_COMMAS}, {most - 1})")
        if least > 1:
            may_end.append(f"ge({_COMMAS}, {min(least - 1, _MOST_COMMAS)})")
        self._grammar.define_with_bits(member, " | ".join(forms))
        going_on = f"COMMA {member}::incr({_COMMAS}){_only_if(may_go_on)}"
        self._grammar.define_with_bits(rest, f"{going_on} | RBRACE{_only_if(may_end)}")
        return f"LBRACE {member}::0x0" + " | LBRACE RBRACE" * (not required and not least)


def _only_if(conditions: list[str]) -> str:
    if len(conditions) == 2:
        return f" %if and({', '.join(conditions)})"
    return f" %if {conditions[0]}" if conditions else ""
