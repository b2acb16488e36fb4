"""A lone `route` and `decode` on a CPU, against another checkout's. The two take turns."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from dllm_fast import environment
from dllm_fast.formats.tables import Table, show

# It uses public names alone, so that every release runs it.
_TIMER = """
import sys, time
from dllm_fast import Prompt, Sampler, decode, load, route
model = load("pocket", "cpu")
prompt = Prompt(range(20, 46), [range(n, n + 54) for n in range(4)])
for line in sys.stdin:
    call, cache = line.split()
    sampler = Sampler(cache=None if cache == "exact" else cache, block_length=8)
    start = time.perf_counter()
    {"route": route, "decode": decode}[call](model, prompt, gen_length=24, sampler=sampler)
    print(time.perf_counter() - start, flush=True)
"""


def _seconds(timer: subprocess.Popen[str], work: str) -> float:
    assert timer.stdin is not None
    assert timer.stdout is not None
    print(work, file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def _timer(checkout: Path) -> subprocess.Popen[str]:
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    own = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return subprocess.Popen([sys.executable, "-c", _TIMER], cwd=checkout, env=own, **pipes)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="with its extensions built in place")
    parser.add_argument("--rounds", type=int, default=15)
    options, rows = parser.parse_args(arguments), []
    with _timer(Path(__file__).parents[1]) as ours, _timer(options.checkout) as theirs:
        for work in (
            f"{x} {y}" for x in ("decode", "route") for y in ("exact", "examples", "block")
        ):
            turns = [[_seconds(x, work) for x in (ours, theirs)] for _ in range(options.rounds + 1)]
            now, then = (median(times[1:]) for times in zip(*turns, strict=True))
            rows.append((work, f"{1000 * now:.1f}", f"{1000 * then:.1f}", f"{now / then:.2f}"))
    columns = "Work", "Milliseconds here", "There", "Ratio"
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
