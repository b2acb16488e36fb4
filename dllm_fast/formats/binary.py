"""Read and write Parquet files and Excel workbooks."""

import datetime
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from dllm_fast.extras import require
from dllm_fast.formats.rows import (
    HEADER_WITHIN,
    ROW_LIMIT,
    Header,
    Number,
    Record,
    Typed,
    Unusable,
    as_text,
    brief,
    filled,
    folded,
    is_header,
    too_long,
)

_BATCH = 64  # rows
_CHUNK = 2**20  # bytes
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH, _DIGITS = 2**20, 2**14, 2**15 - 1, 15  # Excel's limits
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

_Sheet = dict[int, dict[int, tuple[str | Unusable, Any]]]  # by row and column: as read, as it is


@contextmanager
def _reading(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zip, XML, Thrift and each codec have their own
        if isinstance(error, MemoryError) or str(error).startswith(f"{name}, "):  # ours
            raise
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} can't be read as {form} ({cause:.120})") from None


def _native(value: Any) -> Any:
    """JSON's numbers as Python's, but for those that this would round."""
    if isinstance(value, Number):
        with suppress(ValueError, ArithmeticError):
            number = json.loads(value)
            if Decimal(repr(number)) == Decimal(value):
                return number
        return str(value)
    if isinstance(value, dict):
        return {key: _native(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_native, value))
    return value.value if isinstance(value, Typed) else value


# Parquet


def read_parquet(file: IO[bytes], name: str, keys: Sequence[str]) -> Iterator[Record]:
    require("pyarrow", "files")
    import pyarrow.parquet as parquet

    with _reading(name, "Parquet"):
        table, number = parquet.ParquetFile(file), 1
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > ROW_LIMIT * max(1, group.num_rows):  # before it is unpacked
                raise too_long(f"{name}, row {number}{' or a later one' * (group.num_rows > 1)}")
            number += group.num_rows
        names, classes, number = table.schema_arrow.names, _class_names(table.schema_arrow), 1
        for batch in table.iter_batches(_BATCH, use_threads=False):
            for index in range(len(batch) if batch.nbytes > ROW_LIMIT else 0):
                if batch.take([index]).nbytes > ROW_LIMIT:
                    raise too_long(f"{name}, row {number + index}")
            columns = map(_column, batch.columns, map(classes.get, names))
            for row in zip(*columns, strict=True):
                cells = list(zip(names, row, strict=True))
                fields = folded((key, _as_read(cell.value)) for key, cell in cells)
                yield Record(fields, f"{name}, row {number}", cells)
                number += 1


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The datasets library stores a class as a number, and the classes' names in the metadata."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: feature["names"]
        for name, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _column(array: Any, classes: list[str] | None) -> list[Typed]:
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
    """What the JSON reader would give for the same value: numbers and dates are text."""
    if isinstance(value, dict):
        return {key: _as_read(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_read, value))
    if value is None or isinstance(value, bool | bytes):
        return value
    return value if isinstance(value, float) and math.isnan(value) else str(value)


