"""Real processes over gloo. `scenarios` runs on every rank."""

import dataclasses
import datetime
import os

import pytest
import torch.distributed as dist

from dllm_fast import Sampler, route
from dllm_fast.routing.distributed import RankFailed
from tests.ranks import spawn
from tests.scripted import EXAMPLES, watched
from tests.support import tiny


def scenarios(rank, ranks, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    world, (model, passes) = dist.group.WORLD, watched(tiny())
    for options in (
        dict(examples=EXAMPLES),
        dict(examples=[]),  # more ranks than placements
        dict(examples=EXAMPLES, positions=[0, 2], score="decoded"),
        dict(examples=EXAMPLES, sampler=Sampler(temperature=1, seed=3, threshold=0.5), vote=len),
    ):
        passes.clear()
        shared = route(model, "q", gen_length=5, group=world, **options)
        alone = route(tiny(), "q", gen_length=5, **options)
        assert (shared.position, shared.forward_passes) == (alone.position, alone.forward_passes)
        for ours, theirs in zip(shared.placements, alone.placements, strict=True):
            assert (ours.tokens, ours.unmask_step) == (theirs.tokens, theirs.unmask_step)
            assert ours.trace == pytest.approx(theirs.trace, rel=1e-4)
        mine = [p for p in alone.placements if p.finished][rank::ranks]
        assert sum(map(len, passes)) == sum(p.forward_passes for p in mine)

    broken = dataclasses.replace(model, forward=lambda *_: 1 / 0) if rank == 1 else model
    with pytest.raises(ZeroDivisionError if rank == 1 else RankFailed, match="division by zero"):
        route(broken, "q", EXAMPLES, 5, group=world)
    with pytest.raises(ValueError, match="rank 1 was given another query"):
        route(model, f"q{rank}", EXAMPLES, 5, group=world)
    with pytest.raises(ValueError, match="must be 'exhaustive'"):
        route(model, "q", EXAMPLES, 5, search="race", group=world)

    dying = dataclasses.replace(model, forward=lambda *_: os._exit(0)) if rank == 1 else model
    with pytest.raises(RuntimeError, match=r"(?i)connection|read error|broken pipe"):
        route(dying, "q", EXAMPLES, 5, group=world)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_one_process_and_fail_together(ranks, tmp_path):
    spawn(scenarios, (ranks, tmp_path / "store"), ranks)
