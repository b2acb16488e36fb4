"""Cost against agreement on a stored exhaustive run. The race is scored on unseen queries."""

import argparse
import random
from statistics import fmean

from dllm_fast import Race
from dllm_fast.evaluation.store import read_run
from dllm_fast.formats.tables import Table, show
from dllm_fast.search.conformal import SHORTCUTS, fit_race, tradeoff


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a folder that dllm-fast eval wrote")
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--coverage", type=float, nargs="+", default=[0.7, 0.8, 0.9, 0.95])
    options = parser.parse_args(arguments)
    run = read_run(options.run)
    if not run.exhaustive:
        parser.error(f"{options.run} did not decode every placement")
    queries, score = [run.histories(record) for record in run.scored], run.settings["score"]
    half = len(queries) // 2

    searches = SHORTCUTS | {f"race, margin {Race.margin}": Race()}
    found = {name: [tradeoff(name, search, queries, score)] for name, search in searches.items()}
    for coverage in options.coverage:
        rng, name = random.Random(0), f"race, calibrated for {coverage:.0%}"
        splits = (rng.sample(queries, len(queries)) for _ in range(options.splits))
        found[name] = [
            tradeoff(name, fit_race(split[:half], score, coverage), split[half:], score)
            for split in splits
        ]
    rows = [
        (name, f"{fmean(t.decodes for t in ts):.2f}", f"{fmean(t.agreement for t in ts):.1%}")
        for name, ts in found.items()
    ]
    note = f"Calibrated on {half} queries and scored on the rest, over {options.splits} splits."
    show(Table(f"{len(queries)} queries", ("Search", "Decodes", "Agreement"), rows, [note]))


if __name__ == "__main__":
    main()
