"""Read the text formats: a query a line, CSV and TSV, and JSON."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from dllm_fast.formats.rows import (
    EXAMPLES,
    HEADER_WITHIN,
    ROW_LIMIT,
    Header,
    Number,
    Record,
    brief,
    filled,
    fold_key,
    folded,
    is_header,
    kind,
    listing,
    members,
    too_long,
    unique,
)


class Numbered(NamedTuple):
    """A line of a file."""

    number: int
    text: str


Lines = Iterator[Numbered]

_JSON_LINES = (".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_DELIMITERS = ",\t;"
_PROSE = re.compile("[,;] ")
_NAMED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # Excel's first line


def read_text(
    lines: Lines, name: str, suffix: str, keys: Sequence[str], *, queries: bool, live: bool
) -> Iterator[Record]:
    """Choose the format by the suffix, or by the first line where that says nothing.

    The writer of a `live` file, such as a pipe, may wait for one row's answer before the next row.
    """
    start, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first:
        return iter(())
    lines = chain([Numbered(start, first)], lines)
    if suffix not in (".csv", ".tsv") and (
        suffix in (".json", *_JSON_LINES) or _OPENS_JSON.match(first)
    ):
        line, rows_only = first.strip(), suffix in _JSON_LINES
        by_line = line != "{" if rows_only else live and line.endswith("}")
        parts = _json_parts(lines, name, by_line=by_line and line.startswith("{"))
        if rows_only or not line.startswith("{"):
            return (record for part in parts for record in part.records())
        return _unwrapped(parts, name, keys, queries)
    lines = _within_limit(lines, name)
    if queries and suffix in (".txt", "") and list(keys) == ["input"]:
        signs = "\t" if suffix and _PROSE.search(first) else _DELIMITERS
        if not _opens_table(first, signs, f"{name}, line {start}"):
            return _read_lines(lines, name)
    # The first delimiter wins a tie, as in a table of one column.
    delimiters = "\t,;" if suffix in (".tsv", ".txt") else _DELIMITERS
    return _read_table(lines, name, delimiters, keys, live)


def _within_limit(lines: Lines, name: str) -> Lines:
    for line in lines:
        if len(line.text) > ROW_LIMIT:
            raise too_long(f"{name}, line {line.number}")
        yield line


# A query a line


def _opens_table(line: str, delimiters: str, where: str) -> bool:
    """Whether `line` is a header with an input. If it only looks like one, warn."""
    line = line[:ROW_LIMIT]
    if _NAMED_DELIMITER.fullmatch(line.strip("\n ")):
        return True
    if any(is_header(_first_cells([line], sign), ["input"]) for sign in delimiters):
        return True
    cells = [fold_key(cell) for cell in re.split(f"[{_DELIMITERS}]", line, maxsplit=100)]
    if "input" in cells:
        warnings.warn(
            f"{where}: each line is a query, this one too; name the file .csv if it is a table",
            stacklevel=1,
        )
    elif len(cells) > 1 and ", " not in line and all(cell.isidentifier() for cell in cells):
        warnings.warn(
            f"{where}: no 'input' among {listing(cells)}, so this is no header, and each line is "
            "a query",
            stacklevel=1,
        )
    return False


def _read_lines(lines: Lines, name: str) -> Iterator[Record]:
    for number, line in lines:
        if line.strip():
            cells = [("input", line.removesuffix("\n"))]
            yield Record(dict(cells), f"{name}, line {number}", cells)


# CSV and TSV

_CAUSES = {
    "end of data": "a quote is never closed",
    "expected after": 'text follows a closing quote; quote the whole cell, and write "" inside it',
}
_OPENS_CELL = re.compile(r'(^|\t) *"')
_LEAVES_CELL_OPEN = re.compile(r'(^|\t) *"([^"]|"")*+$')


class _Row(NamedTuple):
    where: str
    texts: list[str]
    cells: list[str]  # the same, with the spaces that follow a delimiter


def _read_table(
    lines: Lines, name: str, delimiters: str, keys: Sequence[str], live: bool
) -> Iterator[Record]:
    first = next(lines)
    if named := _NAMED_DELIMITER.fullmatch(first.text.strip("\n ")):
        delimiters = named[1]
    else:
        lines = chain([first], lines)
    lines, delimiter, above = _from_header(lines, delimiters, keys)
    top = next(_rows(lines, name, delimiter), None)
    if top is None:
        return
    header = Header(top.where, top.texts, keys, above)
    if delimiter == "\t":
        rows = _tab_rows(lines, name, len(top.texts), live)
    else:
        rows = _rows(lines, name, delimiter, len(top.texts))
    if top.cells != top.texts:  # "id, input": the spaces are the file's layout
        rows = (row._replace(cells=row.texts) for row in rows)
    if delimiter != "\t" and not filled(top.texts[-1]):
        rows = _noting_overflow(rows, delimiter)
    yield from header.records(rows)


def _from_header(
    lines: Lines, delimiters: str, keys: Sequence[str]
) -> tuple[Lines, str, list[int]]:
    """The lines from the header on, its delimiter, and the filled cells of each line above it.

    If no line names the wanted columns, it is the first that is said to lack them.
    """
    passed: list[Numbered] = []
    for _ in range(HEADER_WITHIN):
        lines, *copies = tee(lines, 1 + len(delimiters))
        readings = {
            sign: _first_cells((line for _, line in copy), sign)
            for sign, copy in zip(delimiters, copies, strict=True)
        }
        if fitting := [sign for sign, cells in readings.items() if is_header(cells, keys)]:
            sign = fitting[0]
            return lines, sign, [sum(map(filled, _first_cells([x], sign))) for _, x in passed]
        passed += islice(lines, 1)
    first = next((line for _, line in passed if line.strip()), "")
    return chain(passed, lines), max(delimiters, key=first.count), []


def _first_cells(lines: Iterable[str], delimiter: str) -> list[str]:
    csv.field_size_limit(ROW_LIMIT)
    with suppress(csv.Error):
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    return []


def _rows(
    lines: Lines, name: str, delimiter: str, width: int = 0, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Row]:
    """The rows that aren't blank. It takes no line before its row is asked for."""
    where, taken, size = "", list[str](), 0

    def taking() -> Iterator[str]:
        nonlocal where, size
        for number, line in lines:
            if not taken:
                where, size = f"{name}, line {number}", 0
            taken.append(line)
            if (size := size + len(line)) > ROW_LIMIT:
                raise too_long(where, "; is a quote never closed?")
            yield line

    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
    try:
        for texts in csv.reader(taking(), skipinitialspace=True, strict=True, **dialect):
            if any(map(filled, texts)):
                if width and len(texts) != width:
                    raise ValueError(
                        f"{where}: {brief(taken[0].strip())} has {len(texts)} cell(s) under a "
                        f"header of {width}; a cell that holds {delimiter!r} must be in double "
                        "quotes"
                    )
                spaced = next(csv.reader(taken, **dialect))
                same = [c.lstrip(" ") for c in spaced] == [t.lstrip(" ") for t in texts]
                yield _Row(where, texts, spaced if same else texts)
            taken.clear()
    except csv.Error as error:
        cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), str(error))
        raise ValueError(f"{where}: not valid CSV: {cause}") from None


