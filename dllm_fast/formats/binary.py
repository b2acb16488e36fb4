"""Reads and writes Parquet files and Excel workbooks."""

import datetime
import errno
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import IO, Any

from dllm_fast.extras import require
from dllm_fast.formats.rows import (
    HEADER_WITHIN,
    ROW_LIMIT,
    Header,
    Number,
    Record,
    RowTooLong,
    Typed,
    Unusable,
    as_text,
    brief,
    filled,
    fold_key,
    folded,
    is_header,
    listing,
    map_items,
)

_BATCH = 64  # rows
_CHUNK = 2**20  # bytes
# Excel's limits.
_SHEET_ROWS = 2**20
_SHEET_COLUMNS = 2**14
_CELL_LENGTH = 2**15 - 1
_DIGITS = 15
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

# Each cell's text and stored value, by row number and then by column number.
_SheetRow = dict[int, tuple[str | Unusable, Any]]
_Sheet = dict[int, _SheetRow]


@contextmanager
def _reading(name: str, form: str) -> Iterator[None]:
    """Turn any error of a library that reads the file into one line that names the file."""
    try:
        yield
    except (MemoryError, RowTooLong):
        raise
    except Exception as error:  # zip, XML, Thrift and each codec have their own exception types
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} can't be read as {form} ({cause:.120})") from None


def _native(value: Any) -> Any:
    """Return a cell's value in Python's types. A JSON number that would be rounded stays text."""
    if isinstance(value, Number):
        with suppress(ValueError, ArithmeticError):
            number = json.loads(value)
            if Decimal(repr(number)) == Decimal(value):
                return number
        return str(value)
    return value.value if isinstance(value, Typed) else map_items(_native, value)


# Parquet


def read_parquet(file: IO[bytes], name: str, keys: Sequence[str]) -> Iterator[Record]:
    require("pyarrow", "files")
    import pyarrow.parquet as parquet

    with _reading(name, "Parquet"):
        table = parquet.ParquetFile(file)
        _check_group_sizes(table.metadata, name)
        names = table.schema_arrow.names
        classes = _class_names(table.schema_arrow)
        number = 1
        for batch in table.iter_batches(_BATCH, use_threads=False):
            if batch.nbytes > ROW_LIMIT:
                for index in range(len(batch)):
                    if batch.take([index]).nbytes > ROW_LIMIT:
                        raise RowTooLong(f"{name}, row {number + index}")
            columns = map(_column, batch.columns, map(classes.get, names))
            for row in zip(*columns, strict=True):
                cells = list(zip(names, row, strict=True))
                fields = folded((key, _as_read(cell.value)) for key, cell in cells)
                yield Record(fields, f"{name}, row {number}", cells)
                number += 1


