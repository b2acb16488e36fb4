"""Auto-ICL as a program: a generator that yields work to the engine, and returns the result."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from dllm_fast.decoding.schedule import constrained_schedule
from dllm_fast.decoding.sequence import DecodePlan
from dllm_fast.decoding.unmasking import Unmasking
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import complete, stream
from dllm_fast.engine.decode_work import DecodeWork
from dllm_fast.engine.jobs import Program, Watch, Work
from dllm_fast.models.model import Model
from dllm_fast.prompts.sharing import shared_layout
from dllm_fast.routing.choices import Priors, weighing_choices
from dllm_fast.routing.length import Unwatched, probing
from dllm_fast.routing.outputs import decodes_of
from dllm_fast.routing.placement import Placement
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.resolve import check_forward, with_length
from dllm_fast.routing.results import Decodes, RouteResult, choose
from dllm_fast.search.searches import Exhaustive

Progress = Callable[[float], object]
OnPass = Callable[[int, str], object]


def routing(plan: Plan, priors: Priors | None = None) -> Program[RouteResult]:
    """Run the paper's Algorithm 1 on the plan's placements (Eq. 1)."""
    decodes = yield from decoding(plan, priors)  # each placement's answer and trace
    return choose(decodes, plan)  # the most confident of them (Eq. 6 and 7)


def decoding(plan: Plan, priors: Priors | None = None) -> Program[Decodes]:
    """Decode the placements. An automatic length doubles while the answer is cut short."""
    check_forward(plan.model, plan.sampler)
    if plan.choices is not None:
        return (yield from weighing_choices(plan, {} if priors is None else priors))

    earlier_passes = [0] * (plan.shots + 1)  # each placement's, at lengths that were too short
    if plan.automatic and plan.automatic.probes:
        limit, hint = plan.automatic.limit, plan.automatic.hint
        length, probes = yield from probing(
            plan.model, plan.prompt, plan.ending.end_ids, limit, plan.backend, hint
        )
        earlier_passes[-1] = probes  # they ran with the query last
        plan = with_length(plan, length)
    while True:
        work = decode_work(plan)
        yield work
        decodes = decodes_of(plan, work, earlier_passes)
        winner = choose(decodes, plan).winner if work.decode_plan.may_grow else None
        if winner is None or winner.finish_reason != "length":
            return decodes
        # A model may fill masks that have text after them, however short its answer could be. So
        # the row that ends at its masks is the judge of whether the answer needs more room.
        if plan.prompt._ends_at_masks and plan.grammar is None:
            judge = last = decodes.placements[-1]
            if not last.finished:
                judge = yield from _decoding_last(plan)
                passes = last.forward_passes + judge.forward_passes
                decodes.placements[-1] = replace(last, forward_passes=passes)
            if judge.finish_reason != "length":
                return decodes
        earlier_passes = [placement.forward_passes for placement in decodes.placements]
        plan = with_length(plan, 2 * plan.gen_length)


def _decoding_last(plan: Plan) -> Program[Placement]:
    """Decode the query in last place, only to see whether its answer ends."""
    sampler = replace(plan.sampler, stop_early=True)
    plan = replace(plan, positions=(plan.shots,), sampler=sampler, score=None, search=Exhaustive())
    work = decode_work(plan)
    yield Unwatched(work)
    return decodes_of(plan, work).placements[-1]


def decode_work(plan: Plan) -> DecodeWork:
    """Lay out each placement's row, and return the work of decoding them."""
    model, prompt, sampler, length = plan.model, plan.prompt, plan.sampler, plan.gen_length
    rows = {position: prompt.row(position, length, model.mask_id) for position in plan.positions}
    layout = partial(shared_layout, model, prompt, requester=plan.requester)
    decode_plan = DecodePlan(
        schedule=constrained_schedule(plan.schedule, length) if plan.grammar else plan.schedule,
        sampler=sampler,
        unmasking=Unmasking.of(sampler, model.family, length, plan.ending.end_ids, plan.backend),
        ending=plan.ending,
        may_grow=plan.automatic is not None and length < plan.automatic.limit,
        shared_layout=layout if sampler.share_examples else None,
        grammar=plan.grammar,
    )
    score = "average" if callable(plan.score) else plan.score  # a function gets the whole trace
    return DecodeWork(rows, decode_plan, plan.search, score, plan.max_rows)


def watching(progress: Progress | None, on_pass: OnPass | None) -> Watch | None:
    """Return a watch that calls the user's callbacks. The progress that it reports never falls."""
    for name, callback in (("progress", progress), ("on_pass", on_pass)):
        if callback is not None and not callable(callback):
            raise ValueError(f"{name} must be a function, got {callback!r:.80}")
    furthest = 0.0

    def watch(work: Work) -> None:
        nonlocal furthest
        if progress is not None:
            furthest = max(furthest, work.fraction_done)
            progress(furthest)
        if on_pass is not None and isinstance(work, DecodeWork):
            on_pass(*work.leader())

    return None if progress is None and on_pass is None else watch


def decode_one(plan: Plan, watch: Watch | None = None) -> Decodes:
    return complete(plan.model, decoding(plan), watch)


class Decoded(NamedTuple):
    """What became of one query of `decode_each`."""

    plan: Plan | None
    outcome: Decodes | Exception
    seconds: float  # its share of the time, by its share of each pass's tokens


def decode_each(
    model: Model, plans: Iterable[Plan | Exception], token_budget: int | None = None
) -> Iterator[Decoded]:
    """Decode plans in shared passes, and yield them in order. An exception is its own outcome."""
    priors: Priors = {}
    begun: deque[Plan | None] = deque()

    def program(plan: Plan | Exception) -> Program[Decodes]:
        begun.append(plan if isinstance(plan, Plan) else None)
        if isinstance(plan, Exception):
            raise plan
        return (yield from decoding(plan, priors))

    return (
        Decoded(begun.popleft(), cast(Decodes | Exception, job.outcome), job.seconds)
        for job in stream(model, map(program, plans), Budget.of(model, token_budget))
    )
