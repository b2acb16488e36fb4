"""A row of a user's file in any format: how its values are looked up and written as text."""

import base64
import json
import math
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any

from dllm_fast.checks import check_unicode

EXAMPLES = "examples"  # the column in which a query brings its own examples
ROW_LIMIT = 2**24  # characters
HEADER_WITHIN = 50  # a header is looked for in this many rows from the top

ABSENT = object()
_KEYS_SHOWN = 6
_CHARACTERS_SHOWN = 24

Cells = Sequence[tuple[str, Any]]  # each column's name and value
# The input of a query or an example is its text. If the template names other columns too, it is a
# mapping of "input" and those columns' names to their texts.
Input = str | Mapping[str, Any]
Pairs = list[tuple[Any, ...]]  # each has an `Input`, then an output or a text for each blank


class RowTooLong(ValueError):
    """Raised when a row of a file is longer than `ROW_LIMIT`."""

    def __init__(self, where: str, hint: str = "") -> None:
        super().__init__(where, hint)

    def __str__(self) -> str:
        where, hint = self.args
        return f"{where}: a row may have at most {ROW_LIMIT:,} characters{hint}"


class Number(str):
    """A JSON number, kept as the text that the file has."""


_KINDS: dict[object, str] = {
    dict: "an object",
    list: "a list",
    str: "text or a number",
    Number: "text or a number",
    bytes: "binary data",
}


@dataclass(frozen=True)
class Unusable:
    """A value that can't be read as text. It raises an error only if its column is used."""

    cause: str  # the error's message, which follows the column's name
    held: Any = field(default=None, repr=False)  # what the file has there


@dataclass(frozen=True)
class Typed:
    """A cell of a workbook or a Parquet file, with the format needed to write it back."""

    value: Any
    form: Any  # Excel's number format, or the Arrow array that the value came from


_REPEATED = "appears twice"


@dataclass(frozen=True)
class Record:
    """One row of a file."""

    fields: dict[str, Any]  # for look-up: keys are stripped and case-folded, and numbers are text
    where: str  # "shots.csv, line 7"
    cells: Cells = ()  # for copying out: as in the file, where a name may be empty or repeated
    system: str = ""  # the system message, if the row is a chat

    def has(self, key: str) -> bool:
        return look_up(self.fields, key) is not ABSENT

    def value(self, key: str) -> Any:
        """Return the value under `key`, in any letter case. A dot reaches into an object or a list.

        >>> Record({"answers": {"Text": ["Paris"]}}, "a.json, line 2").value("answers.text.0")
        'Paris'
        """
        value = look_up(self.fields, key)
        if value is ABSENT:
            raise ValueError(f"{self.where}: {missing(key, self.fields)}")
        if isinstance(value, Unusable):
            raise ValueError(f"{self.where}: {key!r} {value.cause}")
        return composed(value) if isinstance(value, str) else value

    def text(self, key: str) -> str:
        """Return the stripped text under `key`, or raise if the value is not text."""
        value = self.value(key)
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            inner = f"; name a key inside it, as in {key}.KEY" if isinstance(value, dict) else ""
            raise ValueError(f"{self.where}: {key!r} is {kind(value)}, where text is wanted{inner}")
        check_unicode(f"{self.where}: {key!r}", value)
        return value.strip()


def look_up(fields: Mapping[str, Any], key: str) -> Any:
    """Return the value under `key` in the `folded` fields of a row, or else `ABSENT`."""
    if fold_key(key) in fields:
        return fields[fold_key(key)]
    value: Any = fields
    for part in map(fold_key, key.split(".")):
        if isinstance(value, Mapping):
            value = folded(value.items()).get(part, ABSENT)
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif not isinstance(value, Unusable):
            return ABSENT
    return value


def columns_among(names: Collection[str], keys: Iterable[object]) -> list[str]:
    """Return the `names` that are one of a row's `keys`, or that reach into one with a dot.

    >>> columns_among(["Context", "answers.0", "x"], ["context", "answers"])
    ['Context', 'answers.0']
    """
    known = {fold_key(str(key)) for key in keys} if names else set()
    return [name for name in names if known & {fold_key(name), fold_key(name.split(".")[0])}]


def with_columns(text: str, columns: Mapping[str, str]) -> Input:
    """Return the `Input` that has this text, and these texts of the template's other columns."""
    return {"input": text, **columns} if columns else text


def texts_of(given: Input) -> Mapping[str, str]:
    """Return the texts of an `Input` by their names in the template."""
    return given if isinstance(given, Mapping) else {"input": given}


def as_written(value: Any) -> Any:
    """Return a row's value in JSON's own types. A number that a float would respell stays text."""
    if isinstance(value, Number):
        if len(value) >= 100:  # Python refuses to parse a very long integer
            return str(value)
        number = json.loads(value)
        return number if json.dumps(number) == value else str(value)
    return as_written(value.held) if isinstance(value, Unusable) else map_items(as_written, value)


