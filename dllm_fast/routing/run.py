"""Drive a contest with the model's own forward."""

from collections.abc import Callable

import torch
from torch import Tensor

from dllm_fast.routing.contest import Batch, Contest
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes

Progress = Callable[[float], object]


def check_forward(request: Request) -> None:
    forward, cache = request.model.forward, request.settings.sampler.cache
    if forward is None:
        raise ValueError("this model has no forward; give it one, or drive a Router yourself")
    if cache is not None and not hasattr(forward, "with_cache"):
        raise ValueError(
            f"cache={cache!r} needs a forward that keeps keys and values, and this model's keeps "
            "none; load() a diffusion model, drive a Router with your own cache, or drop the cache"
        )


def _forward(contest: Contest) -> Callable[[Batch], Tensor]:
    request = contest.request
    check_forward(request)
    forward, settings = request.model.forward, request.settings
    assert forward is not None
    if settings.sampler.cache is None:
        return lambda batch: forward(batch.inputs.input_ids, batch.inputs.positions)
    length = request.prompt.length + settings.gen_length
    cached = forward.with_cache(contest.cache_rows, length)  # type: ignore[attr-defined]
    return lambda batch: cached(*batch.inputs, batch.slots)


@torch.no_grad()
def run(request: Request, progress: Progress | None = None) -> Decodes:
    contest = Contest(request)
    forward = _forward(contest)
    while contest.batch is not None:
        contest.advance(forward(contest.batch))
        if progress is not None:
            progress(contest.progress)
    return contest.decodes()
