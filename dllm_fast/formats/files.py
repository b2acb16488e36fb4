"""Writes a file whole or not at all."""

import os
import shutil
from pathlib import Path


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
