"""A run's records-RANK.jsonl files, with a line a query.

Lines are only ever appended, so a crash can damage nothing but the end of the last one. Traces are
most of a line, and tables don't need them, so they stay on the disk until they are asked for.
"""

import json
import mmap
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dllm_fast.evaluation.shapes import Json, check_record

_TRACES_KEY, _TRACES_END = b',"traces":', b"]}]"


class Line(NamedTuple):
    path: Path
    number: int
    offset: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"

    def read(self) -> Json:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return json.loads(file.readline())

    def damaged(self, cause: object) -> ValueError:
        return ValueError(
            f"{self} is damaged ({cause}); delete that line, and the same eval command will redo "
            "its query"
        )

    def foreign(self, sign: str) -> ValueError:
        return ValueError(
            f"{self}: {sign}, so the folder holds another run's records; move them out of it"
        )


def paths_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("records-*.jsonl"))


def read_records(folder: Path, manifest: Json, ids: Container[int] | None = None) -> Iterator[Json]:
    """Each query's record, once. Its "traces", if it has any, are the `Line` that holds them.

    `ids` are those of the run's queries, which the manifest only counts.
    """
    ids = range(manifest["data"]["rows"]) if ids is None else ids
    seen: dict[int, tuple[int, Line]] = {}
    for line, record in (item for path in paths_in(folder) for item in _parsed_lines(path)):
        if isinstance(record, dict) and record.get("run") != manifest.get("run"):
            raise line.foreign("the record's 'run' is not the manifest's")
        try:
            check_record(record, manifest["settings"])
        except ValueError as error:
            raise line.damaged(error) from None
        # Records of version 1 don't name their run, so they can only contradict it.
        answers = [placement["text"] for placement in record.get("placements", ())]
        content = hash((record["input"], *answers))
        first_content, first = seen.setdefault(record["id"], (content, line))
        if content != first_content:
            raise line.foreign(f"query {record['id']} is stored otherwise in {first}")
        if len(seen) > manifest["queries"] or record["id"] not in ids:
            raise line.foreign(f"this is not one of the run's {manifest['queries']:,} queries")
        if first is line:
            yield record if "error" in record else record | {"traces": line}


def _parsed_lines(path: Path) -> Iterator[tuple[Line, Any]]:
    with path.open("rb") as file:
        offset = 0
        for number, text in enumerate(file, 1):
            line, offset = Line(path, number, offset), offset + len(text)
            try:
                if not text.isspace():
                    yield line, _parse(text)
            except ValueError as error:
                if text.endswith(b"\n"):  # else it is a torn last line, and its query is redone
                    raise line.damaged(error) from None


def _parse(text: bytes) -> Any:
    """A line's JSON. Where it is laid out as we write it, with the traces last, they are null."""
    if b"\0" in text:  # what a crash leaves in a block that was never written
        raise ValueError("it holds NUL bytes")
    others, key, traces = text.partition(_TRACES_KEY)
    if key and traces.rstrip().endswith(_TRACES_END + b"}") and key not in traces:
        text = others + key + b"null}"
    return json.loads(text)


def mend_end(file: BinaryIO) -> None:
    """Finish a last line that lacks only its newline, or drop one that is torn."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        unterminated = content[content.rfind(b"\n") + 1 :]
    try:
        _parse(unterminated)
    except ValueError:
        file.truncate(size - len(unterminated))
    else:
        file.write(b"\n")
