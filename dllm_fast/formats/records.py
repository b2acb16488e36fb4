"""The one reader of users' files: JSON Lines, a JSON array, CSV or TSV."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_unicode


@dataclass(frozen=True)
class Record:
    """One row of a file. Its keys are stripped and case-folded, and its numbers are text."""

    fields: dict[str, Any]
    where: str  # "shots.csv, line 7"

    def text(self, key: str) -> str:
        """The stripped text under `key`, in any letter case.

        >>> Record({"input": "France"}, "shots.csv, line 2").text("Input")
        'France'
        """
        if fold_key(key) not in self.fields:
            present = ", ".join(map(repr, self.fields)) or "none"
            raise ValueError(f"{self.where}: no {key!r} key; the keys here are {present}")
        value = self.fields[fold_key(key)]
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            raise ValueError(f"{self.where}: {key!r} is {_kind(value)}, where text is wanted")
        check_unicode(f"{self.where}: {key!r}", value)
        return value.strip()


def fold_key(key: str) -> str:
    """`key` as `Record.fields` spells it."""
    return key.strip().casefold()


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Yield the rows of a UTF-8 file, reading JSON Lines and tables only as far as asked.

    Content that can't be understood is a one-line ValueError with the file, line and cause.
    """
    name = os.fspath(path)
    record = None
    # Universal newlines, which the csv module advises against, make a CRLF inside a cell an LF.
    with open(path, encoding="utf-8-sig") as file:
        for record in _parse(_decoded(file, name), name):
            yield record
    if record is None:
        raise ValueError(f"{name}, line 1: the file has no rows of data")


def read_pairs(
    path: str | os.PathLike[str], input_key: str = "input", output_key: str = "output"
) -> list[tuple[str, str]]:
    """Every row of a file as an (input, output) pair."""
    return [(record.text(input_key), record.text(output_key)) for record in read_records(path)]


def _decoded(file: Iterable[str], name: str) -> Iterator[str]:
    number = 1
    try:
        for line in file:
            yield line
            number += 1
    except UnicodeDecodeError as error:
        # The decoder works a chunk ahead of the lines that it has handed over.
        number += error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{name}, line {number}: not UTF-8 text; save the file as UTF-8") from None


def _parse(lines: Iterator[str], name: str) -> Iterator[Record]:
    """Choose the format by the suffix, or by the first line where that says nothing (a pipe)."""
    start, first = next(((n, line) for n, line in enumerate(lines, 1) if _has_data(line)), (0, ""))
    if not first:
        return iter(())
    lines = chain([first], lines)
    suffix, opening = Path(name).suffix.lower(), first.lstrip()[0]
    is_json = suffix in (".json", ".jsonl", ".ndjson") or opening in "[{"
    if suffix in (".csv", ".tsv") or not is_json:
        return _table(lines, first, name, start)
    if opening == "[":
        return _json_array("".join(lines), name, start)
    return _json_lines(lines, name, start)


def _has_data(line: str) -> bool:
    """False for a blank line, and for a spreadsheet's empty row."""
    return re.search(r'[^\s,;"]', line) is not None


def _table(lines: Iterable[str], header: str, name: str, start: int) -> Iterator[Record]:
    unquoted = re.sub(r'"[^"]*"', "", header)
    delimiter = "\t" if name.lower().endswith(".tsv") else max(",\t;", key=unquoted.count)
    # A header typed as "input, output" shows that the space belongs to the delimiter.
    spaced = f"{delimiter} " in unquoted
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    keys: list[str] = []
    where = f"{name}, line {start}"
    try:
        for cells in reader:
            if not keys:
                keys = cells
                _record(((key, "") for key in keys if key.strip()), where)
            elif any(cell.strip() for cell in cells):
                yield _table_row(keys, cells, delimiter, where)
            where = f"{name}, line {start + reader.line_num}"
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else repr(str(error))
        raise ValueError(f"{where}: not valid CSV: {cause}") from None


def _table_row(keys: list[str], cells: list[str], delimiter: str, where: str) -> Record:
    if len(cells) != len(keys):
        raise ValueError(
            f"{where}: {len(cells)} cell(s) under a header of {len(keys)}; the first line must "
            f"name the columns, and a cell that holds {delimiter!r} must be in double quotes"
        )
    columns = list(zip(keys, cells, strict=True))
    # Spreadsheets leave empty columns unnamed, and pandas its index, which comes first.
    for key, cell in columns[1:]:
        if cell.strip() and not key.strip():
            raise ValueError(f"{where}: a cell has text in a column that the header doesn't name")
    return _record(((key, cell) for key, cell in columns if key.strip()), where)


class _Object(dict[str, Any]):
    """A JSON object that remembers its pairs, since a dict silently drops a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_JSON = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str)
_ITEM_START = re.compile(r"[^\s,]")


def _json_lines(lines: Iterable[str], name: str, start: int) -> Iterator[Record]:
    for number, line in enumerate(lines, start):
        if line.strip():
            value = _json_value(line.rstrip(), name, number)
            yield _json_record(value, f"{name}, line {number}")


def _json_array(text: str, name: str, start: int) -> Iterator[Record]:
    number, counted, end = start, 0, text.index("[") + 1
    # The json module tells no positions, so a second walk finds the line that each item opens on.
    for value in _json_value(text, name, start):
        item = next(_ITEM_START.finditer(text, end)).start()
        number += text.count("\n", counted, item)
        counted, end = item, _JSON.raw_decode(text, item)[1]
        yield _json_record(value, f"{name}, line {number}")


def _json_value(text: str, name: str, start: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {start + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f"{error.colno}); the file must hold one object a line, or one array of objects"
        ) from None
    except RecursionError:
        raise ValueError(f"{name}, line {start}: the JSON is nested too deeply") from None


def _json_record(value: Any, where: str) -> Record:
    if not isinstance(value, _Object):
        raise ValueError(f"{where}: a row must be a JSON object, and this is {_kind(value)}")
    return _record(value.pairs, where)


def _record(pairs: Iterable[tuple[str, Any]], where: str) -> Record:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fold_key(key) in fields:
            raise ValueError(f"{where}: the key {fold_key(key)!r} appears twice")
        fields[fold_key(key)] = value
    return Record(fields, where)


def _kind(value: Any) -> str:
    for cls, kind in ((dict, "an object"), (list, "a list"), (str, "text or a number")):
        if isinstance(value, cls):
            return kind
    return json.dumps(value)  # null, true, false, NaN, Infinity
