"""Writes the file of answers for `route --out`, which resumes and never overwrites.

Each row has the query's own columns, then the answer's. Until the file is whole, a journal lies
beside it. The journal's first line holds the settings, and each later line holds one row's digest
and answer.

The file follows from the queries and the journal. Resuming therefore writes the file again: it
compares the bytes that are already there, and appends the rest. A workbook or a Parquet file is
written at once, and its bytes may differ each time, so its journal also gets the file's digest.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from dllm_fast.extras import require
from dllm_fast.formats import journal
from dllm_fast.formats.binary import check_sheet_holds, parquet_of, workbook_of
from dllm_fast.formats.files import write_whole
from dllm_fast.formats.rows import Cells, Record, as_json, as_text, fold_key
from dllm_fast.formats.tables import csv_line

_VERSION = 2  # of the journal
_EDITED = "it has been edited; move it away, and it is written anew"
_OPENING = b'{"journal"'  # opens the journal of every release
_WRITTEN = b'{"written": '  # opens a line of the journal that holds the whole file's digest
_APPENDED = (".csv", ".jsonl")
_AT_ONCE = {".xlsx": workbook_of, ".parquet": parquet_of}
_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}


class AnswerFile:
    """A file of answers in one of four formats, with the journal from which it resumes.

    Pass all the queries to `survey` first. Then, inside `open`, `write` their answers in order.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._suffix = path.suffix.lower()
        self._journal_path = path.with_name(path.name + ".resume")
        if self._suffix in _AT_ONCE:
            require(_LIBRARIES[self._suffix], "files")
        elif self._suffix not in _APPENDED:
            raise ValueError(f"--out {path} must end in .csv, .jsonl, .xlsx or .parquet")
        if not os.access(path.parent, os.W_OK):
            raise ValueError(f"--out {path} must be in a folder that exists and can be written")
        if not _has_content(self._journal_path):
            self._check_free()
        self.is_table = self._suffix != ".jsonl"  # a table needs all its columns from the start
        self._columns: dict[tuple[str, int], None] = {}
        self._queries = hashlib.sha256()
        self._held: list[list[Any]] = []  # the rows of a format that is written at once

    def survey(self, records: Iterable[Record]) -> int:
        """Learn the columns, and refuse now what the format couldn't hold. Count the rows."""
        count = 0
        for count, record in enumerate(records, 1):
            self._columns |= dict.fromkeys(_by_column(record.cells))
            self._queries.update(_digest(record).encode())
            if self._suffix == ".xlsx":
                cells = (part for cell in record.cells for part in cell)
                rows = count + 1  # with the header
                check_sheet_holds(record.where, rows, len(self._columns), cells)
        return count

    @contextmanager
    def open(
        self, ours: Sequence[str], settings: Mapping[str, Any], records: Iterator[Record]
    ) -> Iterator[Iterator[dict[str, Any]]]:
        """Lock the file, and yield an iterator over the answers of an interrupted earlier run.

        The iterator takes each answer's row from `records`, which is left at the first row without
        an answer. `ours` names the columns of an answer, and `settings` holds everything that
        decides the answers. If the block ends without an error, the file is whole.
        """
        own = [name for name, _ in self._columns]
        self._ours = list(ours)
        self._names = avoiding(own, ours, "routed_")
        header = [*(distinct(own) if self._suffix == ".parquet" else own), *self._names]
        if self._suffix == ".xlsx":
            check_sheet_holds(str(self.path), 1, len(header), header)
        command = {
            "journal": _VERSION,
            "queries": self._queries.hexdigest(),
            **settings,
            "columns": self._ours,
        }
        with ExitStack() as files:
            self._journal = files.enter_context(journal.locked(self._journal_path, self.path))
            self._keep_journal = _has_content(self._journal_path)
            files.callback(self._remove_spent_journal)  # before the lock is given up
            # The round trip makes the command comparable with a stored one: tuples become lists.
            entries = self._begin(json.loads(json.dumps(command)))
            if self._suffix in _APPENDED:
                with journal.write_errors(self.path):
                    self._file = files.enter_context(self.path.open("a+b", buffering=0))
                self._file.seek(0)
            # With no byte order mark, Excel takes UTF-8 for its own code page.
            self._pending_header = "\ufeff" + csv_line(header) if self._suffix == ".csv" else ""
            yield self._replay(entries, records)
            if self._suffix in _APPENDED:
                journal.sync(self._file)
            elif not self._written:
                self._write_at_once(header)
            self._keep_journal = False

    def write(self, record: Record, answer: Mapping[str, Any]) -> None:
        """Add a row to the journal and the file. A column that `answer` lacks stays empty."""
        journal.append(self._journal, _line([_digest(record), answer]))
        self._keep_journal = True
        self._add_row(record, answer)

    def _begin(self, command: dict[str, Any]) -> list[bytes]:
        """Return the journal's answers if they belong to `command`, or else start a new journal.

        A refusal leaves both the journal and the file as they were.
        """
        lines = self._journal_lines()
        stored = self._decoded(lines[0]) if lines else command
        if stored.get("journal") != _VERSION:
            raise self._refusal(
                "its journal is from another release of dllm-fast, and only that release can "
                "finish it"
            )
        has_answers = len(lines) > 1
        self._keep_journal = has_answers
        self._written = False
        # Values are compared as text, since the order of a schema's keys shapes the answers.
        differing = [k for k in stored | command if _line(stored.get(k)) != _line(command.get(k))]
        if has_answers and not differing:
            if self._suffix in _AT_ONCE and _has_content(self.path):
                self._written = _written_line(self.path.read_bytes()) in lines
                if not self._written:
                    self._check_free()
            journal.mend_end(self._journal)
            return [line for line in self._journal_lines()[1:] if not line.startswith(_WRITTEN)]
        # A user who has removed an unfinished CSV or JSON Lines file wants to start over.
        if has_answers and (self._suffix in _AT_ONCE or _has_content(self.path)):
            raise self._refusal(f"this command differs in its {differing[0]}")
        self._check_free()
        self._keep_journal = False
        self._journal.truncate(0)
        journal.append(self._journal, _line(command))
        return []

    def _journal_lines(self) -> list[bytes]:
        """Return the journal's finished lines, or raise if the file there is not a journal."""
        self._journal.seek(0)
        content = self._journal.read()
        if not _OPENING.startswith(content[: len(_OPENING)]):
            raise ValueError(f"--out needs the name {self._journal_path}, which is taken")
        return [line for line in content.splitlines(keepends=True) if line.endswith(b"\n")]

    def _replay(self, entries: list[bytes], records: Iterator[Record]) -> Iterator[dict[str, Any]]:
        """Yield each answer in the journal, after checking its query and writing its row again."""
        for digest, answer in map(self._decoded, entries):
            record = next(records, None)
            if record is None or _digest(record) != digest:
                raise self._refusal("this command differs in its queries")
            self._add_row(record, answer)
            yield answer
        if self._suffix in _APPENDED and self._file.read(1):
            raise self._refusal(_EDITED)

    def _add_row(self, record: Record, answer: Mapping[str, Any]) -> None:
        values = [answer.get(name) for name in self._ours]
        if not self.is_table:
            ours = dict(zip(self._names, values, strict=True))
            self._compare_or_append(as_json(own_columns(record.cells, self._names) | ours) + "\n")
            return
        cells = _by_column(record.cells)
        if cells.keys() - self._columns.keys():
            raise ValueError(f"{record.where}: the file changed while it was being answered")
        row = [*map(cells.get, self._columns), *values]
        if self._suffix == ".csv":
            self._compare_or_append(self._pending_header + csv_line(map(as_text, row)))
            self._pending_header = ""
        else:
            self._held.append(row)

    def _compare_or_append(self, text: str) -> None:
        """Check `text` against the file's next bytes, and append the part that the file lacks."""
        data = text.encode(errors="backslashreplace")  # JSON can spell half of an emoji
        there = self._file.read(len(data))
        if not data.startswith(there):
            raise self._refusal(_EDITED)
        journal.append(self._file, data[len(there) :])

    def _write_at_once(self, header: Sequence[str]) -> None:
        with journal.write_errors(self.path):
            content = _AT_ONCE[self._suffix](header, self._held)
        self._check_free()
        journal.append(self._journal, _written_line(content))
        writer = hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:8]
        with journal.write_errors(self.path):
            write_whole(self.path, content, writer)

    def _decoded(self, line: bytes) -> Any:
        try:
            return json.loads(line)
        except ValueError:
            raise self._refusal("its journal is damaged") from None

    def _remove_spent_journal(self) -> None:
        if not self._keep_journal:
            self._journal_path.unlink(missing_ok=True)

    def _check_free(self) -> None:
        """Raise if writing the file would overwrite something."""
        if _has_content(self.path):
            raise ValueError(f"--out {self.path} exists; remove it, or choose another name")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"can't resume {self.path}: {cause}. To start over, remove it and "
            f"{self._journal_path.name}, or choose another name"
        )


