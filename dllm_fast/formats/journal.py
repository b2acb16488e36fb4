"""Journals: the append-only JSON Lines files from which an interrupted command resumes.

An evaluation's records and the `.resume` file beside a file of answers are both journals. One
process writes a journal at a time. Lines are only ever appended, so a crash can damage nothing but
the end of the last line.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec


@contextmanager
def locked(path: Path, output: Path) -> Iterator[IO[bytes]]:
    """Open `path` for reading and appending, or raise if another process holds its lock.

    `output` is the file or folder that the user asked for, which the error names. The operating
    system frees the lock when the process ends, even after `kill -9`.
    """
    while True:
        with write_errors(path):
            file = path.open("a+b", buffering=0)
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"another process is writing {output}; wait for it, or choose another name"
                ) from None
            # A writer that finished between our open and our lock may have removed the file.
            if _is_at(file, path):
                yield file
                return


def mend_end(file: IO[bytes]) -> None:
    """Finish a last line that lacks only its newline, or drop a last line that is torn."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        unterminated = content[content.rfind(b"\n") + 1 :]
    if is_torn(unterminated):
        file.truncate(size - len(unterminated))
    else:
        append(file, b"\n")


def is_torn(line: bytes) -> bool:
    """Return whether a crash cut `line` short, so that it has no newline and is not whole JSON."""
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except msgspec.DecodeError:
        return not line.endswith(b"\n")
    return False


def append(file: IO[bytes], data: bytes) -> None:
    """Write all of `data` to an unbuffered file, which may take only a part in each call."""
    with write_errors(file.name):
        while data:
            written = file.write(data)
            data = data[written:]


def sync(file: IO[bytes]) -> None:
    """Return once everything that was appended to `file` is on the disk."""
    with write_errors(file.name):
        os.fsync(file.fileno())


@contextmanager
def write_errors(path: Path | str) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into one line that says how to go on."""
    try:
        yield
    except OSError as error:
        # `write_whole` rewords the system's error, and keeps the original as the cause.
        cause = getattr(error.__cause__, "strerror", error.strerror)
        raise OSError(
            f"can't write {path}: {cause}; finished queries are kept, and the same command resumes"
        ) from None


def _is_at(file: IO[bytes], path: Path) -> bool:
    """Return whether `path` still names the open `file`."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
