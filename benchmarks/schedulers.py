"""diffusers' schedulers against their fused copies, alone and as a share of a whole decoding step.

`python -m benchmarks.schedulers` measures on this machine's GPU, or on its CPU if it has none.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import torch
from diffusers import BlockRefinementScheduler, EntropyBoundScheduler
from torch import Tensor

from benchmarks.measure import Work
from benchmarks.shapes import SHAPES, plain_twin, random_model
from benchmarks.stages import Figure
from benchmarks.step import LLADA2_STEP, Bench, sample_against_bandwidth
from dllm_fast import environment
from dllm_fast.integrations.diffusers import fuse
from dllm_fast.ops.reference import ranking_logits
from dllm_fast.ops.step import Rule, Sampling

MASK_ID = 0
# Settings of BlockRefinementScheduler's step, each with the speed-up that a CPU should reach.
BLOCK_STEPS: dict[str, tuple[dict[str, float], int | None]] = {
    "greedy": ({}, 20),
    "temperature 0.7": (dict(temperature=0.7), None),
    "temperature 0.7 and top-p 0.9": (dict(temperature=0.7, top_p=0.9), 100),
    # At 0.7 the likely token is all that top-p keeps. Here most positions search for the cut-off.
    "temperature 1 and top-p 0.95": (dict(temperature=1.0, top_p=0.95), 100),
}


def _distance(logits: Tensor, block: Tensor, temperature: float, top_p: float = 1.0) -> float:
    """Return the largest total variation between the softmax that diffusers draws from and ours.

    The kernels store no softmax, so ours is that of the reference backend.
    """
    with mock.patch.object(torch, "multinomial", wraps=torch.multinomial) as multinomial:
        BlockRefinementScheduler().step(logits, 0, block, temperature=temperature, top_p=top_p)
    theirs = multinomial.call_args.args[0]  # [B * G, V]
    sampling = Sampling(temperature, top_p, rank_tempered=True)
    ours = ranking_logits(logits.flatten(0, 1).float(), None, 0, Rule(), sampling).softmax(-1)
    return float((ours - theirs).abs().sum(-1).max() / 2)


def _plain_pass(model: str, block: Tensor, vocab: int) -> tuple[Work, torch.dtype]:
    """Return a pass over the block, and its dtype: float32 on a CPU that would emulate bfloat16."""
    emulated = block.is_cpu and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtype = torch.float32 if emulated else torch.bfloat16
    shape = dataclasses.replace(SHAPES[model], vocab=vocab)
    net = plain_twin(random_model(shape, block.device, dtype).forward)
    return partial(torch.no_grad()(net), block), dtype


def measure(device: str, shape: Sequence[int], model: str) -> Iterator[Figure]:
    """Time each step, and a plain pass of `model` with random weights over the same block.

    The pass attends to no earlier block. A real one costs more, and leaves the sampler less.
    """
    bench = Bench(shape, device)
    logits, block = bench.one_likely_token(), torch.full(shape[:2], MASK_ID, device=device)
    steps = {
        name: (BlockRefinementScheduler(), dict(mask_token_id=MASK_ID, **settings), target)
        for name, (settings, target) in BLOCK_STEPS.items()
    }
    steps["entropy bound"] = EntropyBoundScheduler(), {}, None
    forward, dtype = _plain_pass(model, block, shape[2])
    works = {"pass": forward}
    for name, (scheduler, settings, _) in steps.items():
        scheduler.set_timesteps(32, device=device)
        for who, x in (("diffusers", scheduler), ("fused", fuse(scheduler))):
            works[f"{name}, {who}"] = partial(x.step, logits, 0, block, **settings)
    seconds = bench.seconds(works)

    rest = seconds["pass"]
    yield Figure(f"a pass of {model} in {dtype}, milliseconds", 1e3 * rest)
    for name, (_, _, target) in steps.items():
        theirs, ours = seconds[f"{name}, diffusers"], seconds[f"{name}, fused"]
        yield Figure(f"{name}, speed-up", theirs / ours, at_least=None if bench.on_gpu else target)
        for who, own in (("diffusers", theirs), ("fused", ours)):
            yield Figure(f"{name}, {who}, share of a whole step", own / (own + rest), seconds=own)
        yield Figure(f"{name}, speed-up of a whole step", (rest + theirs) / (rest + ours))
    for name, (settings, _) in BLOCK_STEPS.items():
        if settings:
            yield Figure(f"{name}, largest total variation", _distance(logits, block, **settings))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{list(LLADA2_STEP)} bfloat16 on {environment.device_name(device)}")
    print(*sample_against_bandwidth(device, LLADA2_STEP), sep="\n")
    print(*measure(device, LLADA2_STEP, "qwen3-0.6b"), sep="\n")


if __name__ == "__main__":
    main()