def _check_group_sizes(metadata: Any, name: str) -> None:
    """Refuse a row group whose average row is too long, before the group is unpacked."""
    number = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > ROW_LIMIT * max(1, group.num_rows):
            later = " or a later one" if group.num_rows > 1 else ""
            raise RowTooLong(f"{name}, row {number}{later}")
        number += group.num_rows


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of each column's classes, for a file that the datasets library wrote.

    That library stores a class as a number, and the classes' names in the metadata.
    """
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: feature["names"]
        for name, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _column(array: Any, classes: list[str] | None) -> list[Typed]:
    """Return the cells of an Arrow array, with class numbers replaced by their names."""
    import pyarrow as arrow

    if classes and arrow.types.is_integer(array.type):
        labels: dict[int, str | None] = {-1: None, **dict(enumerate(classes))}  # -1 is unlabelled
        named = [None if n is None else labels.get(n, str(n)) for n in array.to_pylist()]
        array = arrow.array(named, arrow.string())
    if array.type == arrow.float32():  # widened directly, 0.1 would be 0.10000000149011612
        values = array.cast(arrow.string()).cast(arrow.float64()).to_pylist()
    else:
        try:
            values = array.to_pylist()
        except (ValueError, OverflowError):  # a time that Python's types can't hold
            values = array.cast(arrow.string()).to_pylist()
    return [Typed(value, array) for value in values]


def _as_read(value: Any) -> Any:
    """Return a value as the JSON reader would give it, with numbers and dates as text."""
    if value is None or isinstance(value, bool | bytes | dict | list | tuple):
        return map_items(_as_read, value)
    return value if isinstance(value, float) and math.isnan(value) else str(value)


def parquet_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """Return the bytes of a Parquet file with these column names and rows."""
    import pyarrow.parquet

    spelled = [name.encode(errors="backslashreplace").decode() for name in names]
    table = pyarrow.table(list(map(_array, zip(*rows, strict=True))), names=spelled)
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file)
    return file.getvalue()


def _array(cells: Sequence[Any]) -> Any:
    """Return a column as an Arrow array of its own type, or of text if its types are mixed."""
    import pyarrow as arrow

    if isinstance(cells[0], Typed) and isinstance(cells[0].form, arrow.Array):
        return arrow.chunked_array(list({id(cell.form): cell.form for cell in cells}.values()))
    values = list(map(_native, cells))
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float} or len(kinds) == 1:
        with suppress(arrow.ArrowException, ValueError, OverflowError):
            array = arrow.array(values)
            # Arrow would give objects each other's keys, and Parquet can't hold an empty object.
            flat = not arrow.types.is_nested(array.type)
            if flat or (array.to_pylist() == values and "struct<>" not in str(array.type)):
                return array
    texts = (
        None if value is None else as_text(cell).encode(errors="backslashreplace")
        for value, cell in zip(values, cells, strict=True)
    )
    return arrow.array(texts, arrow.string())


# Excel


def read_workbook(file: IO[bytes], name: str, keys: Sequence[str]) -> Iterator[Record]:
    """Yield the rows of every visible sheet that names the wanted columns.

    Another sheet, such as a cover, is passed over like an unused column, unless it looks like more
    of the same table. If no sheet names the columns, the error describes the first sheet.
    """
    require("openpyxl", "files")
    with _reading(name, "xlsx"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it can't keep
        sheets = _visible_sheets(file.read(), name)
    if not sheets:
        return
    tops = {title: _header_number(rows, keys) for title, rows in sheets.items()}
    tables = {title: top for title, top in tops.items() if top is not None}
    if not tables:
        first = next(iter(sheets))
        tables[first] = min(sheets[first])
    elif others := [title for title in sheets if title not in tables]:
        headers = [sheets[title][top] for title, top in tables.items()]
        for title in others:
            if any(_resembles(sheets[title], header) for header in headers):
                raise ValueError(
                    f"{name}: the sheet {brief(title)} may hold more rows, but has no header with "
                    f"{listing(keys)}; give it that header, or hide the sheet"
                )
    for title, top in tables.items():
        place = f"{name}, sheet {brief(title)}" if len(sheets) > 1 else name
        yield from _sheet_records(sheets[title], top, place, keys)


def _words(row: _SheetRow) -> list[str]:
    return [fold_key(text) for text, _ in row.values() if isinstance(text, str) and filled(text)]


def _header_number(sheet: _Sheet, keys: Sequence[str]) -> int | None:
    """Return the number of the row that names the wanted columns, if the sheet has such a row."""
    top_rows = islice(sheet.items(), HEADER_WITHIN)
    return next((number for number, row in top_rows if is_header(_words(row), keys)), None)


def _resembles(sheet: _Sheet, header: _SheetRow) -> bool:
    """Return whether a sheet is as wide as `header`, or has one of the header's names on top."""
    top_rows = list(islice(sheet.values(), HEADER_WITHIN))
    widest = max(top_rows, key=len)
    return len(widest) == len(header) or not set(_words(header)).isdisjoint(_words(widest))


