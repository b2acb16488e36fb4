"""Turns JSON schemas into rules in llguidance's dialect of Lark.

The rules enforce what a grammar can, and ignore every other keyword. So they allow all valid values
and some invalid ones, which the validator then finds. llguidance's own compiler of schemas allows
only one order of the keys, and refuses what it can't enforce.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dllm_fast.decoding.schemas import json_numbers
from dllm_fast.decoding.schemas.formats import FORMATS
from dllm_fast.decoding.schemas.json_strings import NOTHING, Terminals, repeats
from dllm_fast.decoding.schemas.merging import Merged, Merger, Subschema
from dllm_fast.decoding.schemas.reading import Json, Schema
from dllm_fast.decoding.schemas.validation import Allowance

# Between two tokens: a space or two, or up to two new lines and an indent. So it can't run on.
WHITESPACE = r"([ \t]{0,2}|[ \t]?(\r?\n){1,2}[ \t]{0,80})"

# What lies past these limits is left to the validator.
_MOST_LEVELS = 64
_MOST_CONTAINERS = 500  # llguidance follows rules by recursion, and a stack holds about 1,500
_MOST_POSITIONS = 64  # of a tuple, whose later items may be any JSON
_MOST_PATTERNS = 8  # of one string
_MATCHING_SECONDS = 1.0  # to find the listed keys that `patternProperties` match

# A rule of llguidance may carry 64 bits. Of an object's, the first say which keys it has had, and
# the rest count its commas.
_KEY_BITS, _COMMAS, _MOST_COMMAS = 56, "[56:64]", 255

# An object with any of these may need keys beyond those that it lists.
_MAY_ADD_KEYS = ("if", "dependencies", "dependentSchemas", "dependentRequired", "$dynamicRef")
_OBJECT, _STRING = {"type": "object"}, {"type": "string"}

KeyOrders = Mapping[frozenset[str], tuple[str, ...]]


class JsonGrammar:
    """The rules of one or more schemas. The rule `any` allows every JSON value."""

    def __init__(self) -> None:
        self.terminals = Terminals()
        self._rules: dict[str, str] = {}
        # The objects whose keys come in one order: each one's rule, and the text of each member.
        self._records: dict[str, dict[str, str]] = {}
        self.containers = 0  # arrays and objects, which bound how deeply the rules nest

    def add(self, schema: Schema, *, as_object: bool = False, any_letter: bool = False) -> str:
        r"""Add a schema and return its rule, or raise if it allows no value.

        With `any_letter`, \w in a pattern is not only ASCII.
        """
        compiler = _Compiler(self, schema, any_letter, as_object)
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

    def __init__(
        self, grammar: JsonGrammar, schema: Schema, any_letter: bool, of_a_tool: bool
    ) -> None:
        self._grammar, self._terminals = grammar, grammar.terminals
        self._merger, self._any_letter, self._of_a_tool = Merger(schema), any_letter, of_a_tool
        self._allowance = Allowance(_MATCHING_SECONDS, schema.patterns)
        self._rules: dict[frozenset[int], str | None] = {}  # by the ids of the subschemas
        self._made: list[Json] = []  # subschemas of our own, kept so that their ids stay theirs
        self._level = 0
        self.impossible_key: str | None = None  # the latest that made its object impossible

    def rule(self, subschemas: Iterable[Subschema]) -> str | None:
        """Return the rule of a value that must match all these subschemas."""
        if (nodes := self._merger.gather(subschemas, {})) is None:
            return None
        if not nodes:
            return "any"
        if (key := frozenset(nodes)) in self._rules:
            return self._rules[key]
        if self._level >= _MOST_LEVELS or self._merger.is_spent:
            return "any"
        self._rules[key] = name = self._grammar.reserve()  # a recursive schema refers to it already
        self._level += 1
        branches = list(self._merger.branches(nodes))
        alone = sum("object" in branch.types for branch in branches) == 1
        forms = [form for branch in branches for form in self._forms(branch, alone) if form]
        self._level -= 1
        if not forms:
            self._rules[key] = None
            return None
        return self._grammar.define(name, " | ".join(dict.fromkeys(forms)))

    def _forms(self, merged: Merged, alone: bool) -> Iterator[str | None]:
        """Yield an expression for each type of value. `alone` says no other branch has objects."""
        if (constants := merged.constants) is not None:
            yield from self._constants(constants, merged)
            return
        types = merged.types
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield '"true" | "false"'
        if "integer" in types:
            yield json_numbers.number(self._terminals, merged)
        if "string" in types and (conditions := self._string(merged)):
            yield self._terminals.quoted(*conditions)
        for kind in ("array", "object"):
            if kind in types:
                self._grammar.containers += 1
                if self._grammar.containers > _MOST_CONTAINERS:
                    yield "object" if kind == "object" else "LBRACKET (any (COMMA any)*)? RBRACKET"
                else:
                    yield self._array(merged) if kind == "array" else self._object(merged, alone)

    def _constants(self, values: list[Any], merged: Merged) -> Iterator[str | None]:
        if texts := [x for x in values if isinstance(x, str)]:
            yield self._terminals.quoted(self._terminals.constants(texts))
        if numbers := [x for x in values if type(x) in (int, float)]:
            # If 1.0 were barred where 1.5 is allowed, it would end as 1.5.
            named = bool(merged.values("type")) and "number" in merged.types
            is_real = named or any(x % 1 for x in numbers)
            spellings = (json_numbers.constant(x, is_real) for x in numbers)
            yield self._terminals.name(f"/{'|'.join(spellings)}/")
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
        """Return the rule of one constant."""
        self._made.append(node := {"const": value})
        return self.rule([node])

    def _string(self, merged: Merged) -> list[str] | None:
        """Return the terminals that the inside of a string must all match."""
        least, most = merged.bounds("Length")
        if most is not None and least > most:
            return None
        patterns = merged.values("pattern")
        patterns += [FORMATS[name] for name in merged.values("format") if name in FORMATS]
        conditions = [self._terminals.pattern(x, self._any_letter).terminal for x in patterns]
        del conditions[_MOST_PATTERNS:]
        if least or most is not None or not conditions:
            characters = self._terminals.character + repeats(least, most)
            conditions.append('""' if most == 0 else characters)
        return conditions

    def _array(self, merged: Merged) -> str | None:
        def parts(node: Json) -> tuple[list[Subschema], Subschema]:
            """Return the subschemas of the first items, and that of the rest."""
            first, rest = node.get("prefixItems", []), node.get("items", True)
            if isinstance(rest, list):  # as before draft 2020-12
                first, rest = rest, node.get("additionalItems", True)
            return first[:_MOST_POSITIONS], rest if len(first) <= _MOST_POSITIONS else True

        (least, most), each = merged.bounds("Items"), list(map(parts, merged.nodes))
        count, items = max((len(first) for first, _ in each), default=0), []
        for i in range(count + 1):  # the last stands for all the rest
            item = self.rule(first[i] if i < len(first) else rest for first, rest in each)
            if item is None:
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

    def _object(self, merged: Merged, alone: bool) -> str | None:
        """Return an object's expression. If every key is required, their order is fixed.

        A fixed order loses no value, and lets the keys be forced. But in a union it would let the
        first key pick the branch, so it needs the object to be `alone`.
        """
        required = dict.fromkeys(key for keys in merged.values("required") for key in keys)
        listed = dict.fromkeys(key for keys in merged.values("properties") for key in keys)
        names = self._merger.gather([*merged.values("propertyNames"), _STRING], {})
        naming = None if names is None else Merged(list(names.values()))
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

    def _of_key(self, merged: Merged, key: str) -> Iterator[Subschema]:
        """Yield the subschemas that the value of a key must match."""
        for node in merged.nodes:
            patterns = node.get("patternProperties", {}).items()
            own = [x for pattern, x in patterns if self._allowance.search(pattern, key)]
            own += [node["properties"][key]] if key in node.get("properties", ()) else []
            yield from own or [node.get("additionalProperties", True)]

    def _is_closed(self, merged: Merged, listed: Json, required: Json) -> bool:
        """Return whether the object gets only its listed keys, although it bars no others.

        Keys that nobody asked for only use up masks. But where several subschemas describe an
        object, one that the grammar doesn't see may ask for more keys. And an empty list stands for
        any keys, except at the top of a tool's parameters, where it means that the tool has none.
        """
        opening = ("additionalProperties", "patternProperties", "unevaluatedProperties")
        return (
            len(merged.values("properties")) == 1
            and (bool(listed) or (self._of_a_tool and self._level == 1))
            and not (merged.ignores_a_union or required.keys() - listed.keys())
            and not any(merged.values(name) for name in _MAY_ADD_KEYS)
            and all(x is False for name in opening for x in merged.values(name))
            and merged.bounds("Properties")[0] <= len(listed)
        )

    def _other_members(self, merged: Merged, naming: Merged, keys: Json) -> Iterator[str]:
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
