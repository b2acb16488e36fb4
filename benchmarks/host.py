"""What a pass costs the host as decodes grow longer, with a forward that costs nothing."""

import argparse
from functools import partial

import torch

from benchmarks.measure import medians
from dllm_fast import Model, Prompt, environment, route
from dllm_fast.formats.tables import Table, show


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs=2, default=[128, 1024], help="and G, twice")
    lengths, rows = parser.parse_args(arguments).steps, []
    logits = torch.randn(max(lengths), 8, generator=torch.Generator().manual_seed(0))
    model = Model(mask_id=0, forward=lambda ids, at: logits[: at.shape[1]].expand(len(ids), -1, -1))
    prompt = Prompt([1], [[2], [3], [4], [5]])  # the placements tie, so all run to the end
    for search, passes_a_step in (("exhaustive", 1), ("best_first", 5)):
        works = {str(n): partial(route, model, prompt, [], n, search=search) for n in lengths}
        seconds = medians(works, "cpu", 3)
        short, long = (1e6 * seconds[str(n)] / (n + 1) / passes_a_step for n in lengths)
        rows.append((search, f"{short:.0f}", f"{long:.0f}", f"{long / short:.2f}"))
    columns = ("Search", *(f"Microseconds a pass at {n} steps" for n in lengths), "Ratio")
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
