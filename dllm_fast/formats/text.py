"""Reads the text formats: one query on each line, CSV and TSV, and JSON."""

import csv
import io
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
    RowTooLong,
    Unusable,
    brief,
    filled,
    fold_key,
    folded,
    is_header,
    kind,
    listing,
    members,
    unique,
)


class Numbered(NamedTuple):
    """A line of a file, with its line number."""

    number: int
    text: str


Lines = Iterator[Numbered]

_JSON_LINES = (".jsonl", ".ndjson")
_OPENS_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_DELIMITERS = ",\t;"
_PROSE = re.compile("[,;] ")
_NAMED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # Excel's first line


def read_text(
    lines: Lines,
    name: str,
    suffix: str,
    keys: Sequence[str],
    *,
    queries: bool,
    live: bool,
    size: int,
) -> Iterator[Record]:
    """Return the rows of a text file, whose suffix or else first line decides the format.

    A `live` file, such as a pipe, is never read ahead, since its writer may wait for one row's
    answer before it writes the next row. `size` is the file's bytes on the disk, or 0 if unknown.
    """
    start, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first:
        return iter(())
    lines = chain([Numbered(start, first)], lines)
    named_json = suffix in (".json", *_JSON_LINES)
    if named_json or (suffix not in (".csv", ".tsv") and _OPENS_JSON.match(first)):
        if _is_json_lines(first, suffix, live):
            values = _json_by_line(lines, name)
        else:
            values = _json_values(_whole_text(lines, name, size), name, start)
        if suffix in _JSON_LINES or not first.lstrip().startswith("{"):
            return _json_records(values, name)
        return _unwrapped(values, name, keys, queries)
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
            raise RowTooLong(f"{name}, line {line.number}")
        yield line


# A query a line


def _opens_table(line: str, delimiters: str, where: str) -> bool:
    """Return whether `line` is a header with an input column, or raise if it may be one."""
    line = line[:ROW_LIMIT]
    if _NAMED_DELIMITER.fullmatch(line.strip("\n ")):
        return True
    if any(is_header(_first_cells([line], sign), ["input"]) for sign in delimiters):
        return True
    cells = [fold_key(cell) for cell in re.split(f"[{_DELIMITERS}]", line, maxsplit=100)]
    if "input" in cells:
        advice = "name the file .csv if it is a table"
    elif len(cells) > 1 and ", " not in line and all(cell.isidentifier() for cell in cells):
        advice = f"if it is a table, give --input-key one of {listing(cells)}"
    else:
        return False
    raise ValueError(
        f"{where}: this could be a header or a query; {advice}, and otherwise save the queries as "
        "JSON Lines"
    )


def _read_lines(lines: Lines, name: str) -> Iterator[Record]:
    for number, line in lines:
        if line.strip():
            cells = [("input", line.removesuffix("\n"))]
            yield Record(dict(cells), f"{name}, line {number}", cells)


# CSV and TSV

# Plainer words for the csv module's errors, which differ only in their messages.
_CAUSES = {
    "end of data": "a quote is never closed",
    "expected after": 'text follows a closing quote; quote the whole cell, and write "" inside it',
}
_OPENS_CELL = re.compile(r'(^|\t) *"')
_LEAVES_CELL_OPEN = re.compile(r'(^|\t) *"([^"]|"")*+$')


class _Row(NamedTuple):
    where: str
    texts: list[Any]  # the cells without the spaces that follow a delimiter
    cells: list[str]  # the cells with those spaces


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
        rows = _without_cut_cells(rows, top.texts, delimiter)
    yield from header.records(rows)


def _from_header(
    lines: Lines, delimiters: str, keys: Sequence[str]
) -> tuple[Lines, str, list[int]]:
    """Find a table's header, which may stand under a title.

    The result holds the lines from the header on, the delimiter, and the number of filled cells in
    each line above the header. If no line names the wanted columns, the first line is taken for the
    header, so that the error lists its names.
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
            above = [sum(map(filled, _first_cells([line], sign))) for _, line in passed]
            return lines, sign, above
        passed += islice(lines, 1)
    first = next((line for _, line in passed if line.strip()), "")
    return chain(passed, lines), max(delimiters, key=first.count), []


def _first_cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """Return the cells of the first row, or none if the csv module can't read the row."""
    csv.field_size_limit(ROW_LIMIT)
    with suppress(csv.Error):
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    return []


def _rows(
    lines: Lines, name: str, delimiter: str, width: int = 0, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Row]:
    """Yield the rows that aren't blank, and read no line before its row is asked for.

    Every row must have `width` cells, unless `width` is 0.
    """
    where = ""
    taken: list[str] = []  # the lines of the row that is being read
    size = 0

    def taking() -> Iterator[str]:
        nonlocal where, size
        for number, line in lines:
            if not taken:
                where = f"{name}, line {number}"
                size = 0
            taken.append(line)
            size += len(line)
            if size > ROW_LIMIT:
                raise RowTooLong(where, "; is a quote never closed?")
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


