"""A task's rows, checked: from a file, from a list, or from the task's own source."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_unicode
from dllm_fast.formats.records import read_records
from dllm_fast.formats.rows import Record, as_written
from dllm_fast.tasks import Task
from dllm_fast.tasks.base import column
from dllm_fast.tasks.sources import Source

PLAIN_COLUMNS = ("input", "output")

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class Query:
    id: int  # the row's index in its source
    input: str
    gold: str  # the output as an example would show it; grading takes `row`
    row: dict[str, Any]  # only the columns that its grader may read


@dataclass
class Table:
    name: str
    rows: list[Query] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)
    whole_digest: str = ""


@dataclass(frozen=True)
class Reader:
    task: Task
    keys: tuple[str, str]  # of the input and the output, for a task with plain columns
    whole_rows: bool

    @property
    def _used(self) -> tuple[str, ...]:
        return (*self.task.columns, *self.task.other_columns)

    def given(self, rows: Rows, name: str) -> Table:
        if isinstance(rows, str | os.PathLike):
            return self._validated(Path(rows).name, self._of_file(rows), graded=True)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise ValueError(f"{name} must be a file or a list of rows, got {type(rows).__name__}")
        return self._validated(name, self._of_list(rows, name), graded=True)

    def own(self, source: Source, *, graded: bool) -> Table:
        place = f"{source.name}, {source.split} row"
        rows = (Record(row, f"{place} {index}") for index, row in enumerate(source.load()))
        return self._validated(source.name, rows, graded=graded)

    def _of_file(self, path: str | os.PathLike[str]) -> Iterator[Record]:
        plain, keys = self.task.columns == PLAIN_COLUMNS, self.keys
        for record in read_records(path, keys if plain else self._used):
            if plain:
                values = {"input": record.text(keys[0]), "output": record.text(keys[1])}
            else:
                values = {key: record.value(key) for key in self._used if record.has(key)}
            fields = as_written(record.fields) if self.whole_rows else record.fields
            yield Record(fields | values, record.where)

    def _of_list(self, rows: Iterable[Any], name: str) -> Iterator[Record]:
        plain = self.task.columns == PLAIN_COLUMNS
        keys = self.keys if plain else self.task.columns
        for index, row in enumerate(rows):
            where = f"{name}, row {index}"
            if isinstance(row, Sequence) and not isinstance(row, str) and len(row) == 2:
                row = dict(zip(keys, row, strict=True))
            if not isinstance(row, Mapping):
                raise ValueError(f"{where} is no (input, output) pair or mapping: {row!r:.80}")
            try:
                pair = (
                    {"input": column(row, keys[0]), "output": column(row, keys[1])} if plain else {}
                )
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            yield Record({str(key): value for key, value in row.items()} | pair, where)

    def _validated(self, name: str, records: Iterable[Record], *, graded: bool) -> Table:
        """Rows that are only shown skip the check of their gold: a user can't mend the hub's."""
        table, whole = Table(name), hashlib.sha256(b"[")
        for index, record in enumerate(records):
            row = record.fields
            try:
                text, gold = self.task.pair(row)
                check_unicode("the row", text + gold)
                if graded and not self.whole_rows:
                    self.task.check(row)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}") from None
            used = row if self.whole_rows else {key: row[key] for key in self._used if key in row}
            table.rows.append(Query(index, text, gold, used))
            table.columns.update(row)
            content = json.dumps(row, sort_keys=True, default=repr)
            whole.update(b", " * bool(index) + content.encode())
        whole.update(b"]")
        table.whole_digest = whole.hexdigest()
        return table