def own_columns(cells: Cells, ours: Iterable[str]) -> dict[str, Any]:
    """Return a row's cells as a dict, with `row_` before each name that is also in `ours`."""
    names = avoiding(ours, distinct([name for name, _ in cells]), "row_")
    return {name: value for name, (_, value) in zip(names, cells, strict=True)}


def avoiding(reserved: Iterable[str], names: Sequence[str], prefix: str) -> list[str]:
    """Return `names`, with `prefix` before each name that is `reserved` in any letter case."""
    taken = set(map(fold_key, reserved))
    others = set(names)

    def free(name: str) -> str:
        new = name
        while fold_key(new) in taken or (new != name and new in others):
            new = prefix + new
        others.add(new)
        return new

    return list(map(free, names))


def distinct(names: Sequence[str]) -> list[str]:
    """Return `names` with repeats numbered, for a format that finds a column by its name.

    >>> distinct(["note", "note", "note.1"])
    ['note', 'note.2', 'note.1']
    """
    taken = set(names)
    result: dict[str, None] = {}
    repeats = Counter[str]()
    for name in names:
        new = name
        while new in result or (new != name and new in taken):
            repeats[name] += 1
            new = f"{name}.{repeats[name]}"
        result[new] = None
    return list(result)


def _by_column(cells: Cells) -> dict[tuple[str, int], Any]:
    """Return a row's values, each keyed by its name and the number of earlier cells so named."""
    before = Counter[str]()
    columns = {}
    for name, value in cells:
        columns[name, before[name]] = value
        before[name] += 1
    return columns


def _digest(record: Record) -> str:
    return hashlib.sha256(as_json(record.cells).encode()).hexdigest()[:16]


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _written_line(content: bytes) -> bytes:
    return _line({"written": hashlib.sha256(content).hexdigest()})


def _has_content(path: Path) -> bool:
    with suppress(FileNotFoundError):  # another writer may remove its journal at any moment
        return path.stat().st_size > 0
    return False