def _without_cut_cells(rows: Iterator[_Row], names: list[str], delimiter: str) -> Iterator[_Row]:
    """Yield `rows`, with `Unusable` cells in each row that has text past the last named column.

    A header that ends in a delimiter would otherwise hide a row with an unquoted delimiter.
    """
    named = max(i for i, name in enumerate(names, 1) if filled(name))
    cause = (
        "may be cut, since the row goes on past the header's last name; name that column, or put "
        f"a cell that holds {delimiter!r} in double quotes"
    )
    for row in rows:
        is_cut = any(map(filled, row.texts[named:]))
        yield row._replace(texts=[Unusable(cause, text) for text in row.texts]) if is_cut else row


def _tab_rows(lines: Lines, name: str, width: int, live: bool) -> Iterator[_Row]:
    """Yield the rows of a TSV, in which a quote may either quote a cell or be plain text.

    Once a quote opens a cell, the rest of the file decides which it is. A pipe's later lines may
    never come, so there each line decides for itself, unless it leaves a quote open.
    """
    unsettled = _LEAVES_CELL_OPEN if live else _OPENS_CELL
    for line in lines:
        if unsettled.search(line.text):
            yield from _either_dialect(chain([line], lines), name, width)
        elif '"' in line.text:
            yield from _either_dialect(iter([line]), name, width)
        else:
            yield from _rows(iter([line]), name, "\t", width)


def _either_dialect(lines: Lines, name: str, width: int) -> list[_Row]:
    """Read lines of TSV in whichever of its two dialects gives every row `width` cells.

    Spreadsheets quote cells, and most corpora leave a quote as text. If both dialects fit, they
    must agree on where the rows end.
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

JSON_LIMIT = 2**27  # the size of a file that is not JSON Lines, and so is read whole
_JSON = json.JSONDecoder(object_pairs_hook=unique, parse_int=Number, parse_float=Number)
_NOT_SPACE = re.compile(r"\S")
_DEEPEST = 200  # levels of nesting, well within Python's recursion limit

_Values = Iterator[tuple[int, Any]]  # each top-level value, after the line on which it starts


def _is_json_lines(first: str, suffix: str, live: bool) -> bool:
    """Return whether JSON that starts with the line `first` has one object on each line."""
    line = first.strip()
    if not line.startswith("{"):
        return False
    if suffix in _JSON_LINES:
        return line != "{"  # a lone brace opens an indented object, as jq writes them
    if len(first) > ROW_LIMIT:
        return False
    try:
        _JSON.raw_decode(line)
    except (ValueError, RecursionError):
        return live and line.endswith("}")  # report a pipe's bad row without waiting for its end
    return True


def _json_by_line(lines: Lines, name: str) -> _Values:
    for number, line in _within_limit(lines, name):
        yield from _json_values(line.rstrip(), name, number)


def _whole_text(lines: Lines, name: str, size: int) -> str:
    """Join the lines, or raise once the file's `size` or the characters read pass `JSON_LIMIT`."""
    text = io.StringIO()
    for _, line in lines:
        text.write(line)
        if max(size, text.tell()) > JSON_LIMIT:
            raise ValueError(
                f"{name} is over {JSON_LIMIT >> 20} MiB, the limit for JSON that is read whole; "
                "save it as JSON Lines (.jsonl), with one object a line, which may have any size"
            )
    return text.getvalue()


def _json_values(text: str, name: str, first_line: int) -> _Values:
    """Decode the top-level values of `text`. Joined files and jq's output have several."""
    line = first_line
    start = end = 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: "
                f"column {error.colno}); the file must hold one object a line, or one array of "
                "objects"
            ) from None
        except RecursionError:
            raise ValueError(f"{name}, line {line}: the JSON is nested too deeply") from None
        yield line, value


def _json_records(values: _Values, name: str) -> Iterator[Record]:
    """Yield a record for each top-level object, and for each item of a top-level array."""
    for line, value in values:
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield _record(item, f"{name}, item {number} of the array at line {line}")
        else:
            yield _record(value, f"{name}, line {line}")


def _unwrapped(values: _Values, name: str, keys: Sequence[str], queries: bool) -> Iterator[Record]:
    """Yield the rows of JSON that starts with an object, which may wrap them: {"data": [...]}.

    An object is such a wrapper if it is alone in the file, has none of `keys`, and holds a list of
    objects. A chat's messages and a query's own examples don't count as that list.
    """
    records = _json_records(values, name)
    outer = next(records)
    own = ("messages", EXAMPLES) if queries and len(outer.fields) > 1 else ("messages",)
    lists = {
        key: value
        for key, value in outer.fields.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and key not in own
    }
    if not lists or any(map(outer.has, keys)):
        yield from chain([outer], records)
    elif second := next(records, None):
        yield from chain([outer, second], records)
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
    if _is_too_deep(value):
        raise ValueError(f"{where}: the JSON is nested too deeply")
    cells = members(value)
    return Record(folded(cells), where, cells)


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