def _sheet_records(sheet: _Sheet, top: int, place: str, keys: Sequence[str]) -> Iterator[Record]:
    """Return the records below the header, which is the row with the number `top`."""
    rows = {number: row for number, row in sheet.items() if number >= top}
    columns = sorted({column for row in rows.values() for column in row})

    def padded(number: int) -> tuple[str, Sequence[Any], Sequence[Any]]:
        texts, cells = zip(*(rows[number].get(c, ("", None)) for c in columns), strict=True)
        return f"{place}, row {number}", texts, cells

    where, _, names = padded(top)
    above = (len(row) for number, row in sheet.items() if number < top)
    header = Header(where, list(map(as_text, names)), keys, above)
    return header.records(padded(number) for number in rows if number > top)


def _visible_sheets(content: bytes, name: str) -> dict[str, _Sheet]:
    """Return the visible sheets that have anything in them, by their titles."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_row_sizes(archive, name)
        # openpyxl reports this flag as set where the file leaves it out, as Excel does.
        about = b"".join(archive.read(n) for n in archive.namelist() if n == "xl/workbook.xml")
        computed = b'fullCalcOnLoad="1"' not in about

    # openpyxl gives either a cell's formula or its stored value, so the book is opened twice.
    load = partial(load_workbook, read_only=True, keep_links=False)
    with (
        closing(load(io.BytesIO(content))) as book,
        closing(load(io.BytesIO(content), data_only=True)) as results,
    ):
        sheets = {
            sheet.title: _sheet(sheet, results[sheet.title], name, computed)
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
        }
    return {title: rows for title, rows in sheets.items() if rows}


def _check_row_sizes(archive: zipfile.ZipFile, name: str) -> None:
    """Refuse a row or a shared string that is too long, before the XML parser holds it whole."""
    for part in archive.infolist():
        if part.file_size > ROW_LIMIT and re.search(r"sheet\d*\.xml$|Strings\.xml$", part.filename):
            with archive.open(part) as file:
                unbroken = 0
                while chunk := file.read(_CHUNK):
                    unbroken = 0 if b"row>" in chunk or b"si>" in chunk else unbroken + len(chunk)
                    if unbroken > ROW_LIMIT:
                        raise RowTooLong(f"{name}, {part.filename}")


def _sheet(sheet: Any, results: Any, name: str, computed: bool) -> _Sheet:
    """Return the cells that have something in them, with each formula replaced by its result.

    `results` is the same sheet with stored values in place of formulas. It is parsed only as far as
    the last formula. `computed` is false if the workbook asks Excel to compute it on opening.
    """
    # Some programs declare a wrong size, and openpyxl would drop the cells outside it.
    sheet.reset_dimensions()
    results.reset_dimensions()
    result_rows = enumerate(results.iter_rows(), 1)
    rows = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [cell for cell in row if cell.value is not None]
        if any(cell.data_type == "f" for cell in cells):
            stored = next(found for at, found in result_rows if at == number)
            cells = [_result(cell, stored[cell.column - 1], computed) for cell in cells]
            cells = [cell for cell in cells if cell.value is not None]
        if sum(len(cell.value) for cell in cells if isinstance(cell.value, str)) > ROW_LIMIT:
            raise RowTooLong(f"{name}, row {number}")
        if any(filled(cell.value) for cell in cells):
            rows[number] = {cell.column: _cell(cell) for cell in cells}
    return rows


def _result(cell: Any, stored: Any, computed: bool) -> Any:
    """Return the cell that has a formula's stored value, or `cell` if it was never computed."""
    # Until a formula is computed, openpyxl stores nothing for it, and XlsxWriter stores a zero.
    # A formula whose result is empty text has no value either, but has the type "str".
    absent = stored.value is None and stored.data_type != "str"
    placeholder = stored.value == 0 and not computed
    return cell if absent or placeholder else stored


