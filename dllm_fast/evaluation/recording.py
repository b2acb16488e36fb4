"""Decodes an experiment's queries, and makes the record of each query."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

from dllm_fast.decoding.history import NoSoftmax
from dllm_fast.engine.budget import RowTooLarge
from dllm_fast.evaluation.attention import attention_record
from dllm_fast.evaluation.experiment import Experiment
from dllm_fast.evaluation.schema import BaseRecord, FailedRecord, QueryRecord, ScoredRecord
from dllm_fast.evaluation.selection import Query
from dllm_fast.evaluation.traces import stored_placement, stored_trace
from dllm_fast.models.model import Model
from dllm_fast.prompts.room import PromptTooLong
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import Decoded, decode_each
from dllm_fast.routing.results import Decodes, choose

STATIC_TIMINGS = 3  # how many queries are timed alone, both routed and as a static decode


def records(
    experiment: Experiment, model: Model, queries: Sequence[tuple[int, Query]]
) -> Iterator[QueryRecord]:
    """Yield a record for each of `queries`, which come with their rising indices in the run.

    A query that runs out of memory gets no record, since it may fit next time. Its error is raised
    after all the other records.
    """

    def plan_of(query: Query) -> Plan | Exception:
        try:
            return experiment.plan(model, query)
        except PromptTooLong as error:
            return error

    def decoded() -> Iterator[Decoded]:
        yield from (_alone(model, plan_of(q)) for index, q in queries if index < STATIC_TIMINGS)
        rest = (plan_of(query) for index, query in queries if index >= STATIC_TIMINGS)
        yield from decode_each(model, rest, experiment.token_budget)

    _warm_up(experiment, model)
    no_room = []
    for (index, query), done in zip(queries, decoded(), strict=True):
        if isinstance(done.outcome, RowTooLarge):
            no_room.append(f"query {query.id}: {done.outcome}")
        else:
            yield _record(experiment, model, index, query, done)
    if no_room:
        raise RowTooLarge(
            f"{no_room[0]}. The same command tries again the {len(no_room):,} that didn't fit; "
            "the other queries are stored"
        )


def _alone(model: Model, plan: Plan | Exception) -> Decoded:
    """Decode one plan with no other query in its passes, and time it."""
    start = time.perf_counter()
    (done,) = decode_each(model, [plan])  # results are on the host, so the device has finished
    return done._replace(seconds=time.perf_counter() - start)


def _warm_up(experiment: Experiment, model: Model) -> None:
    """Run one step as a batch and one as a single row, so that no latency includes compiling."""
    plan = experiment.plan(model, None)
    brief = dataclasses.replace(
        experiment.options,
        fast=False,
        gen_length=plan.gen_length,
        steps=1,
        sampler=dataclasses.replace(plan.sampler, block_length=None, threshold=None),
        search="exhaustive",
    )
    for options in (brief, brief.static()):
        outcome = _alone(model, experiment.plan(model, None, options)).outcome
        if isinstance(outcome, Exception):
            raise outcome


def _record(
    experiment: Experiment, model: Model, index: int, query: Query, done: Decoded
) -> QueryRecord:
    common: BaseRecord = {"id": query.id, "input": query.input, "gold": query.gold}
    if query.examples is not None:
        common["examples"] = [*map(list, query.examples)]
    decodes, plan = done.outcome, done.plan
    if isinstance(decodes, PromptTooLong | NoSoftmax):
        return FailedRecord(**common, error=str(decodes))
    if isinstance(decodes, Exception):
        raise decodes
    assert decodes is not None
    assert plan is not None

    result = choose(decodes, plan)
    record = ScoredRecord(
        **common,
        seconds=done.seconds,
        shared=index >= STATIC_TIMINGS,
        position=result.position,
        forward_passes=result.forward_passes,
        placements=experiment.graded(model, query, [*map(stored_placement, result.placements)]),
        traces=[
            stored_trace(decodes.histories.get(p.position), p if experiment.traces else None)
            for p in result.placements
        ],
    )
    if index < STATIC_TIMINGS:
        static = _alone(model, experiment.plan(model, query, experiment.options.static()))
        if isinstance(static.outcome, Decodes):
            record["static_seconds"] = static.seconds
    if index < experiment.attention:
        record["attention"] = attention_record(model, plan.prompt, result)
    return record
