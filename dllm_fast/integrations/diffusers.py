"""diffusers' schedulers for text diffusion, with `ops.sample` in place of their softmax and sort.

This module needs only torch and diffusers.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import diffusers
import torch
from diffusers import BlockRefinementScheduler, EntropyBoundScheduler
from diffusers.schedulers.scheduling_entropy_bound import EntropyBoundSchedulerOutput
from torch import Generator, Tensor

from dllm_fast import ops
from dllm_fast.checks import check_real
from dllm_fast.ops.step import MAX_SEED, Samples

__all__ = ["fuse"]

Scheduler = TypeVar("Scheduler", bound=BlockRefinementScheduler | EntropyBoundScheduler)


def fuse(scheduler: Scheduler) -> Scheduler:
    """Return a copy of a diffusers scheduler whose step runs on our kernels.

    A greedy step gives the original's outputs, to within the rounding of its float32 softmax. A
    sampled step draws from the original's distribution and repeats under the same `generator`, but
    its tokens are not the original's. Top-p keeps every token that ties with its last one, where
    the original keeps those that its sort puts first. The temperature, top-p and the entropy are
    computed in float32, where the original rounds them to the dtype of the logits.

    Args:
        scheduler: A `BlockRefinementScheduler` or an `EntropyBoundScheduler`. It is not changed.
            A pipeline is saved with the plain scheduler, so fuse it again after loading.

    >>> scheduler = fuse(BlockRefinementScheduler(block_length=2))
    >>> scheduler.set_timesteps(2)
    >>> logits = torch.tensor([[[1.0, 3.0], [9.0, 1.0]]]).log()
    >>> scheduler.step(logits, 0, torch.tensor([[7, 7]]), mask_token_id=7).prev_sample
    tensor([[7, 0]])
    """
    kind = type(scheduler)
    if kind not in (BlockRefinementScheduler, EntropyBoundScheduler):
        raise ValueError(
            "fuse takes a BlockRefinementScheduler or an EntropyBoundScheduler of diffusers, and "
            f"no subclass, whose step may differ; got {kind.__name__}"
        )
    fused: Any = copy.deepcopy(scheduler)  # with its config, its timesteps and a block's progress
    # The copy keeps its class, since diffusers can't load a pipeline that was saved with another.
    if kind is BlockRefinementScheduler:
        _replace(fused, "_sample_from_logits", _sample_from_logits)
    else:
        _replace(fused, "step", functools.partial(_entropy_bound_step, fused))
    return fused


def _replace(scheduler: object, name: str, ours: Callable[..., Any]) -> None:
    """Replace a method of one scheduler. Fail if diffusers has dropped or changed that method."""
    theirs = getattr(scheduler, name, None)
    arguments = inspect.signature(ours).parameters.keys()
    if theirs is None or inspect.signature(theirs).parameters.keys() != arguments:
        raise ValueError(
            f"fuse doesn't know the {type(scheduler).__name__} of diffusers "
            f"{diffusers.__version__}, whose {name} differs from that of 0.44; install diffusers "
            "0.44, or keep the plain scheduler"
        )
    setattr(scheduler, name, ours)


def _draw(logits: Tensor, generator: Generator | None, **settings: Any) -> Samples:
    """Draw with seeds from `generator`. Like diffusers, refuse logits that have no softmax."""
    source = logits.device if generator is None else generator.device
    seed = torch.randint(MAX_SEED, logits.shape[:1], generator=generator, device=source)
    samples = ops.sample(logits, seed=seed.to(logits.device), **settings)
    if samples.probability.isnan().any():
        raise ValueError("can't sample: a position's logits hold a NaN, a +inf or nothing but -inf")
    return samples


def _sample_from_logits(
    logits: Tensor,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    generator: Generator | None,
    use_multinomial: bool,
) -> tuple[Tensor, Tensor]:
    """Return tokens and their probabilities to `BlockRefinementScheduler.step`, which commits."""
    check_real("temperature", temperature, 0)
    if not (temperature and use_multinomial):
        return ops.sample(logits)[:2]
    return _draw(
        logits,
        generator,
        temperature=temperature,
        top_p=None if top_p is None or top_p >= 1 else top_p,
        top_k=None if top_k is None or top_k <= 0 else top_k,
        top_k_first=True,
    )[:2]


def _entropy_bound_step(
    scheduler: Any,
    model_output: Tensor,
    timestep: int | Tensor,
    sample: Tensor,
    *,
    entropy_bound: float | None = None,
    generator: Generator | None = None,
    return_dict: bool = True,
) -> Any:
    """Keep the draws at the surest positions, and put random tokens at the others."""
    config, steps = scheduler.config, scheduler.num_inference_steps
    bound = config.entropy_bound if entropy_bound is None else entropy_bound
    remaining = (steps - int(timestep)) / steps
    # The pipeline conditions its next pass on these logits, so they must be stored.
    logits = model_output / (config.t_min + (config.t_max - config.t_min) * remaining)
    token, probability, entropy = _draw(logits, generator, temperature=1.0, entropy=True)
    assert entropy is not None

    # A position is accepted if the entropies of all surer positions add up to at most the bound.
    rising, order = entropy.sort()
    accepted = (rising.cumsum(-1) - rising <= bound).gather(-1, order.argsort())
    noise = torch.randint(logits.shape[-1], sample.shape, generator=generator, device=sample.device)
    fields = token.where(accepted, noise), accepted, token, probability, logits
    return EntropyBoundSchedulerOutput(*fields) if return_dict else fields
