"""Times one pass against the official model's pass, a batched pass and the device's peak."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from benchmarks.floors import matmul_peak
from benchmarks.measure import Stopwatch, medians
from benchmarks.plain import plain_decode
from benchmarks.workload import Workload
from dllm_fast import decode, route
from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.models.forward.transformer import Transformer


def measure(work: Workload, rounds: int = 3) -> dict[str, float]:
    """Time whole calls of a few steps each, so that every cost of a call is in the figures."""
    model, prompt, length = work.model, work.prompts[0], work.gen_length
    steps = min(length, 8)
    inside = Stopwatch(model.device)

    def timed_forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        with inside:
            return model.forward(input_ids, positions)

    forward = work.plain_forward()
    row = work.rows(prompt)[-1]
    # With steps that commit nothing, the three decodes would differ in their numbers of passes.
    counts = [k for k in work.counts(steps) if k]
    works = {
        "plain": lambda: plain_decode(forward, row, counts, model.device, scored=True),
        "static": lambda: decode(model, prompt, gen_length=length, steps=steps),
        "exhaustive": lambda: route(model, prompt, gen_length=length, steps=steps),
    }
    seconds = {k: v / (len(counts) + 1) for k, v in medians(works, model.device, rounds).items()}
    whole = Stopwatch(model.device)
    with whole:
        route(dataclasses.replace(model, forward=timed_forward), prompt, [], length, steps)
    unseen = dataclasses.replace(prompt, query=prompt.query[1:])  # a length that hasn't run yet
    first = Stopwatch(model.device)
    with first:
        decode(model, unseen, gen_length=length, steps=steps)
    found = {
        "seconds_lost_to_a_new_length": first.spans[0] - seconds["static"] * (len(counts) + 1),
        "static_pass_seconds": seconds["static"],
        "static_to_plain": seconds["static"] / seconds["plain"],
        "exhaustive_to_static": seconds["exhaustive"] / seconds["static"],
        "outside_forward": 1 - sum(inside.spans) / sum(whole.spans),
    }
    if type(model.forward) is Transformer:  # a diffusion model, and not ModernBERT
        size, tokens = Size.of(model.forward.shape), len(row.ids)
        ours = count_flops(size, tokens, wanted=length).total
        plain = count_flops(size, tokens, wanted=tokens).total
        found["flops_to_plain"] = ours / plain
        found["of_matmul_peak"] = (
            ours / seconds["static"] / matmul_peak(model.forward.embedding.weight)
        )
    return found


def describe(found: dict[str, float]) -> Iterator[str]:
    yield (
        "Our static pass: {static_pass_seconds:.3g} s, {static_to_plain:.2f}x the plain one. An "
        "exhaustive pass: {exhaustive_to_static:.2f} of them, {outside_forward:.2%} of it outside "
        "the forward."
    ).format(**found)
    if "flops_to_plain" in found:
        yield (
            "It has {flops_to_plain:.3f}x the plain pass's FLOPs, and runs at {of_matmul_peak:.0%} "
            "of the measured matmul peak."
        ).format(**found)
