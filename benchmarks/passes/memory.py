"""The weights' bytes, and a route's peak memory beside them as its shots and its length grow.

With no GPU the tensors have sizes but no data, so that a true shape is counted on any machine.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.figures import Figure
from benchmarks.measure import peak_bytes
from benchmarks.passes.floors import weight_bytes
from benchmarks.shapes import SHAPES, TASKS, random_model, random_prompt
from dllm_fast import Sampler
from dllm_fast.engine.budget import GPU_PASS
from dllm_fast.engine.core import EngineCore
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve

# Each case has the shots, the answer's length over the task's, and `max_rows`.
_CASES = (4, 1, 5), (8, 1, 9), (8, 1, 4), (40, 1, 4), (4, 10, 4)


def first_passes(plan: Plan) -> None:
    """Run a lone route's first two passes, at a GPU's size. Later ones need no more memory."""
    with (
        mock.patch("dllm_fast.engine.core.CPU_PASS", GPU_PASS),
        contextlib.closing(EngineCore(plan.model, None)) as core,
    ):
        job = core.add(routing(plan))
        for _ in range(2):
            core.step()
        job.result()  # which raises if it failed
    plan.model.forward.idle_kv_caches.clear()  # or the next case would not count its KV cache


def measure(device: str, shape: str = "llada-8b", task: str = "gsm8k") -> Iterator[Figure]:
    whole, rounded = (
        weight_bytes(random_model(SHAPES[shape], "meta", torch.bfloat16, kind).forward) / 2**30
        for kind in (None, "w8a8")
    )
    baseline = f"the weights in bfloat16, {whole:.1f} GiB"
    yield Figure(f"{shape}'s weights in eight bits", rounded, " GiB", baseline)

    tokens, usual = TASKS[task]
    prompts = {s: random_prompt((tokens - usual) * (s + 1) // 5, 0, s) for s, _, _ in _CASES}
    peaks, fake = {}, FakeTensorMode(allow_non_fake_inputs=True)
    with fake if device == "cpu" else contextlib.nullcontext():
        model = random_model(SHAPES[shape], device, torch.bfloat16)
        for shots, factor, rows in _CASES:
            for cache in (None, "block"):
                length, sampler = usual * factor, Sampler(cache=cache, block_length=32)
                settings = Options.read(gen_length=length, sampler=sampler, max_rows=rows)
                plan = resolve(model, prompts[shots], (), settings)
                name = (
                    f"{shots} shots, {prompts[shots].length + length} tokens, {length} masks, "
                    f"max_rows = {rows}, {'cached' if cache else 'exact'}"
                )
                peaks[name] = peak_bytes(partial(first_passes, plan), device)
    for name, peak in peaks.items():
        yield Figure(name, peak / 2**20, " MiB more", baseline)
