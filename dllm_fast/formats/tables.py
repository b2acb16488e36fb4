"""Tables, and their forms for a terminal, Markdown and a spreadsheet. Text stays text in each."""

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
    """`text` with its control characters spelled out, but for those in `keep`."""

    def control(c: str) -> bool:
        return c not in keep and (unicodedata.category(c) in ("Cc", "Cs") or c in _BIDI_CONTROLS)

    return "".join(ascii(c)[1:-1] if control(c) else c for c in text)


def show(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        grid.add_column(Text(printable(column)), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = rich.console.Console(
        width=None if sys.stdout.isatty() else 1000
    )  # a log needn't fold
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
    """CSV that may also be shown on a terminal."""
    return "".join(csv_line(printable(x) if isinstance(x, str) else x for x in row) for row in rows)


def csv_line(cells: Iterable[object]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        if not isinstance(value, str) or _SIGNED_NUMBER.fullmatch(value):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value

    csv.writer(out := io.StringIO()).writerow(map(cell, cells))  # its CRLF makes it quote a CR
    return out.getvalue().removesuffix("\r\n") + "\n"
