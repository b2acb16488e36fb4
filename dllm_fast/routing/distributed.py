"""One placement a GPU: the ranks of a process group share the placements of one query."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, RouteResult, choose
from dllm_fast.search.searches import Exhaustive

T = TypeVar("T")


class RankFailed(RuntimeError):
    pass


def gather(group: dist.ProcessGroup | None, work: Callable[[], T]) -> list[T]:
    """Every rank's `work()`. If it raises on one rank, this raises on all, and none hangs."""
    outcomes: list = [None] * dist.get_world_size(group)
    try:
        mine = work()
    except Exception as error:
        dist.all_gather_object(outcomes, (f"{type(error).__name__}: {error}", None), group)
        raise
    dist.all_gather_object(outcomes, (None, mine), group)
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise RankFailed(f"rank {rank} failed with {failure}")
    return [value for _, value in outcomes]


def run_across(
    group: dist.ProcessGroup, ask: Callable[[], Request], run: Callable[[Request], Decodes]
) -> RouteResult:
    """Decode this rank's share, and exchange results once, at the end."""
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group must be a process group that this rank is in, such as dist.group.WORLD, "
            f"got {group!r}"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)

    ask = functools.cache(ask)

    def share() -> tuple[object, Decodes | None]:
        request = ask()
        if not isinstance(request.search, Exhaustive):
            raise ValueError(
                "with a group, search must be 'exhaustive': the ranks exchange no running scores"
            )
        own = request.settings
        asked = request.prompt, request.conditions, request.choices, own.weigh, own.shape
        if not (mine := request.positions[rank::ranks]):
            return asked, None
        settings = dataclasses.replace(own, positions=mine)
        # What `fast` chose may hold a function, which can't be sent, and every rank knows it.
        return asked, run(dataclasses.replace(request, settings=settings, was_fast=False))

    asked, shares = zip(*gather(group, share), strict=True)
    if strays := [rank for rank, theirs in enumerate(asked) if theirs != asked[0]]:
        raise ValueError(f"rank {strays[0]} was given another query, model or settings than rank 0")
    whole, *others = filter(None, shares)
    for placements, histories in others:
        whole.histories.update(histories)
        for position in histories:
            whole.placements[position] = placements[position]
    for position in whole.histories:
        placement = whole.placements[position]
        whole.placements[position] = dataclasses.replace(placement, _settings=ask().choices_of_fast)
    return choose(whole, ask().settings)
