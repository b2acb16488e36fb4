"""CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dllm_fast.formats.rows import Record, filled, under_header

_LONGEST_CELL = 2**31 - 1
_CAUSES = {
    "end of data": "a quote is never closed",
    "expected after": 'text follows a closing quote; quote the whole cell, and write "" inside it',
}

_Row = tuple[str, list[str]]  # its place and its cells


def delimiter_of(header: str) -> str:
    return max(",\t;", key=re.sub(r'"[^"]*"', "", header).count)


def read_delimited(
    lines: Iterable[str], delimiter: str, name: str, start: int, keys: Sequence[str]
) -> Iterator[Record]:
    """`lines` open with the header, which is line `start` of the file."""
    csv.field_size_limit(_LONGEST_CELL)
    if delimiter == "\t":
        return under_header(_tab_rows(list(lines), name, start), keys)
    return under_header(_rows(lines, name, start, delimiter), keys)


def _rows(
    lines: Iterable[str], name: str, start: int, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Row]:
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    width, where = 0, f"{name}, line {start}"
    try:
        for cells in reader:
            width = width or len(cells)
            if any(map(filled, cells)):
                if len(cells) != width:
                    raise ValueError(
                        f"{where}: {len(cells)} cell(s) under a header of {width}; the first line "
                        f"must name the columns, and a cell that holds {delimiter!r} must be in "
                        "double quotes"
                    )
                yield where, cells
            where = f"{name}, line {start + reader.line_num}"
    except csv.Error as error:
        cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), str(error))
        raise ValueError(f"{where}: not valid CSV: {cause}") from None


def _tab_rows(lines: list[str], name: str, start: int) -> list[_Row]:
    """TSV has two dialects: spreadsheets quote cells, and most corpora leave a quote as text.

    A file is in the one that fills every row. If both do, they must agree on where rows end.
    """

    def reading(quoting: int) -> tuple[list[_Row], ValueError | None]:
        rows: list[_Row] = []
        try:
            rows.extend(_rows(lines, name, start, "\t", quoting))
        except ValueError as error:
            return rows, error
        return rows, None

    (quoted, quoted_error), (plain, plain_error) = map(reading, (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
    if quoted_error and plain_error:
        raise plain_error if len(plain) > len(quoted) else quoted_error
    if quoted_error or plain_error:
        return plain if quoted_error else quoted
    for where, cells in quoted:
        if any("\n" in cell for cell in cells):
            raise ValueError(
                f"{where}: ambiguous quote: the file has {len(plain) - 1} rows if it is text, and "
                f"{len(quoted) - 1} if it opens a cell of several lines; save it as CSV or JSON"
            )
    return quoted
