"""This checkout against another on a CPU, in time and in peak resident memory. Linux only.

Each piece of work gets a new process for each checkout, and the two take turns.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from dllm_fast import environment
from dllm_fast.formats.tables import Table, show

HERE = Path(__file__).parents[1]
ROUNDS = {  # by the name of the work, which is its function's in the worker and its setting
    "qwen3:float32": 1,
    "qwen3:bfloat16": 3,
    "qwen3:w8a8": 3,
    "modernbert:exact": 3,
    "modernbert:fast": 7,
    "pocket:exact": 9,
    "pocket:fast": 15,
    "pocket:many": 15,
}


def _start(checkout: Path, work: str, toy: bool) -> subprocess.Popen[str]:
    script = HERE / "benchmarks" / "checkout_worker.py"
    return subprocess.Popen(
        [sys.executable, "-P", script, *work.split(":"), "toy" if toy else "full"],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure(checkouts: Sequence[Path], work: str, toy: bool) -> list[list[tuple[float, ...]]]:
    """Return, for each checkout and each round, the seconds and the peak bytes so far."""
    with contextlib.ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            workers.append(worker := stack.enter_context(_start(checkout, work, toy)))
            if not Path(worker.stdout.readline()).is_relative_to(checkout):
                raise SystemExit(f"{checkout} is not a checkout whose extensions are built")
        found: list[list[tuple[float, ...]]] = [[] for _ in workers]
        for _ in range(1 if toy else ROUNDS[work]):
            for worker, own in zip(workers, found, strict=True):
                print(file=worker.stdin, flush=True)
                own.append(tuple(map(float, worker.stdout.readline().split())))
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout in which `make install` has run")
    parser.add_argument("--works", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--toy", action="store_true", help="one round, tiny")
    options = parser.parse_args(arguments)
    rows = []
    for work in options.works:
        ours, theirs = measure([HERE, options.other.resolve()], work, options.toy)
        ratio = median(a[0] / b[0] for a, b in zip(ours, theirs, strict=True))
        seconds = (f"{median(x[0] for x in own):.3g}" for own in (ours, theirs))
        peaks = (f"{own[-1][1] / 2**20:,.0f}" for own in (ours, theirs))
        rows.append((work, f"{ratio:.2f}x", *seconds, *peaks))
    columns = "Work", "Time over the other's", "Seconds", "Other's", "Peak MiB", "Other's"
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
