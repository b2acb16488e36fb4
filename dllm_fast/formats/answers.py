"""A file of answers: each query's own columns, then ours. It resumes, and never overwrites.

Until the file is whole, a journal lies beside it, in JSON Lines: the settings, then each row's
digest and answer. The file follows from the queries and the journal. So to resume is to write it
again, comparing where it has bytes already and appending where it has none. A format that is
written at once differs from one writing to the next, so its journal also gets the file's digest.
"""

import fcntl
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dllm_fast.extras import require
from dllm_fast.formats.binary import check_sheet_holds, parquet_of, workbook_of
from dllm_fast.formats.files import write_whole
from dllm_fast.formats.rows import Cells, Record, as_json, as_text, fold_key
from dllm_fast.formats.tables import csv_line

_VERSION = 2  # of the journal
_EDITED = "it has been edited; move it away, and it is written anew"
_WRITTEN = b'{"written": '  # opens a line of the journal that holds the whole file's digest
_APPENDED = (".csv", ".jsonl")
_AT_ONCE = {".xlsx": workbook_of, ".parquet": parquet_of}
_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}


class AnswerFile:
    """Give it the queries to `survey`, then `write` their answers in order while it is `open`."""

    def __init__(self, path: Path) -> None:
        self.path, self._suffix = path, path.suffix.lower()
        self._journal_path = path.with_name(path.name + ".resume")
        if self._suffix in _AT_ONCE:
            require(_LIBRARIES[self._suffix], "files")
        elif self._suffix not in _APPENDED:
            raise ValueError(f"--out {path} must end in .csv, .jsonl, .xlsx or .parquet")
        if not os.access(path.parent, os.W_OK):
            raise ValueError(f"--out {path} must be in a folder that exists and can be written")
        if not _has_content(self._journal_path):
            self._check_free()
        self.is_table = self._suffix != ".jsonl"  # and so needs all its columns from the start
        self._columns: dict[tuple[str, int], None] = {}
        self._queries = hashlib.sha256()
        self._held: list[list[Any]] = []

    def survey(self, records: Iterable[Record]) -> None:
        """Learn the columns, and refuse now what the format couldn't hold at the end."""
        for count, record in enumerate(records, 2):
            self._columns |= dict.fromkeys(_by_column(record.cells))
            self._queries.update(_digest(record).encode())
            if self._suffix == ".xlsx":
                cells = (part for cell in record.cells for part in cell)
                check_sheet_holds(record.where, count, len(self._columns), cells)

    @contextmanager
    def open(
        self, ours: Sequence[str], settings: Mapping[str, Any], records: Iterator[Record]
    ) -> Iterator[Iterator[dict[str, Any]]]:
        """Gives the answers of an earlier run, and takes their rows from `records` as it does.

        `ours` names the columns of an answer. If the block ends well, the file is whole.
        """
        own = [name for name, _ in self._columns]
        self._ours, self._names = list(ours), avoiding(own, ours, "routed_")
        header = [*(distinct(own) if self._suffix == ".parquet" else own), *self._names]
        if self._suffix == ".xlsx":
            check_sheet_holds(str(self.path), 1, len(header), header)
        whose = {"journal": _VERSION, "queries": self._queries.hexdigest(), **settings}
        with ExitStack() as files:
            self._journal = files.enter_context(self._locked_journal())
            self._needed = _has_content(self._journal_path)
            files.callback(self._clear_unless_needed)  # before the lock is given up
            entries = self._begin(json.loads(json.dumps(whose | {"columns": self._ours})))
            if self._suffix in _APPENDED:
                with _resumable(self.path):
                    self._file = files.enter_context(self.path.open("a+b", buffering=0))
                self._file.seek(0)
            # With no byte order mark, Excel takes UTF-8 for its own code page.
            self._due = "\ufeff" + csv_line(header) if self._suffix == ".csv" else ""
            yield self._replay(entries, records)
            if self._suffix in _APPENDED:
                with _resumable(self.path):
                    os.fsync(self._file.fileno())
            elif not self._written:
                self._write_at_once(_AT_ONCE[self._suffix](header, self._held))
            self._needed = False

    def write(self, record: Record, answer: Mapping[str, Any]) -> None:
        """A column that `answer` lacks stays empty."""
        self._append(self._journal, _line([_digest(record), answer]))
        self._needed = True
        self._put(record, answer)

    @contextmanager
    def _locked_journal(self) -> Iterator[IO[bytes]]:
        """A writer that ends removes its journal, and another may have opened it just before."""
        while True:
            with _resumable(self._journal_path):
                journal = self._journal_path.open("a+b", buffering=0)
            with journal:
                try:
                    fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)  # freed even by kill -9
                except BlockingIOError:
                    raise ValueError(
                        f"another process is writing {self.path}; wait for it"
                    ) from None
                if _is_at(journal, self._journal_path):
                    yield journal
                    return

    def _begin(self, whose: dict[str, Any]) -> list[bytes]:
        """The journal's entries, if they belong to this command."""
        self._journal.seek(0)
        content = self._journal.read()
        *lines, torn = content.split(b"\n")
        if content and not _line(whose).startswith(content[: len(b'{"journal"')]):
            raise ValueError(f"--out needs the name {self._journal_path}, which is taken")
        self._needed, self._written = len(lines) > 1, False
        then = self._decoded(lines[0]) if self._needed else whose
        differing = [key for key in then | whose if then.get(key) != whose.get(key)]
        if differing and (self._suffix in _AT_ONCE or _has_content(self.path)):
            raise self._refusal(f"this command differs in its {differing[0]}")
        if self._needed and not differing:
            if self._suffix in _AT_ONCE and _has_content(self.path):
                self._written = _written(self.path.read_bytes()) in content
                if not self._written:
                    self._check_free()
            self._journal.truncate(len(content) - len(torn))
            return [line for line in lines[1:] if not line.startswith(_WRITTEN)]
        self._check_free()
        self._needed = False
        self._journal.truncate(0)
        self._append(self._journal, _line(whose))
        return []

    def _replay(self, entries: list[bytes], records: Iterator[Record]) -> Iterator[dict[str, Any]]:
        for digest, answer in map(self._decoded, entries):
            if (record := next(records, None)) is None or _digest(record) != digest:
                raise self._refusal("this command differs in its queries")
            self._put(record, answer)
            yield answer
        if self._suffix in _APPENDED and self._file.read(1):
            raise self._refusal(_EDITED)

    def _put(self, record: Record, answer: Mapping[str, Any]) -> None:
        values = [answer.get(name) for name in self._ours]
        if not self.is_table:
            ours = dict(zip(self._names, values, strict=True))
            self._continue(as_json(own_columns(record.cells, self._names) | ours) + "\n")
            return
        cells = _by_column(record.cells)
        if cells.keys() - self._columns.keys():
            raise ValueError(f"{record.where}: the file changed while it was being answered")
        row = [*map(cells.get, self._columns), *values]
        if self._suffix == ".csv":
            self._continue(self._due + csv_line(map(as_text, row)))
            self._due = ""
        else:
            self._held.append(row)

    def _continue(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")  # JSON can spell half of an emoji
        there = self._file.read(len(data))
        if not data.startswith(there):
            raise self._refusal(_EDITED)
        self._append(self._file, data[len(there) :])

    def _append(self, file: IO[bytes], data: bytes) -> None:
        with _resumable(file.name):
            while data:
                data = data[file.write(data) :]

    def _write_at_once(self, content: bytes) -> None:
        self._check_free()
        self._append(self._journal, _written(content))
        writer = hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:8]
        with _resumable(self.path):
            write_whole(self.path, content, writer)

    def _decoded(self, line: bytes) -> Any:
        try:
            return json.loads(line)
        except ValueError:
            raise self._refusal("its journal is damaged") from None

    def _clear_unless_needed(self) -> None:
        if not self._needed:
            self._journal_path.unlink(missing_ok=True)

    def _check_free(self) -> None:
        if _has_content(self.path):
            raise ValueError(f"--out {self.path} exists; remove it, or choose another name")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"can't resume {self.path}: {cause}. To start over, remove it and "
            f"{self._journal_path.name}, or choose another name"
        )


