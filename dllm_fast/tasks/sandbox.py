"""Run generated Python under limits. This contains accidents; it is no security boundary."""

import contextlib
import json
import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The limits are set by the child itself, since `preexec_fn` can deadlock a parent that has threads.
# An exit status can't tell an early exit(0) from success, so reaching the end leaves a receipt.
_LAUNCHER = """
import contextlib, json, os, resource, sys, threading, types

def main():
    job = json.load(sys.stdin)
    for name, limit in job["limits"].items():
        with contextlib.suppress(ValueError):  # already lower, or not supported (memory, on macOS)
            resource.setrlimit(getattr(resource, name), (limit, limit))
    threading.stack_size(4 << 20)  # each thread's stack counts as memory, used or not
    stdout, mkdir, leave = sys.stdout, os.mkdir, os._exit  # the program may replace them
    program = sys.modules["program"] = types.ModuleType("program")
    for part in job["parts"]:
        exec(part, vars(program))
    with contextlib.suppress(ValueError, OSError):  # the program may have closed it
        stdout.flush()
    mkdir(job["receipt"])
    leave(0)

main()
"""


def runs_to_end(
    *parts: str, seconds: float = 10.0, memory: int = 1 << 30, output: int = 1 << 20
) -> bool:
    """Run `parts` in turn as one module, and return whether all finish within the limits.

    Each part is compiled alone, so an unfinished one can't swallow the tests that follow it.
    `memory` is in bytes of address space, and `output` in bytes printed or written to any one file.

    >>> runs_to_end("x = 2", "assert x == 2"), runs_to_end("raise SystemExit(0)")
    (True, False)
    """
    limits = {
        "RLIMIT_AS": memory,
        "RLIMIT_FSIZE": output + 1,  # so that a file's size shows whether it passed the limit
        "RLIMIT_CORE": 0,
        "RLIMIT_CPU": math.ceil(seconds) + 1,  # ends a loop even if this process is killed first
    }
    with _scratch() as scratch, tempfile.TemporaryFile() as printed:
        folder = scratch / "home"
        receipt = scratch / secrets.token_hex(16)
        folder.mkdir()
        job = json.dumps({"parts": parts, "limits": limits, "receipt": str(receipt)})
        with subprocess.Popen(
            [sys.executable, "-s", "-P", "-B", "-X", "utf8", "-c", _LAUNCHER],
            stdin=subprocess.PIPE,
            stdout=printed,
            stderr=printed,
            cwd=folder,
            env=_environment(str(folder)),
            start_new_session=True,
        ) as process:
            try:
                process.communicate(job.encode(), timeout=seconds)
            except subprocess.TimeoutExpired:
                return False
            finally:
                # An empty group is ProcessLookupError on Linux, and PermissionError on macOS.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        return os.path.exists(receipt) and os.fstat(printed.fileno()).st_size <= output


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Yield a temporary folder. `rm` removes it, since shutil.rmtree fails on a very deep tree."""
    folder = Path(tempfile.mkdtemp(prefix="dllm-fast-")).absolute()

    def fails(*command: str) -> bool:
        done = subprocess.run([*command, folder], env={"PATH": os.defpath}, capture_output=True)
        return done.returncode != 0

    try:
        yield folder
    finally:
        if fails("rm", "-rf"):
            fails("chmod", "-R", "u+rwx")
            fails("rm", "-rf")


def _environment(folder: str) -> dict[str, str]:
    environment = {
        "PATH": os.defpath,
        "HOME": folder,
        "TMPDIR": folder,
        "PYTHONHASHSEED": "0",  # a program that depends on a set's order gets one grade, every time
        "MALLOC_ARENA_MAX": "1",  # glibc would reserve 64 MiB of address space for each thread
        "OMP_NUM_THREADS": "1",  # numpy's buffers for many threads would pass the memory limit
    }
    if "LD_LIBRARY_PATH" in os.environ:  # a cluster's Python may not start without it
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment
