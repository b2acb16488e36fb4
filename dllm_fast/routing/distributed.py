"""Routing on several GPUs: the ranks of a process group share the placements of one query."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from dllm_fast.checks import SettingError
from dllm_fast.engine.jobs import Watch
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import decode_one
from dllm_fast.routing.results import Decodes, RouteResult, choose
from dllm_fast.search.searches import Exhaustive

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Raised on every other rank when one rank's work has raised."""


def gather(group: dist.ProcessGroup | None, work: Callable[[], T]) -> list[T]:
    """Return every rank's `work()`. If it raises on one rank, this raises on all of them."""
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
    group: dist.ProcessGroup, make_plan: Callable[[], Plan], watch: Watch | None
) -> RouteResult:
    """Decode this rank's share of the placements, and exchange results once, at the end.

    The plan is made inside the exchange, so that a rank with a bad query fails the others too.
    """
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group must be a process group that this rank is in, such as dist.group.WORLD, "
            f"got {group!r}"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    make_plan = functools.cache(make_plan)

    def decode_share() -> tuple[object, Decodes | None]:
        plan = make_plan()
        if not isinstance(plan.search, Exhaustive):
            raise SettingError(
                "search",
                "with a group, search must be 'exhaustive': the ranks exchange no running scores",
            )
        shape = plan.grammar and repr(plan.grammar.shape.given)  # the order of its keys counts
        identity = plan.prompt, plan.conditions, plan.choice_tokens, plan.weigh, shape
        if not (positions := plan.positions[rank::ranks]):
            return identity, None
        # Without `fast` a placement holds no sampler, whose order might be a function that can't
        # be sent. Every rank knows the sampler, and puts it back below.
        own = dataclasses.replace(plan, positions=positions, fast=False)
        return identity, decode_one(own, watch)

    identities, shares = zip(*gather(group, decode_share), strict=True)
    if strays := [rank for rank, theirs in enumerate(identities) if theirs != identities[0]]:
        raise ValueError(f"rank {strays[0]} was given another query, model or settings than rank 0")
    plan, decoded = make_plan(), list(filter(None, shares))
    whole = Decodes(decoded[0].placements, {})
    for placements, histories in decoded:
        whole.histories.update(histories)
        for position in histories:
            placement = dataclasses.replace(placements[position], _settings=plan.chosen_by_fast)
            whole.placements[position] = placement
    return choose(whole, plan)
