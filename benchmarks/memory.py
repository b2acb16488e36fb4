"""Peak memory as shots and length grow tenfold, beside the weights.

With --fake the tensors have sizes but no data, so that a true shape is counted on any machine.
"""

import argparse
import contextlib
from functools import partial

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.measure import peak_bytes
from benchmarks.shapes import SHAPES, TASKS, random_model, random_prompt
from dllm_fast import Sampler
from dllm_fast.engine.budget import GPU_PASS, Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.formats.tables import Table, show
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve


def first_passes(plan: Plan, rows: int) -> None:
    """Later passes need no more memory."""
    tokens = rows * (plan.prompt.length + plan.gen_length)
    with contextlib.closing(EngineCore(plan.model, Budget(tokens, GPU_PASS))) as core:
        job = core.add(routing(plan))
        for _ in range(2):
            core.step()
        job.result()  # which raises if it failed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llada-8b")
    parser.add_argument("--task", choices=TASKS, default="gsm8k")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fake", action="store_true")
    options = parser.parse_args(arguments)
    (tokens, usual), device = TASKS[options.task], "cpu" if options.fake else options.device

    cases = [
        (4, 1, None),
        (8, 1, None),
        (8, 1, 4),
        (40, 1, 4),
        (4, 10, 4),
        (40, 10, 4),
        (40, 10, 1),
    ]
    prompts = {s: random_prompt((tokens - usual) * (s + 1) // 5, 0, s) for s, _, _ in cases}
    with FakeTensorMode(allow_non_fake_inputs=True) if options.fake else contextlib.nullcontext():
        model = random_model(SHAPES[options.model], device, torch.bfloat16)

        def run(shots: int, length: int, rows: int, cache: str | None) -> None:
            sampler = Sampler(cache=cache, block_length=32)
            settings = Options.read(gen_length=length, sampler=sampler, max_rows=rows)
            first_passes(resolve(model, prompts[shots], (), settings), rows)

        rows = []
        for shots, factor, max_rows in cases:
            sizes = shots, usual * factor, max_rows or shots + 1
            peaks = (peak_bytes(partial(run, *sizes, cache), device) for cache in (None, "block"))
            cells = shots, prompts[shots].length + sizes[1], *sizes[1:]
            rows.append((*map(str, cells), *(f"{peak / 2**20:,.0f}" for peak in peaks)))
    weights = sum(weight.nbytes for weight in model.forward.parameters())
    title = f"{options.model} in bfloat16: {weights / 2**20:,.0f} MiB of weights, and besides"
    show(Table(title, ("Shots", "Tokens", "G", "max_rows", "Peak MiB", "With a cache"), rows))


if __name__ == "__main__":
    main()