def parquet_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    import pyarrow.parquet

    spelled = [name.encode(errors="backslashreplace").decode() for name in names]
    table = pyarrow.table(list(map(_array, zip(*rows, strict=True))), names=spelled)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def _array(cells: Sequence[Any]) -> Any:
    """A column in its own type, or as text if no one type holds all its values."""
    import pyarrow as arrow

    if isinstance(cells[0], Typed) and isinstance(cells[0].form, arrow.Array):
        return arrow.chunked_array(list({id(cell.form): cell.form for cell in cells}.values()))
    values = list(map(_native, cells))
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float} or len(kinds) == 1:
        with suppress(arrow.ArrowException, ValueError, OverflowError):
            array = arrow.array(values)
            # Arrow would give objects each other's keys, and Parquet has no empty one.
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
    """The first visible sheet that names the wanted columns, or else that has anything in it."""
    openpyxl = require("openpyxl", "files")
    with _reading(name, "xlsx"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it can't keep
        content = io.BytesIO(file.read())
        with zipfile.ZipFile(content) as archive:
            _check_row_sizes(archive, name)
            about = b"".join(archive.read(n) for n in archive.namelist() if n == "xl/workbook.xml")
        computed = b'fullCalcOnLoad="1"' not in about
        with closing(openpyxl.load_workbook(content, read_only=True, keep_links=False)) as book:
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = {s.title: rows for s in visible if (rows := _sheet(s, name, computed))}
    if not sheets:
        return
    headers = (
        (title, number)
        for title, rows in sheets.items()
        for number, row in islice(rows.items(), HEADER_WITHIN)
        if is_header((text for text, _ in row.values() if isinstance(text, str)), keys)
    )
    title, top = next(headers, None) or next((title, min(rows)) for title, rows in sheets.items())
    if len(sheets) > 1:
        warnings.warn(
            f"{name} has {len(sheets)} sheets, and only {brief(title)} is read", stacklevel=1
        )
    rows = {number: row for number, row in sheets[title].items() if number >= top}
    columns = sorted({column for row in rows.values() for column in row})

    def padded(number: int) -> tuple[str, Sequence[Any], Sequence[Any]]:
        texts, cells = zip(*(rows[number].get(c, ("", None)) for c in columns), strict=True)
        return f"{name}, row {number}", texts, cells

    where, _, names = padded(top)
    above = (len(row) for number, row in sheets[title].items() if number < top)
    header = Header(where, list(map(as_text, names)), keys, above)
    yield from header.records(padded(number) for number in rows if number > top)


def _check_row_sizes(archive: zipfile.ZipFile, name: str) -> None:
    """An XML parser would take a row or a shared string into memory whole."""
    for part in archive.infolist():
        if part.file_size > ROW_LIMIT and re.search(r"sheet\d*\.xml$|Strings\.xml$", part.filename):
            with archive.open(part) as file:
                unbroken = 0
                while chunk := file.read(_CHUNK):
                    unbroken = 0 if b"row>" in chunk or b"si>" in chunk else unbroken + len(chunk)
                    if unbroken > ROW_LIMIT:
                        raise too_long(f"{name}, {part.filename}")


def _sheet(sheet: Any, name: str, computed: bool) -> _Sheet:
    """The cells that have something in them.

    This is the parser behind openpyxl's `iter_rows`, which gives a formula or its stored value but
    never both, and pads a row out to its last styled cell: 16,384 of them, if that is the last one.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = super().parse_cell(element)
            if (formula := element.findtext(FORMULA_TAG)) is not None:
                # Until it is computed, openpyxl stores nothing, and XlsxWriter a zero.
                absent = cell["value"] is None and cell["data_type"] != "str"
                if absent or (cell["value"] == 0 and not computed):
                    cell |= {"value": f"={formula}", "data_type": "f"}
            return cell

    book, rows = sheet.parent, {}
    dates = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as source:
        for number, cells in Parser(source, sheet._shared_strings, True, *dates).parse():
            if sum(len(c["value"]) for c in cells if isinstance(c["value"], str)) > ROW_LIMIT:
                raise too_long(f"{name}, row {number}")
            used = [c for c in cells if c["value"] is not None]
            if any(filled(c["value"]) for c in used):
                rows[number] = {c["column"]: _cell(ReadOnlyCell(sheet, **c)) for c in used}
    return rows


def _cell(cell: Any) -> tuple[str | Unusable, Any]:
    """The text that Excel shows, where the stored value settles it, and that value."""
    from openpyxl.utils.escape import unescape

    value, form = cell.value, cell.number_format
    if cell.data_type == "f":
        cause = "save the workbook in Excel, or store the cell as text"
        return Unusable(f"is the formula {brief(value)}, with no value; {cause}", value), value
    if cell.data_type == "e":
        return Unusable(f"is the error {brief(value)}", value), value
    if isinstance(value, str):
        return (text := unescape(value).replace("\r\n", "\n")), text
    if isinstance(value, bool):
        return str(value).upper(), value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time.min:
        value = value if "h" in form.lower() else value.date()
    kept = Typed(value, form)
    if isinstance(value, int) and (form in ("General", "@") or set(form) == {"0"}):
        return "-" * (value < 0) + str(abs(value)).zfill(form.count("0")), kept
    if isinstance(value, float) and form in ("General", "@"):
        return f"{value:.{_DIGITS}g}", kept
    cause = (
        f"is a number or date in the format {brief(form)}, so its text is unclear; "
        "save the sheet as CSV, which keeps what is shown"
    )
    return Unusable(cause, as_text(value)), kept


def check_sheet_holds(where: str, rows: int, columns: int, cells: Iterable[Any]) -> None:
    """Of a sheet that has this size once `cells` are in it. openpyxl would cut a long one short."""
    longest = max((len(_escaped(cell)) for cell in cells), default=0)
    for size, limit, what in (
        (rows, _SHEET_ROWS, "rows"),
        (columns, _SHEET_COLUMNS, "columns"),
        (longest, _CELL_LENGTH, "characters in a cell"),
    ):
        if size > limit:
            raise ValueError(f"{where}: Excel holds at most {limit:,} {what}; write another format")


def workbook_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """Made in memory. openpyxl would put the sheet in a temporary file, and a disk can be full."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.worksheet._writer import WorksheetWriter
    from openpyxl.writer.excel import ExcelWriter

    book, xml = Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet("Answers")
    sheet._writer = WorksheetWriter(sheet, xml)
    sheet._writer.write_top()

    class Writer(ExcelWriter):
        def write_worksheet(self, sheet: Any) -> None:
            sheet.close()
            self._archive.writestr(sheet.path.removeprefix("/"), xml.getvalue())
            self.manifest.append(sheet)

    def written(source: Any) -> Any:
        if (value := _native(source)) is None:
            return None
        if not _excel_holds(value):
            cell = WriteOnlyCell(sheet, _escaped(source))
            cell.data_type = "s"  # never a formula or an error
            return cell
        cell = WriteOnlyCell(sheet, value)
        if isinstance(source, Typed) and isinstance(source.form, str):
            cell.number_format = source.form
        return cell

    for row in (names, *rows):
        sheet.append(list(map(written, row)))
    Writer(book, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED)).save()
    return file.getvalue()


def _excel_holds(value: Any) -> bool:
    """Whether Excel has a type for it, other than text."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _DIGITS
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return isinstance(value, datetime.timedelta)


def _escaped(value: Any) -> str:
    """Excel's spelling of what XML can't hold."""
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
