"""Run programs under AddressSanitizer, as forks of one process that has done the imports.

Importing torch and transformers under the sanitizer takes longer than most of the programs.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

# The threshold has the compiler call a function for each check instead of inlining the check. The
# checks are the same, and there is far less code to compile.
FLAGS = ["-O1", "-g1", "-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0"]
# No module here may load an extension of ours, since each program chooses its own build.
IMPORTS = ["tests.support", "dllm_fast.ops"]
SECONDS = 900


def run(program, **variables):
    """Run Python source with these environment variables. Return its exit code and its output."""
    server = _server()
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        print(json.dumps([program, variables, log.name]), file=server.stdin, flush=True)
        return int(server.stdout.readline()), log.read()


def run_pytest(*arguments, **variables):
    arguments = ["-xqs", "-p", "no:cacheprovider", "--disable-plugin-autoload", *arguments]
    return run(f"import pytest; raise SystemExit(pytest.main({arguments}))", **variables)


@functools.cache
def _server():
    """Start the process that forks. With ASan preloaded, torch's own allocations get red zones."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:malloc_context_size=0:detect_stack_use_after_return=0"
    server = subprocess.Popen(
        [sys.executable, "-u", "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _run_in_fork(program, variables, log):
    """Return the program's exit code."""
    signal.alarm(SECONDS)
    os.environ.update(variables)
    output = os.open(log, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        exec(program, {})
    except SystemExit as stop:
        return int(stop.code)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _serve():
    gc.set_threshold(50_000)
    for name in IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            os._exit(_run_in_fork(*json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)  # unloading torch takes seconds


if __name__ == "__main__":
    _serve()
