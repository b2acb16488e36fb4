"""A file of answers, as CSV or JSON Lines. Each row is written as soon as it is known."""

import csv
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dllm_fast.formats.files import write_whole
from dllm_fast.formats.tables import spreadsheet


class AnswerFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".csv", ".jsonl"):
            raise ValueError(f"--out {path} must end in .csv or .jsonl")
        if path.exists() and path.stat().st_size:
            raise ValueError(f"--out {path} exists; remove it, or choose another name")
        if not os.access(path.parent, os.W_OK):
            raise ValueError(f"--out {path} must be in a folder that exists and can be written")
        self.path, self._columns = path, list[str]()

    def write(self, row: Mapping[str, Any]) -> None:
        if self.path.suffix.lower() == ".jsonl":
            line = json.dumps(row, default=str) + "\n"
        else:
            if new := [name for name in row if name not in self._columns]:
                self._widen(new)
            line = _csv([[_cell(row.get(name)) for name in self._columns]])
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(line)

    def _widen(self, new: list[str]) -> None:
        """Rows of JSON may bring a column at any time."""
        earlier = []
        if self._columns:
            csv.field_size_limit(sys.maxsize)
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                earlier = [[*cells, *[""] * len(new)] for cells in csv.reader(file)][1:]
        self._columns += new
        # With no byte order mark, Excel takes UTF-8 for its own code page.
        write_whole(self.path, "\ufeff" + _csv([self._columns, *earlier]))


def _csv(rows: list[list[Any]]) -> str:
    return spreadsheet(rows, keep="\n\t")


def _cell(value: Any) -> Any:
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, dict | list)
        else value
    )
