"""Decode a job's queries, and make a record of each."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

from dllm_fast.decoding.ledger import NoSoftmax
from dllm_fast.evaluation.job import Job
from dllm_fast.evaluation.placements import placement_record, whole_trace
from dllm_fast.evaluation.reading import Query
from dllm_fast.evaluation.shapes import Json
from dllm_fast.evaluation.traces import trace_record
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt, PromptTooLong
from dllm_fast.routing import many
from dllm_fast.routing.memory import NoRoom
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement, RouteResult, choose

STATIC_TIMINGS = 3  # queries that run alone, and then as a static decode, for their latency

Watch = Callable[[Model, Prompt, RouteResult], Json]


def records(
    job: Job, model: Model, queries: Sequence[tuple[int, Query]], watch: Watch | None
) -> Iterator[Json]:
    """`queries` come with their index in the run, rising.

    One that runs out of memory gets no record, since it may fit next time. That is raised last.
    """

    def ask(query: Query) -> Request | Exception:
        try:
            return job.request(model, query.input)
        except PromptTooLong as error:
            return error

    def decoded() -> Iterator[many.Job]:
        yield from (_alone(model, ask(q)) for index, q in queries if index < STATIC_TIMINGS)
        rest = (ask(query) for index, query in queries if index >= STATIC_TIMINGS)
        yield from many.run_many(model, rest, job.token_budget)

    _warm_up(job, model)
    no_room = []
    for (index, query), done in zip(queries, decoded(), strict=True):
        if isinstance(done.outcome, NoRoom):
            no_room.append(f"query {query.id}: {done.outcome}")
        else:
            yield _record(job, model, index, query, done, watch)
    if no_room:
        raise NoRoom(
            f"{no_room[0]}. The same command tries again the {len(no_room):,} that didn't fit; "
            "the other queries are stored"
        )


def _alone(model: Model, request: Request | Exception) -> many.Job:
    start = time.perf_counter()
    (done,) = many.run_many(model, [request])  # results are on the host, so the device has finished
    return dataclasses.replace(done, seconds=time.perf_counter() - start)


def _warm_up(job: Job, model: Model) -> None:
    """One step as a batch and one as a single row, so that no latency holds a compiler's time."""
    request = job.request(model, "")
    sampler = dataclasses.replace(job.settings.sampler, block_length=None, threshold=None)
    brief = dataclasses.replace(request.settings, steps=1, sampler=sampler, search="exhaustive")
    for settings in (brief, brief.static()):
        if isinstance(outcome := _alone(model, request.under(settings)).outcome, Exception):
            raise outcome


def _record(
    job: Job, model: Model, index: int, query: Query, done: many.Job, watch: Watch | None
) -> Json:
    record: Json = {"id": query.id, "input": query.input, "gold": query.gold}
    decodes, request = done.outcome, done.request
    if isinstance(decodes, PromptTooLong | NoSoftmax):
        return record | {"error": str(decodes)}
    if isinstance(decodes, Exception):
        raise decodes
    assert decodes is not None
    assert request is not None

    result = choose(decodes, job.settings)
    record |= {"seconds": done.seconds, "shared": index >= STATIC_TIMINGS}
    if index < STATIC_TIMINGS:
        static = _alone(model, request.under(request.settings.static()))
        if isinstance(static.outcome, Decodes):
            record["static_seconds"] = static.seconds
    if index < job.attention and watch is not None:
        record["attention"] = watch(model, request.prompt, result)

    texts = {placement.text for placement in result.placements if placement.finished}
    judged = {text: job.judge(text, query) for text in texts}

    def graded(placement: Placement) -> Json:
        answer, correct = judged[placement.text] if placement.finished else (None, None)
        return placement_record(placement) | {"answer": answer, "correct": correct}

    def trace(placement: Placement) -> Json:
        whole = whole_trace(placement) if job.traces and placement.finished else {}
        return whole | trace_record(decodes.histories.get(placement.position))

    return record | {
        "position": result.position,
        "forward_passes": result.forward_passes,
        "placements": [*map(graded, result.placements)],
        "traces": [*map(trace, result.placements)],
    }
