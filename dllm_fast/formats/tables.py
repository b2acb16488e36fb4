"""Renders tables for a terminal, Markdown or a spreadsheet, without interpreting their text."""

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.table
from rich.text import Text

_SIGNED_NUMBER = re.compile(r" *[-+][\d.,]*\d([eE][-+]?\d+|%)? *")
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    lead: Sequence[str] = ()  # lines before the rows


def printable(text: str, keep: str = "") -> str:
    """Return `text` with its control characters escaped, except for those in `keep`."""

    def control(c: str) -> bool:
        return c not in keep and (unicodedata.category(c) in ("Cc", "Cs") or c in _BIDI_CONTROLS)

    return "".join(ascii(c)[1:-1] if control(c) else c for c in text)


def show(table: Table) -> None:
    """Print a table to standard output."""
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        grid.add_column(Text(printable(column)), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    width = None if sys.stdout.isatty() else 1000  # lines in a log needn't fold
    console = rich.console.Console(width=width)
    if table.title:
        console.print(Text(printable(table.title), style="bold"), soft_wrap=True)
    for line in table.lead:
        console.print(Text(printable(line)), soft_wrap=True)
    if table.rows:
        console.print(grid)
    for note in table.notes:
        console.print(Text(printable(note)), soft_wrap=True)


def markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text))

    rows = [map(plain, table.columns), ["---"] * len(table.columns)]
    rows += [map(plain, row) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = [f"### {plain(table.title)}", *map(plain, table.lead), grid, *map(plain, table.notes)]
    return "\n\n".join(parts) + "\n"


def spreadsheet(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as CSV that is also safe to print on a terminal."""
    return "".join(csv_line(printable(x) if isinstance(x, str) else x for x in row) for row in rows)


def csv_line(cells: Iterable[object]) -> str:
    """Return one line of CSV. Text that a spreadsheet would run gets a leading apostrophe."""

    def cell(value: object) -> object:
        if not isinstance(value, str) or _SIGNED_NUMBER.fullmatch(value):
            return value
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    out = io.StringIO()
    csv.writer(out).writerow(map(cell, cells))  # ending lines in CRLF makes the writer quote a CR
    return out.getvalue().removesuffix("\r\n") + "\n"
