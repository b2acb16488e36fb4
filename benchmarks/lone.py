"""A lone `route` and `decode` on a CPU, against another checkout's. The two take turns."""

import argparse
import itertools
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
for line in sys.stdin:
    call, cache, query = line.split()
    prompt = Prompt(range(20, 20 + int(query)), [range(n, n + 54) for n in range(4)])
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
        for work in itertools.product(("decode", "route"), ("exact", "examples", "block")):
            cells, rounds = [" ".join(work)], range(options.rounds + 1)
            # Code for a product's shape is made at first sight, so a repeated length pays for none.
            for queries in ([26 for _ in rounds], [10 + 7 * i % 41 for i in rounds]):
                lines = [f"{cells[0]} {query}" for query in queries]
                turns = [[_seconds(x, line) for x in (ours, theirs)] for line in lines][1:]
                cells.append(f"{1000 * median(now for now, _ in turns):.0f}")
                cells.append(f"{median(now / then for now, then in turns):.2f}")
            rows.append(tuple(cells))
    columns = "Work", "One length, ms", "Over theirs", "Varied lengths, ms", "Over theirs"
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