def _noting_overflow(rows: Iterator[_Row], delimiter: str) -> Iterator[_Row]:
    """A header that ends in a delimiter would hide a row with one too many."""
    for row in rows:
        overflows = filled(row.texts[-1])
        if overflows:
            warnings.warn(
                f"{row.where}: text in the last column, which the header doesn't name; a cell that "
                f"holds {delimiter!r} must be in double quotes",
                stacklevel=1,
            )
        yield row
        if overflows:
            yield from rows


def _tab_rows(lines: Lines, name: str, width: int, live: bool) -> Iterator[_Row]:
    """Where a quote opens a cell, all later lines show what it means. A pipe's may never come."""
    unsettled = _LEAVES_CELL_OPEN if live else _OPENS_CELL
    for line in lines:
        if unsettled.search(line.text):
            yield from _either_dialect(chain([line], lines), name, width)
        elif '"' in line.text:
            yield from _either_dialect(iter([line]), name, width)
        else:
            yield from _rows(iter([line]), name, "\t", width)


def _either_dialect(lines: Lines, name: str, width: int) -> list[_Row]:
    """TSV has two: spreadsheets quote cells, and most corpora leave a quote as text.

    Lines are in the one that fills every row. If both do, they must agree on where rows end.
    """

    def reading(lines: Lines, quoting: int) -> tuple[list[_Row], ValueError | None]:
        rows: list[_Row] = []
        try:
            rows.extend(_rows(lines, name, "\t", width, quoting))
        except ValueError as error:
            return rows, error
        return rows, None

    held = list(lines)
    quoted, quoted_error = reading(iter(held), csv.QUOTE_MINIMAL)
    plain, plain_error = reading(iter(held), csv.QUOTE_NONE)
    if quoted_error and plain_error:
        raise plain_error if len(plain) > len(quoted) else quoted_error
    if quoted_error or plain_error:
        return plain if quoted_error else quoted
    for row in quoted:
        if any("\n" in cell for cell in row.cells):
            raise ValueError(
                f"{row.where}: ambiguous quote: from the first quoted cell on, the file has "
                f"{len(plain)} rows if it is text, and {len(quoted)} if it opens a cell of several "
                "lines; save it as CSV or JSON"
            )
    return quoted


# JSON

_JSON = json.JSONDecoder(object_pairs_hook=unique, parse_int=Number, parse_float=Number)
_SPACE, _OPENS_ROWS = re.compile(r"\s*"), re.compile(r"\[\s*\{")
_DEEPEST = 200  # well within what Python can walk


def _json_parts(lines: Lines, name: str, *, by_line: bool) -> Iterator["_Json"]:
    if not by_line:
        return iter([_Json(lines, name)])
    stripped = (Numbered(n, line.rstrip()) for n, line in _within_limit(lines, name))
    return (_Json(iter([line]), name) for line in stripped if line.text)


