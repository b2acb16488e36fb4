"""A row of a user's file, whatever its format, and how a value is looked up in it."""

import json
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dllm_fast.checks import check_unicode

_ABSENT = object()
_KEYS_SHOWN, _CHARACTERS_SHOWN = 6, 24


class Number(str):
    """A number of JSON's, as it was written."""


class _Key(str):
    written: str


_KINDS: dict[object, str] = {
    dict: "an object",
    list: "a list",
    str: "text or a number",
    Number: "text or a number",
    bytes: "binary data",
}


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that can't be read. It is an error only in a column that is used."""

    cause: str  # follows the key in a message


REPEATED = Unusable("appears twice")


@dataclass(frozen=True)
class Record:
    """One row of a file. Its keys are stripped and case-folded, and its numbers are text."""

    fields: dict[str, Any]
    where: str  # "shots.csv, line 7"

    def has(self, key: str) -> bool:
        return self._find(key) is not _ABSENT

    def value(self, key: str) -> Any:
        """What is under `key`, in any letter case. A dot reaches into an object or a list.

        >>> Record({"answers": {"Text": ["Paris"]}}, "a.json, line 2").value("answers.text.0")
        'Paris'
        """
        value = self._find(key)
        if value is _ABSENT:
            raise ValueError(f"{self.where}: {missing(key, self.fields)}")
        if isinstance(value, Unusable):
            raise ValueError(f"{self.where}: {key!r} {value.cause}")
        return composed(value) if isinstance(value, str) else value

    def text(self, key: str) -> str:
        """The stripped text under `key`."""
        value = self.value(key)
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            inner = f"; name a key inside it, as in {key}.KEY" if isinstance(value, dict) else ""
            raise ValueError(f"{self.where}: {key!r} is {kind(value)}, where text is wanted{inner}")
        check_unicode(f"{self.where}: {key!r}", value)
        return value.strip()

    def _find(self, key: str) -> Any:
        if fold_key(key) in self.fields:
            return self.fields[fold_key(key)]
        value: Any = self.fields
        for part in map(fold_key, key.split(".")):
            if isinstance(value, dict):
                value = folded(value.items()).get(part, _ABSENT)
            elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                value = value[int(part)]
            elif not isinstance(value, Unusable):
                return _ABSENT
        return value


def as_written(value: Any) -> Any:
    """A row's value for a JSON writer. A number that a float would change stays text."""
    if isinstance(value, Number):
        short = len(value) < 100
        return number if short and json.dumps(number := json.loads(value)) == value else str(value)
    if isinstance(value, dict):
        return {key: as_written(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_written(inner) for inner in value]
    return f"<{value.cause}>" if isinstance(value, Unusable) else value


def composed(text: str) -> str:
    """An accent as one character with its letter, which is how models have seen it."""
    return unicodedata.normalize("NFC", text)


def fold_key(key: str) -> str:
    """`key` as `Record.fields` spells it. It remembers how it was `written`."""
    spelled = _Key(composed(key).strip().casefold())
    spelled.written = key.strip()
    return spelled


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Like `dict`, which would silently keep the last value of a repeated key."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        fields[key] = REPEATED if key in fields else value
    return fields


def folded(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return unique((fold_key(key), value) for key, value in pairs)


def under_header(
    rows: Iterable[tuple[str, Sequence[Any]]], keys: Sequence[str]
) -> Iterator[Record]:
    """The records of a table, given each row's place and cells. `keys` are the columns in use."""
    header: list[str] = []
    for where, cells in rows:
        if not any(map(filled, cells)):
            continue
        names = [fold_key(str(cell)) for cell in cells]
        if not header:
            header = names
            for key in keys:
                if header.count(fold_key(key)) > 1:
                    raise ValueError(f"{where}: the key {key!r} {REPEATED.cause}")
        elif names == header:
            warnings.warn(f"{where}: skipped, since it repeats the header", stacklevel=1)
        elif sorted(names) == sorted(header):
            raise ValueError(
                f"{where}: this looks like a second header, with the columns in another order; "
                "give the joined files one order"
            )
        else:
            columns = list(zip(header, cells, strict=True))
            # Spreadsheets leave empty columns unnamed, and pandas its index, which comes first.
            if any(filled(cell) and not name for name, cell in columns[1:]):
                raise ValueError(
                    f"{where}: a cell has text in a column that the header doesn't name; "
                    "the first row must name the columns"
                )
            yield Record(unique((name, cell) for name, cell in columns if name), where)


def filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def missing(key: str, row: Mapping[str, Any]) -> str:
    return f"no {key!r} key; the keys here are {listing(row) or 'none'}"


def listing(names: Collection[str]) -> str:
    """A short line, however many and however long the names are."""
    shown = [brief(name) for name in islice(names, _KEYS_SHOWN)]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _CHARACTERS_SHOWN else text[: _CHARACTERS_SHOWN - 3] + "..."


def kind(value: Any) -> str:
    return _KINDS.get(type(value)) or json.dumps(value)  # null, true, false, NaN, Infinity
