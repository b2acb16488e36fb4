"""One placement a GPU: the ranks of a process group share the placements of one query."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from dllm_fast.routing.results import Extract, Placement, RouteResult, choose
from dllm_fast.routing.router import Request, Router, request_of
from dllm_fast.search.exhaustive import Exhaustive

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


def route_across(
    group: dist.ProcessGroup,
    start: Callable[..., Router],
    run: Callable[[Router], RouteResult],
    vote: Extract | None,
) -> RouteResult:
    """Decode this rank's share, and exchange results once, at the end."""
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group must be a process group that this rank is in, such as dist.group.WORLD, "
            f"got {group!r}"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)

    def share() -> tuple[Request, list[Placement]]:
        request = request_of(start())
        if not isinstance(request.search, Exhaustive):
            raise ValueError(
                "with a group, search must be 'exhaustive': the ranks exchange no running scores"
            )
        mine = request.conditions.positions[rank::ranks]
        return request, run(start(positions=mine, vote=None)).placements if mine else []

    requests, shares = zip(*gather(group, share), strict=True)
    if strays := [rank for rank, request in enumerate(requests) if request != requests[0]]:
        raise ValueError(f"rank {strays[0]} was given another query, model or settings than rank 0")
    conditions, placements = requests[0].conditions, shares[0]
    for i, position in enumerate(conditions.positions):
        placements[position] = shares[i % ranks][position]
    return choose(placements, conditions.score, vote)
