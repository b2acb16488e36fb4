"""A run's folder: manifest.json, and a records-RANK.jsonl for each rank, with a line a query.

Lines are only ever appended, so a crash can damage nothing but the end of the last one.
"""

import fcntl
import json
import mmap
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from dllm_fast.evaluation import schema
from dllm_fast.evaluation.schema import Entry, Location, Manifest, is_scored
from dllm_fast.formats.files import write_whole

MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} has no {MANIFEST}, so it is not a run; make one with eval")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("format") != schema.FORMAT:
        raise ValueError(f"{path} was not written by dllm-fast eval")
    if content.get("version") not in range(1, schema.VERSION + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this release reads up to "
            f"{schema.VERSION}; upgrade dllm-fast"
        )
    try:
        return schema.parse_manifest(content)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("records-*.jsonl"))


def read_entries(
    folder: Path, manifest: Manifest, ids: Container[int] | None = None
) -> Iterator[Entry]:
    """Each query's record, once. `ids` are the run's queries, which the manifest only counts."""
    ids = range(manifest["data"]["rows"]) if ids is None else ids
    seen: dict[int, tuple[int, Location]] = {}
    for line, record in (item for path in record_files(folder) for item in _parsed_lines(path)):
        if record.get("run") != manifest.get("run"):
            raise line.foreign("the record's 'run' is not the manifest's")
        answers = []
        if is_scored(record):
            try:
                schema.check_placements(record, manifest["settings"])
            except ValueError as error:
                raise line.damaged(error) from None
            answers = [placement["text"] for placement in record["placements"]]
        # Records of version 1 don't name their run, so they can only contradict it.
        content = hash((record["input"], *answers))
        first_content, first = seen.setdefault(record["id"], (content, line))
        if content != first_content:
            raise line.foreign(f"query {record['id']} is stored otherwise in {first}")
        if len(seen) > manifest["queries"] or record["id"] not in ids:
            raise line.foreign(f"this is not one of the run's {manifest['queries']:,} queries")
        if first is line:
            yield record


def _parsed_lines(path: Path) -> Iterator[tuple[Location, Entry]]:
    with path.open("rb") as file:
        offset = 0
        for number, text in enumerate(file, 1):
            line, offset = Location(path, number, offset), offset + len(text)
            try:
                if not text.isspace():
                    yield line, schema.parse_record(text, line)
            except (msgspec.DecodeError, UnicodeError) as error:
                if text.endswith(b"\n") or _is_json(text):  # else it is torn, and will be redone
                    # NULs are what a crash leaves in a block that was never written.
                    raise line.damaged("it holds NUL bytes" if b"\0" in text else error) from None


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True


def _mend_end(file: BinaryIO) -> None:
    """Finish a last line that lacks only its newline, or drop one that is torn."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        unterminated = content[content.rfind(b"\n") + 1 :]
    if _is_json(unterminated):
        file.write(b"\n")
    else:
        file.truncate(size - len(unterminated))


def _lock(file: BinaryIO, folder: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it, even on kill -9
    except BlockingIOError:
        raise ValueError(
            f"another process is writing to {folder}; wait for it, or choose another folder"
        ) from None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("ab") as file:
        _lock(file, folder)
        yield


@contextmanager
def appender(folder: Path, rank: int) -> Iterator[Callable[[Entry], None]]:
    """A function that adds a record to this rank's file, and returns once it is on the disk."""
    if not (folder / MANIFEST).exists():
        raise ValueError(f"rank {rank} can't see {folder}; every node needs the same file system")
    path = folder / f"records-{rank}.jsonl"
    with path.open("a+b", buffering=0) as file:
        _lock(file, folder)
        _mend_end(file)

        def append(record: Entry) -> None:
            line = schema.encode_record(record)
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError as error:
                raise OSError(
                    f"can't write to {path}: {error.strerror}; finished queries are kept, "
                    "and the same command resumes"
                ) from error

        yield append
