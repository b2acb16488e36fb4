"""Many requests at once: they share each pass, and one that finishes makes room for the next."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dllm_fast.checks import check_int
from dllm_fast.models.forward.parts import Part
from dllm_fast.models.model import Model
from dllm_fast.routing.contest import Contest
from dllm_fast.routing.labelling import Labelling, Priors
from dllm_fast.routing.memory import NoRoom, is_out_of_memory
from dllm_fast.routing.passes import SharedPasses
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes
from dllm_fast.routing.run import new_cache, start

# A CPU gains nothing once a pass outgrows its caches. On a GPU, this is 8 GiB of LLaDA-8B's keys
# and values under a cache.
CPU_BUDGET, GPU_BUDGET = 1024, 16384
MOST_QUERIES = 256  # held at once, with those that are done and wait for an earlier one


@dataclass
class Job:
    """One query. When it is handed back, `outcome` is set."""

    request: Request | None
    outcome: Decodes | Exception | None = None
    seconds: float = 0.0  # its share of the time, by its share of each pass's rows
    contest: Contest | Labelling | None = None
    cache: Any = None

    @property
    def tokens(self) -> int:
        """In the largest pass that it can ask for, and so in its cache."""
        assert self.request is not None
        request, settings = self.request, self.request.settings
        rows = len(request.positions) * settings.twins
        return min(rows, settings.max_rows or rows) * (request.prompt.length + settings.gen_length)

    def end(self, outcome: Decodes | Exception) -> None:
        self.outcome, self.contest, self.cache = outcome, None, None


def run_many(
    model: Model, requests: Iterable[Request | Exception], token_budget: int | None = None
) -> Iterator[Job]:
    """Each request's job, in order. An exception among `requests` is that query's outcome.

    If `requests` itself raises, the queries before that are finished first.
    """
    if token_budget is None:
        token_budget = CPU_BUDGET if torch.device(model.device).type == "cpu" else GPU_BUDGET
    check_int("token_budget", token_budget, 1)
    return _Queue(model, iter(requests), token_budget).jobs()


class _Queue:
    def __init__(self, model: Model, source: Iterator[Request | Exception], budget: int) -> None:
        self.source, self.budget, self.forward = source, budget, model.forward
        self.passes = SharedPasses(model.forward)
        self.held: deque[Job] = deque()
        self.active: list[Job] = []
        self.waiting: deque[Job] = deque()  # read, and too large for the room that is left
        self.priors: Priors = {}
        self.dry = False
        self.failure: Exception | None = None

    def jobs(self) -> Iterator[Job]:
        while self.held or not self.dry:
            with torch.no_grad():  # not across a yield, where it would reach the caller
                self._admit()
                if self.active:
                    self._one_pass()
            while self.held and self.held[0].outcome is not None:
                yield self.held.popleft()
        if self.failure is not None:
            raise self.failure

    def _admit(self) -> None:
        used = sum(job.tokens for job in self.active)
        while used < self.budget and (self.waiting or self._read()):
            job = self.waiting[0]
            if job.outcome is None:
                if self.active and used + job.tokens > self.budget:
                    return
                if not self._start(job):
                    continue
                self.active.append(job)
                used += job.tokens
            self.waiting.popleft()
            if not self.active:  # a failure with nothing before it is due at once
                return

    def _read(self) -> bool:
        if self.dry or len(self.held) >= MOST_QUERIES:
            return False
        try:
            request = next(self.source)
        except Exception as error:
            self.dry, self.failure = True, None if isinstance(error, StopIteration) else error
            return False
        self.held.append(Job(request) if isinstance(request, Request) else Job(None, request))
        self.waiting.append(self.held[-1])
        return True

    def _start(self, job: Job) -> bool:
        """If its state doesn't fit, make the next try smaller."""
        assert job.request is not None
        try:
            contest = start(job.request, self.priors)
            job.contest, job.cache = contest, new_cache(contest)
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        settings = job.request.settings
        rows = job.tokens // (job.request.prompt.length + settings.gen_length)
        if self.active:
            self.budget = max(1, sum(other.tokens for other in self.active) // 2)
        elif rows // 2 >= settings.twins:
            job.request = job.request.under(dataclasses.replace(settings, max_rows=rows // 2))
        else:
            advice = "lower gen_length or the number of examples, or drop the cache"
            job.end(NoRoom(f"out of memory for the state of a single row; {advice}"))
        return False

    def _one_pass(self) -> None:
        began, jobs, parts = time.perf_counter(), self.active, []
        for job in jobs:
            assert job.contest is not None
            assert job.contest.batch is not None
            parts.append(Part(*job.contest.batch.inputs, job.contest.batch.slots, job.cache))
        sizes, crowded = [part.input_ids.numel() for part in parts], []
        for job, logits in zip(jobs, self.passes.run(parts), strict=True):
            if isinstance(logits, NoRoom) and len(jobs) > 1:  # the others' caches may be to blame
                job.contest = job.cache = None
                crowded.append(job)
            else:
                _advance(job, logits)
        if crowded:  # they start over, with less company
            self.budget = max(1, sum(job.tokens for job in jobs) // 2)
            self.passes = SharedPasses(self.forward)
            self.waiting.extendleft(reversed(crowded))
        each = (time.perf_counter() - began) / sum(sizes)
        for job, size in zip(jobs, sizes, strict=True):
            job.seconds += each * size
        self.active = [job for job in jobs if job.contest is not None]


def _advance(job: Job, logits: torch.Tensor | Exception) -> None:
    assert job.contest is not None
    if isinstance(logits, Exception):
        job.end(logits)
        return
    try:
        job.contest.advance(logits)
        if job.contest.batch is None:
            job.end(job.contest.decodes())
    except ValueError as error:
        job.end(error.with_traceback(None))