def map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return an object or a list with each of its items converted, and any other value as it is."""
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return list(map(convert, value)) if isinstance(value, list | tuple) else value


def as_json(value: Any, *, ascii_only: bool = True) -> str:
    """Return any cell as strict JSON, which has no NaN. A number keeps its spelling.

    >>> import datetime
    >>> as_json([Number("1.50"), math.nan, -math.inf, datetime.date(2024, 3, 1), b"hi"])
    '[1.50, null, "-Infinity", "2024-03-01", "aGk="]'
    """

    def spelled(value: Any) -> str:
        if isinstance(value, Typed | Unusable):
            return spelled(value.value if isinstance(value, Typed) else value.held)
        if isinstance(value, Number | Decimal):
            return str(value)
        if isinstance(value, dict):
            pairs = zip(map(spelled, value), map(spelled, value.values()), strict=True)
            return "{" + ", ".join(map(": ".join, pairs)) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(spelled, value)) + "]"
        if isinstance(value, float) and not math.isfinite(value):
            return "null" if math.isnan(value) else f'"{json.dumps(value)}"'
        if value is None or isinstance(value, int | float):
            return json.dumps(value)
        return json.dumps(as_text(value), ensure_ascii=ascii_only)

    return spelled(value)


def as_text(value: Any) -> str:
    """Return any cell as text. Bytes become Base64, and a list or an object becomes JSON."""
    if isinstance(value, Typed):
        return as_text(value.value)
    if isinstance(value, dict | list | tuple | int | Unusable):
        return as_json(value, ascii_only=False)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def composed(text: str) -> str:
    """Join each accent and its letter into one character, which is how models have seen them."""
    return unicodedata.normalize("NFC", text)


def fold_key(key: str) -> str:
    """Return `key` as `Record.fields` spells it."""
    return composed(key).strip().casefold()


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict in which a repeated key's value is `Unusable`.

    A plain `dict` would silently keep the last value.
    """
    pairs = list(pairs)
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        fields |= {key: Unusable(_REPEATED, []) for key, count in counts.items() if count > 1}
        for key, value in pairs:
            if counts[key] > 1:
                fields[key].held.append(value)
    return fields


def members(fields: Mapping[str, Any]) -> Cells:
    """Return the pairs from which `unique` made `fields`, repeated keys included."""
    return [
        (key, value)
        for key, one in fields.items()
        for value in (one.held if isinstance(one, Unusable) else [one])
    ]


def folded(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as `Record.fields` holds them."""
    return unique((fold_key(str(key)), value) for key, value in pairs)


def is_header(cells: Iterable[str], keys: Sequence[str]) -> bool:
    """Return whether a row names the wanted columns.

    Two of the names are enough, since a task's other columns are optional.
    """
    wanted = set(map(fold_key, keys))
    return len(wanted.intersection(map(fold_key, cells))) >= min(2, len(wanted))


class Header:
    """The names of a table's columns, which turn each row below them into a `Record`.

    `keys` are the columns in use, and `above` has the number of filled cells in each earlier row.
    """

    def __init__(
        self, where: str, names: Sequence[str], keys: Sequence[str], above: Iterable[int]
    ) -> None:
        self.names = names
        self._where = where
        self._keys = keys
        self._folded = list(map(fold_key, names))
        self._sorted = sorted(self._folded)
        if not is_header(names, keys):
            lacking = next(key for key in keys if fold_key(key) not in self._folded)
            named = dict.fromkeys(filter(None, self._folded))
            cause = f"{where}: {missing(lacking, named)}, and no later row is the header"
            if lacking in ("input", "output"):
                cause += f"; name yours with --{lacking}-key"
            raise ValueError(cause)
        for key in keys:
            if self._folded.count(fold_key(key)) > 1:
                raise ValueError(f"{where}: the key {key!r} {_REPEATED}")
        named_columns = sum(map(filled, names))
        if full := sum(count >= named_columns for count in above):
            raise ValueError(
                f"{where}: this looks like the header, but {full} row(s) above it are as full, and "
                "may be data; remove what stands above the header"
            )
        self._one_column = named_columns == 1
        # This row may be a title that happens to spell a key. Then a later row that also names the
        # keys makes the file ambiguous.
        self._in_doubt = self._one_column and len(names) > 1

    def records(self, rows: Iterable[tuple[str, Sequence[Any], Sequence[Any]]]) -> Iterator[Record]:
        """Yield a record for each row, and skip rows that repeat the header.

        Each item of `rows` holds the row's place in the file, its values for `Record.fields`, and
        its values for `Record.cells`.
        """
        for where, texts, cells in rows:
            names = [fold_key(text) if isinstance(text, str) else "" for text in texts]
            if names == self._folded and self._one_column:  # the same word may well be data
                doubt = Unusable("repeats the header; remove the row, or rename the column")
                fields = dict.fromkeys(filter(None, names), doubt)
                yield Record(fields, where, list(zip(self.names, cells, strict=True)))
            elif names == self._folded:
                warnings.warn(f"{where}: skipped, since it repeats the header", stacklevel=1)
            elif self._in_doubt and is_header(names, self._keys):
                raise ValueError(
                    f"{where}: this could be the header as well as {self._where}; "
                    "remove what stands above the header"
                )
            elif sorted(names) == self._sorted:
                raise ValueError(
                    f"{where}: this looks like a second header, with the columns in another order; "
                    "give the joined files one order"
                )
            else:
                named = ((key, text) for key, text in zip(self._folded, texts, strict=True) if key)
                yield Record(unique(named), where, list(zip(self.names, cells, strict=True)))


def filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def missing(key: str, row: Mapping[str, Any]) -> str:
    """Return the message for a key that `row` lacks."""
    return f"no {key!r} key; the keys here are {listing(row) or 'none'}"


def listing(names: Collection[str]) -> str:
    """Return the names as a short line for a message, however many and long they are."""
    shown = [brief(name) for name in islice(names, _KEYS_SHOWN)]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def brief(value: object) -> str:
    """Return the `repr` of a value, cut short for a message."""
    text = repr(value)
    return text if len(text) <= _CHARACTERS_SHOWN else text[: _CHARACTERS_SHOWN - 3] + "..."


def kind(value: Any) -> str:
    """Return the words that a message uses for the type of a value."""
    return _KINDS.get(type(value)) or json.dumps(value)  # null, true, false, NaN, Infinity