def own_columns(cells: Cells, ours: Iterable[str]) -> dict[str, Any]:
    """A row as an object that `ours` can join: a name of ours gets `row_` before it."""
    names = avoiding(ours, distinct([name for name, _ in cells]), "row_")
    return {name: value for name, (_, value) in zip(names, cells, strict=True)}


def avoiding(reserved: Iterable[str], names: Sequence[str], prefix: str) -> list[str]:
    """`names`, with `prefix` before each that is `reserved` in any letter case."""
    taken, others = set(map(fold_key, reserved)), set(names)

    def free(name: str) -> str:
        new = name
        while fold_key(new) in taken or (new != name and new in others):
            new = prefix + new
        others.add(new)
        return new

    return list(map(free, names))


def distinct(names: Sequence[str]) -> list[str]:
    """For a format that finds a column by its name.

    >>> distinct(["note", "note", "note.1"])
    ['note', 'note.2', 'note.1']
    """
    taken, repeats, result = set(names), Counter[str](), []
    for name in names:
        new = name
        while repeats[name] and (new := f"{name}.{repeats[name]}") in taken:
            repeats[name] += 1
        repeats[name] += 1
        result.append(new)
    return result


def _by_column(cells: Cells) -> dict[tuple[str, int], Any]:
    """A column is its name, and how many of that name stand before it."""
    before, columns = Counter[str](), {}
    for name, value in cells:
        columns[name, before[name]] = value
        before[name] += 1
    return columns


def _digest(record: Record) -> str:
    return hashlib.sha256(as_json(record.cells).encode()).hexdigest()[:16]


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _written(content: bytes) -> bytes:
    return _line({"written": hashlib.sha256(content).hexdigest()})


@contextmanager
def _resumable(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = getattr(error.__cause__, "strerror", error.strerror)
        raise OSError(f"can't write {name}: {cause}; the same command will resume") from None


def _is_at(file: IO[bytes], path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _has_content(path: Path) -> bool:
    with suppress(FileNotFoundError):  # another writer may remove its journal at any moment
        return path.stat().st_size > 0
    return False
