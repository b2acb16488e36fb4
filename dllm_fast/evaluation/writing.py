"""Write to a run's folder: one writer at a time, and each record safely on the disk."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dllm_fast.evaluation.record_files import mend_end
from dllm_fast.evaluation.shapes import Json
from dllm_fast.evaluation.store import MANIFEST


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
def appender(folder: Path, rank: int) -> Iterator[Callable[[Json], None]]:
    """A function that adds a record to this rank's file, and returns once it is on the disk."""
    if not (folder / MANIFEST).exists():
        raise ValueError(f"rank {rank} can't see {folder}; every node needs the same file system")
    path = folder / f"records-{rank}.jsonl"
    with path.open("a+b", buffering=0) as file:
        _lock(file, folder)
        mend_end(file)

        def append(record: Json) -> None:
            line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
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
