"""Parquet files and Excel workbooks."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

from dllm_fast.extras import require
from dllm_fast.formats.rows import Record, Unusable, brief, filled, folded, under_header

_BATCH = 1024  # rows


def read_parquet(file: IO[bytes], name: str, keys: Sequence[str]) -> Iterator[Record]:
    arrow, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")

    def values(column: Any) -> list[Any]:
        if column.type == arrow.float32():  # widened directly, 0.1 would be 0.10000000149011612
            column = column.cast(arrow.string()).cast(arrow.float64())
        return list(map(_as_json, column.to_pylist()))

    with _reading(name, "Parquet"):
        table = parquet.ParquetFile(file)
        names = table.schema_arrow.names
        batches = table.iter_batches(_BATCH, use_threads=False)
        rows = (row for batch in batches for row in zip(*map(values, batch.columns), strict=True))
        for number, row in enumerate(rows, 1):
            yield Record(folded(zip(names, row, strict=True)), f"{name}, row {number}")


def _as_json(value: Any) -> Any:
    """What the JSON reader would give for the same value: numbers and dates are text."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if value is None or isinstance(value, bool | bytes):
        return value
    return value if isinstance(value, float) and math.isnan(value) else str(value)


def read_workbook(file: IO[bytes], name: str, keys: Sequence[str]) -> Iterator[Record]:
    """The first visible sheet that has anything in it."""
    openpyxl = require("openpyxl", "files")
    with _reading(name, "xlsx"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it can't keep
        book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        with closing(book):
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = {sheet.title: rows for sheet in visible if (rows := _sheet_rows(sheet))}
    if not sheets:
        return
    title, rows = next(iter(sheets.items()))
    if len(sheets) > 1:
        warnings.warn(
            f"{name} has {len(sheets)} sheets, and only the first, {brief(title)}, is read",
            stacklevel=1,
        )
    width = max(map(len, rows.values()))
    padded = ((f"{name}, row {n}", row + [""] * (width - len(row))) for n, row in rows.items())
    yield from under_header(padded, keys)


def _sheet_rows(sheet: Any) -> dict[int, list[Any]]:
    sheet.reset_dimensions()  # some programs state a size that leaves rows out
    rows = (list(map(_shown, row)) for row in sheet.iter_rows())
    return {number: row for number, row in enumerate(rows, 1) if any(map(filled, row))}


def _shown(cell: Any) -> str | Unusable:
    """The text that Excel shows, where the stored value settles it."""
    from openpyxl.utils.escape import unescape

    value, form = cell.value, cell.number_format
    if cell.data_type == "e":
        return Unusable(f"is the error {brief(value)}")
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and form in ("General", "@", "0"):
        return str(value)
    if isinstance(value, float) and form in ("General", "@"):
        return f"{value:.15g}"  # Excel's precision
    return Unusable(
        f"is a number or date in the format {brief(form)}, so its text is unclear; "
        "save the sheet as CSV, which keeps what is shown"
    )


@contextmanager
def _reading(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zip, XML, Thrift and each codec have their own
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} can't be read as {form} ({cause:.120})") from None
