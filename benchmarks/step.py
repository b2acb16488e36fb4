"""The step op against the memory bandwidth, the official samplers' step and torch.compile."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.measure import Work, medians
from benchmarks.plain import plain_step
from dllm_fast import Sampler, ops
from dllm_fast.decoding.draws import sample_step
from dllm_fast.ops import reference
from dllm_fast.ops.step import Rule, Step


def _graphed(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def measure(shape: Sequence[int], device: str, backends: Sequence[str], rounds: int) -> dict:
    """bfloat16 logits of `shape`, one token a row, with a cold cache and every position masked."""
    on_gpu, mask_id = device == "cuda", shape[2] - 128
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(*shape, device=device, dtype=torch.bfloat16).normal_(
        0, 3, generator=generator
    )
    tokens, when = torch.full((2, *shape[:2]), -1, device=device)
    masked, trace = when < 0, torch.empty(*shape[:2], device=device)
    step = Step(tokens, when, trace, 1, 0, Rule(mask_id=mask_id))
    source, target = torch.ones(2, 2**28 if on_gpu else 2**16, device=device)

    def flush() -> None:
        # Reading leaves no dirty lines for the timed work to write back. It also keeps the GPU
        # busy while the host launches, so that the events time the kernels and not Python.
        when.fill_(-1)
        source.sum()

    ours = {
        name: partial(
            ops.unmask_step, logits, tokens, when, mask_id=mask_id, trace=trace, backend=name
        )
        for name in backends
    }
    if on_gpu:
        ours |= {f"{name}, CUDA graph": _graphed(work) for name, work in ours.items()}
    compiled = torch.compile(reference.unmask_step, fullgraph=True, dynamic=False)
    theirs: dict[str, Work] = {
        "official": lambda: plain_step(logits, tokens, masked, 1),
        "official_float64": lambda: plain_step(logits, tokens, masked, 1, torch.float64),
        "torch_compile": lambda: compiled(logits, step),
    }
    ceilings: dict[str, Work] = {"read": source.sum, "copy": lambda: target.copy_(source)}
    dream = Sampler(order="entropy", top_p=0.95)  # Dream's official setting, which isn't fused
    filtered = {"top_p": partial(sample_step, logits, step, dream, "dream", [generator] * shape[0])}
    seconds = medians(ours | theirs | ceilings, device, rounds, before=flush)
    seconds |= medians(filtered, device, 3, before=flush)
    bandwidth = source.nbytes * max(1 / seconds["read"], 2 / seconds["copy"])
    return {
        "shape": list(shape),
        "bandwidth_bytes_per_second": bandwidth,
        "baseline_microseconds": {name: 1e6 * seconds[name] for name in theirs},
        "top_p_step_microseconds": 1e6 * seconds["top_p"],
        "backends": {
            name: {
                "microseconds": 1e6 * seconds[name],
                "of_bandwidth": logits.nbytes / seconds[name] / bandwidth,
                **{f"speedup_over_{other}": seconds[other] / seconds[name] for other in theirs},
            }
            for name in ours
        },
    }
