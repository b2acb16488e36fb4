"""Finds the subschemas that apply to one value together.

A value often has to match several subschemas at once: through `allOf`, through `$ref`, or as a
union's branch and the keywords beside the union.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dllm_fast.decoding.schemas.reading import Json, Schema

_MOST_VISITS = 50_000  # to subschemas; after these, unions are ignored
_MOST_BRANCHES = 64  # that several unions may multiply into; a further union is ignored

_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}

Subschema = Json | bool
Gathered = dict[int, Json]  # the keywords that count of each subschema, by that subschema's id


class Merged(NamedTuple):
    """Subschemas that apply together, each as the keywords that count."""

    nodes: list[Json]
    ignores_a_union: bool = False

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


class Merger:
    """Merges the subschemas of one schema. Its work is bounded, though unions multiply."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._visits = schema, 0

    @property
    def is_spent(self) -> bool:
        return self._visits > _MOST_VISITS

    def gather(self, subschemas: Iterable[Subschema], known: Gathered) -> Gathered | None:
        """Return `known` with these subschemas, and all that their `allOf` and `$ref` bring.

        Return None if one of them allows no value.
        """
        found, todo, seen = dict(known), list(subschemas), set(known)
        for node in todo:
            self._visits += 1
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
        self._visits += len(known)
        return found

    def branches(self, gathered: Gathered) -> Iterator[Merged]:
        """Yield the subschemas that apply under each way to pick a branch of every union.

        `oneOf` is read as `anyOf`, so the validator has to find a value that matches twice.
        """
        # Each has the ids of the unions that it has picked from, and the product of their sizes.
        todo: list[tuple[Gathered, set[int], int]] = [(gathered, set(), 1)]
        for found, picked, ways in todo:
            nodes = list(found.values())
            unions = (node[name] for node in nodes for name in ("anyOf", "oneOf") if name in node)
            union = next((x for x in unions if id(x) not in picked), None)
            if union is None:
                yield Merged(nodes)
            elif self.is_spent or (ways > 1 and ways * len(union) > _MOST_BRANCHES):
                yield Merged(nodes, ignores_a_union=True)
            else:
                for branch in union:
                    if (own := self.gather([branch], found)) is not None:
                        todo.append((own, picked | {id(union)}, ways * len(union)))