def _unwrapped(
    parts: Iterator["_Json"], name: str, keys: Sequence[str], queries: bool
) -> Iterator[Record]:
    """A file's only object is a row if it has one of `keys`, and otherwise holds the rows."""
    first = next(parts)
    outer, size = first.outermost(keys)
    rest = (record for part in chain([first], parts) for record in part.records())
    own = ("messages", EXAMPLES) if queries and len(outer.fields) > 1 else ("messages",)
    lists = {
        key: value
        for key, value in outer.fields.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and key not in own
    }
    second: list[Record] = []
    if not lists or any(map(outer.has, keys)) or (second := list(islice(rest, 1))):
        if size > ROW_LIMIT:
            raise too_long(outer.where)
        yield from chain([outer], second, rest)
    elif len(lists) > 1:
        raise ValueError(
            f"{outer.where}: the rows could be any of the lists {listing(lists)}; "
            "keep one, or save it as a file of its own"
        )
    else:
        if others := [key for key in outer.fields if key not in lists]:
            warnings.warn(
                f"{outer.where}: no {keys[0]!r} among {listing(others)}, so the rows are the "
                f"items of {listing(lists)}",
                stacklevel=1,
            )
        (items,) = lists.values()
        for number, item in enumerate(items, 1):
            yield _record(item, f"{name}, item {number} of {listing(lists)}")


def _record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{where}: a row must be a JSON object, and this is {kind(value)}")
    cells = members(value)
    return Record(folded(cells), where, cells)


class _Json:
    """JSON of any length. The json module decodes each row, in a window that holds the longest.

    A streaming library won't do. ijson and msgspec refuse the NaN that Python writes, json-stream
    and jiter refuse half an emoji, and none of them gives the line on which a row starts.
    """

    def __init__(self, pieces: Lines, name: str) -> None:
        self._pieces, self._name = pieces, name
        self._line, self._text = next(pieces)
        self._at = self._passed = 0  # in the window, and before it
        self._ended = False

    def records(self) -> Iterator[Record]:
        while opening := self._peek():
            for _ in self._items("[", "]") if opening == "[" else [None]:
                where = self._where()
                yield _record(self._value(), where)

    def outermost(self, keys: Sequence[str]) -> tuple[Record, int]:
        """The next object and its length. Until one of `keys` shows it to be a row, a list of
        objects in it may hold the rows, and the limit is on each of those.
        """
        where, start, pairs = self._where(), self._offset, []
        is_row, listed = False, 0
        for _ in self._items("{", "}"):
            if self._peek() != '"':
                raise self._invalid("Expecting property name enclosed in double quotes", self._at)
            key = self._value()
            self._take(":")
            whole = is_row or key == "messages"
            if self._peek() and not whole and _OPENS_ROWS.match(self._text, self._at):
                opening = self._offset
                pairs.append((key, [self._value() for _ in self._items("[", "]")]))
                listed += self._offset - opening
            else:
                pairs.append((key, self._value()))
            is_row = is_row or any(map(Record(folded(pairs[-1:]), where).has, keys))
            if self._offset - start - (0 if is_row else listed) > ROW_LIMIT:
                raise too_long(where)
        return _record(unique(pairs), where), self._offset - start

    @property
    def _offset(self) -> int:
        return self._passed + self._at

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at each item between two brackets, for the caller to take it."""
        self._take(opening)
        if self._peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _value(self) -> Any:
        where = self._where()
        try:
            value, end = _JSON.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._at > ROW_LIMIT:
                raise too_long(where) from None
            raise self._invalid(error.msg, error.pos) from None
        except RecursionError:
            raise ValueError(f"{where}: the JSON is nested too deeply") from None
        if end - self._at > ROW_LIMIT:
            raise too_long(where)
        if _is_too_deep(value):
            raise ValueError(f"{where}: the JSON is nested too deeply")
        self._move(end)
        return value

    def _take(self, signs: str) -> str:
        if not (sign := self._peek()) or sign not in signs:
            raise self._invalid(f"Expecting {' or '.join(map(repr, signs))}", self._at)
        self._at += 1
        return sign

    def _peek(self) -> str:
        """The next character that is no space, with more than a row's limit in view after it."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > ROW_LIMIT + 16:  # and a token more
                return self._text[self._at : self._at + 1]
            parts, size = [self._text[self._at :]], 0
            while size <= ROW_LIMIT and (piece := next(self._pieces, None)):
                parts.append(piece.text)
                size += len(piece.text)
            self._ended, self._passed = size <= ROW_LIMIT, self._offset
            self._text, self._at = "".join(parts), 0

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _where(self) -> str:
        self._peek()
        return f"{self._name}, line {self._line}"

    def _invalid(self, cause: str, at: int) -> ValueError:
        self._move(at)
        line_start = self._text.rfind("\n", 0, at) + 1
        column = at - line_start + 1 + (0 if line_start else self._passed)
        return ValueError(
            f"{self._name}, line {self._line}: not valid JSON ({cause}: column {column}); the "
            "file must hold one object a line, or one array of objects"
        )


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return False
    return True
