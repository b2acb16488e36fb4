"""Writes a file whole or not at all, and keeps a command from replacing a user's own file."""

import os
import re
import shutil
from pathlib import Path

_LARGEST_HEAD = 2**24  # bytes that are read to recognise a file


def check_replaceable(path: str | os.PathLike[str], signature: bytes, kind: str) -> None:
    """Refuse a file that has content, unless it starts with a match of the pattern `signature`."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            head = file.read(_LARGEST_HEAD)
        if head and not re.match(signature, head, re.DOTALL):
            raise ValueError(
                f"{os.fspath(path)} exists and is no {kind} that dllm-fast wrote; move it away, or "
                "choose another name"
            )


def write_whole(path: str | os.PathLike[str], content: str | bytes, writer: str = "") -> None:
    """Replace the file only once all of `content` is on the disk, which may be full.

    The content goes to a scratch file first, which is named after the process. A caller that holds
    a lock can pass a fixed `writer` name instead, and so reuse the scratch file that a killed
    process left behind.
    """
    data = content.encode() if isinstance(content, str) else content
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device, such as /dev/stdout
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()  # a link stays a link
    scratch = target.with_name(f".{writer or os.getpid()}-{target.name[:40]}.partial")
    try:
        with scratch.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        kept = "; the old file is kept" if target.exists() else ""
        raise type(error)(f"can't write {os.fspath(path)}: {error.strerror}{kept}") from error
    finally:
        scratch.unlink(missing_ok=True)
