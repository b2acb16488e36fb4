"""diffusers' schedulers against their fused copies, alone and as a share of a whole step."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import torch
from diffusers import BlockRefinementScheduler, EntropyBoundScheduler
from torch import Tensor

from benchmarks.figures import Figure, speedup
from benchmarks.kernels.bench import LLADA2_STEP, Bench
from benchmarks.measure import Work
from benchmarks.shapes import SHAPES, fastest_dtype, plain_twin, random_model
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


def _plain_pass(shape: str, block: Tensor, vocab: int) -> Work:
    resized = dataclasses.replace(SHAPES[shape], vocab=vocab)
    net = plain_twin(random_model(resized, block.device, fastest_dtype(block.device.type)).forward)
    return partial(torch.no_grad()(net), block)


def measure(
    device: str, logits: Sequence[int] = LLADA2_STEP, shape: str = "qwen3-0.6b"
) -> Iterator[Figure]:
    """Time each step, and a plain pass with random weights over the same block.

    The pass attends to no earlier block. A real one costs more, and leaves the sampler less.
    """
    bench = Bench(logits, device)
    likely, block = bench.one_likely_token(), torch.full(logits[:2], MASK_ID, device=device)
    steps = {
        name: (BlockRefinementScheduler(), dict(mask_token_id=MASK_ID, **settings), target)
        for name, (settings, target) in BLOCK_STEPS.items()
    }
    steps["entropy bound"] = EntropyBoundScheduler(), {}, None
    works = {"pass": _plain_pass(shape, block, logits[2])}
    for name, (scheduler, settings, _) in steps.items():
        scheduler.set_timesteps(32, device=device)
        for label, x in ((f"diffusers, {name}", scheduler), (name, fuse(scheduler))):
            works[label] = partial(x.step, likely, 0, block, **settings)
    seconds = bench.seconds(works)

    for name, (_, _, target) in steps.items():
        theirs = f"diffusers, {name}"
        yield speedup(seconds, name, theirs, at_least=None if bench.on_gpu else target)
        whole = f"{name}, with a pass of {shape}"
        ours_whole, their_whole = (seconds["pass"] + seconds[x] for x in (name, theirs))
        share = f"diffusers, whose sampler is {seconds[theirs] / their_whole:.1%} of it"
        yield speedup({whole: ours_whole, share: their_whole}, whole, share)
    for name, (settings, _) in BLOCK_STEPS.items():
        if settings:
            moved = 100 * _distance(likely, block, **settings)
            yield Figure(f"{name}, the most probability moved", moved, "%", "diffusers' softmax")