def _cell(cell: Any) -> tuple[str | Unusable, Any]:
    """Return the text that Excel shows for a cell, and the value that the cell stores.

    The text is `Unusable` where the stored value doesn't settle it, as with a formatted date.
    """
    from openpyxl.utils.escape import unescape

    value, form = cell.value, cell.number_format
    if cell.data_type == "f":
        if not isinstance(value, str):  # an array formula, or a data table, which has no text
            value = getattr(value, "text", "=")
        cause = "save the workbook in Excel, or store the cell as text"
        return Unusable(f"is the formula {brief(value)}, with no value; {cause}", value), value
    if cell.data_type == "e":
        return Unusable(f"is the error {brief(value)}", value), value
    if isinstance(value, str):
        text = unescape(value).replace("\r\n", "\n")
        return text, text
    if isinstance(value, bool):
        return str(value).upper(), value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time.min:
        value = value if "h" in form.lower() else value.date()
    kept = Typed(value, form)
    if isinstance(value, int) and (form in ("General", "@") or set(form) == {"0"}):
        sign = "-" if value < 0 else ""
        return sign + str(abs(value)).zfill(form.count("0")), kept
    if isinstance(value, float) and form in ("General", "@"):
        return f"{value:.{_DIGITS}g}", kept
    cause = (
        f"is a number or date in the format {brief(form)}, so its text is unclear; "
        "save the sheet as CSV, which keeps what is shown"
    )
    return Unusable(cause, as_text(value)), kept


def check_sheet_holds(where: str, rows: int, columns: int, cells: Iterable[Any]) -> None:
    """Raise if a sheet of this size, or the text of one of `cells`, is too large for Excel.

    openpyxl would silently cut a long cell short.
    """
    longest = max((len(_escaped(cell)) for cell in cells), default=0)
    for size, limit, what in (
        (rows, _SHEET_ROWS, "rows"),
        (columns, _SHEET_COLUMNS, "columns"),
        (longest, _CELL_LENGTH, "characters in a cell"),
    ):
        if size > limit:
            raise ValueError(f"{where}: Excel holds at most {limit:,} {what}; write another format")


def workbook_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """Return the bytes of a workbook with one sheet, which has this header and these rows."""
    from openpyxl import Workbook

    book = Workbook()
    sheet = book.active
    sheet.title = "Answers"
    for number, row in enumerate((names, *rows), 1):
        for column, source in enumerate(row, 1):
            value = _native(source)
            if _excel_holds(value):
                cell = sheet.cell(number, column, value)
                if isinstance(source, Typed) and isinstance(source.form, str):
                    cell.number_format = source.form
            elif value is not None:
                cell = sheet.cell(number, column, _escaped(source))
                cell.data_type = "s"  # never a formula or an error
    return _saved(book)


def _saved(book: Any) -> bytes:
    """Return the bytes of a workbook with one sheet, or raise OSError if a disk is full.

    openpyxl passes the sheet through a temporary file. If lxml is installed, a failed write to that
    file raises lxml's own error or, near the sheet's end, no error at all.
    """
    file = io.BytesIO()
    problem = "the sheet doesn't fit in the temporary folder, which TMPDIR sets"
    try:
        book.save(file)
    except MemoryError:
        raise
    except Exception as error:
        raise OSError(errno.ENOSPC, f"{problem} ({error})") from None
    with zipfile.ZipFile(file) as archive:
        if not archive.read("xl/worksheets/sheet1.xml").endswith(b"</worksheet>"):
            raise OSError(errno.ENOSPC, problem)
    return file.getvalue()


def _excel_holds(value: Any) -> bool:
    """Return whether Excel can store `value` as a number, a boolean, a date or a time."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _DIGITS
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return isinstance(value, datetime.timedelta)


def _escaped(value: Any) -> str:
    """Return a value as text, with Excel's escapes for the characters that XML can't hold."""
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
