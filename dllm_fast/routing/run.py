"""Drive one request with the model's own forward."""

from collections.abc import Callable
from typing import Any

import torch

from dllm_fast.models.model import Model
from dllm_fast.routing.contest import Contest
from dllm_fast.routing.labelling import Labelling, Priors
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes
from dllm_fast.routing.settings import Settings

Progress = Callable[[float], object]
OnPass = Callable[[int, str], object]


def check_forward(model: Model, settings: Settings) -> None:
    forward, cache = model.forward, settings.sampler.cache
    if forward is None:
        raise ValueError("this model has no forward; give it one, or drive a Router yourself")
    if cache is not None and not hasattr(forward, "with_cache"):
        raise ValueError(
            f"cache={cache!r} needs a forward that keeps keys and values, and this model's keeps "
            "none; load() a diffusion model, drive a Router with your own cache, or drop the cache"
        )


def start(request: Request, priors: Priors) -> Contest | Labelling:
    check_forward(request.model, request.settings)
    return Contest(request) if request.choices is None else Labelling(request, priors)


def new_cache(contest: Contest | Labelling) -> Any:
    request = contest.request
    if request.settings.sampler.cache is None:
        return None
    length = request.prompt.length + request.settings.gen_length
    return request.model.forward.with_cache(contest.cache_rows, length)  # type: ignore[union-attr]


@torch.no_grad()
def run(
    request: Request, progress: Progress | None = None, on_pass: OnPass | None = None
) -> Decodes:
    contest, forward = start(request, {}), request.model.forward
    cached = new_cache(contest)
    assert forward is not None
    while (batch := contest.batch) is not None:
        if cached is None:
            contest.advance(forward(batch.inputs.input_ids, batch.inputs.positions))
        else:
            contest.advance(cached(*batch.inputs, batch.slots))
        if progress is not None:
            progress(contest.progress)
        if on_pass is not None and isinstance(contest, Contest):
            on_pass(*contest.leader())
    return contest.decodes()
