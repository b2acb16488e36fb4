"""The driver: it admits requests, runs their rows in shared passes, and hands out results.

A request is a program: a generator that yields each `Work` that it needs done, and returns its
result. Whoever owns the driver turns it, on one thread.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, cast

import torch

from dllm_fast.checks import is_out_of_memory
from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.engine.budget import CPU_PASS, GPU_PASS, Budget, NoRoom
from dllm_fast.engine.passes import Runner, tokens_of
from dllm_fast.models.forward.flat import PackedForward
from dllm_fast.models.model import Model

T = TypeVar("T")
MOST_QUERIES = 256  # that `stream` holds at once, with those that wait for an earlier one
_LOOK_AHEAD = 64  # waiting requests, so that a long queue costs a pass little
_UNBOUNDED = 2**62


class Work(Protocol):
    """A decode or a weighing."""

    length: int  # of its longest row
    twins: int  # rows that must share a pass
    cached: bool

    @property
    def share_done(self) -> float: ...

    def rows(self, per_pass: int) -> int:
        """The most rows that it would put in a pass, where a pass has about this many tokens."""

    def passes(
        self, pool: Pool, leases: Sequence[int | None], give_back: Callable[[int], None]
    ) -> Generator[list[Entry], None, None]:
        """From the start, with a row for each lease. Each list is launched before it resumes."""


Program = Generator[Work, None, T]
Watch = Callable[[Any], object]  # called with the work, after each of its passes


@dataclass(eq=False)
class Job(Generic[T]):
    """One program under way. Once it is `done`, it has an `error` or a `value`."""

    program: Program[T]
    watch: Watch | None = None
    done: bool = False
    value: T | None = None
    error: BaseException | None = None
    seconds: float = 0.0  # its share of the time, by its share of each pass's tokens

    work: Work = field(init=False)
    passes: Generator[list[Entry], None, None] | None = None
    entries: list[Entry] = field(default_factory=list)  # for the next pass
    leases: set[int] = field(default_factory=set)
    rows: int = 0  # that it holds
    most_rows: int = _UNBOUNDED  # lowered when they don't fit
    alone: bool = False  # it ran out of memory in company
    elders: "set[Job] | None" = None  # what was under way when it first had to wait

    @property
    def outcome(self) -> T | BaseException:
        return cast(T, self.value) if self.error is None else self.error

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


class Driver:
    """With no `budget` it serves one request, and holds no more than that needs.

    `faults` fail the request that raised them. Anything else ends the driver's turn.
    """

    def __init__(
        self, model: Model, budget: Budget | None, faults: type[BaseException] = Exception
    ) -> None:
        self._shared, self._faults = budget is not None, faults
        per_pass = CPU_PASS if torch.device(model.device).type == "cpu" else GPU_PASS
        self.budget = budget or Budget(_UNBOUNDED, per_pass)
        # Alone, a forward of the user's gets all placements as one batch, while they fit.
        self._cuts = self._shared or isinstance(model.forward, PackedForward)
        self._runner = Runner(model)
        self.waiting: deque[Job] = deque()
        self.active: dict[Job, None] = {}  # in the order of their admission
        self._ended: list[Job] = []
        self._held = 0  # tokens, in the rows of the active jobs
        self.passes_run = self.rows_run = 0

    def add(self, program: Program[T], watch: Watch | None = None) -> Job[T]:
        job = Job(program, watch)
        with self._guarding(job):
            self._next_work(job, self.waiting.append)
        return job

    def drop(self, job: Job, error: BaseException | None = None) -> None:
        """End `job` where it stands, and free what it holds."""
        self._stop(job)
        if job in self.waiting:
            self.waiting.remove(job)
        job.done, job.error = True, error
        self._ended.append(job)
        job.program.close()

    def close(self) -> None:
        for job in (*self.active, *self.waiting):
            self.drop(job)
        self._runner.close(keep_arena=not self._shared)

    @property
    def hungry(self) -> bool:
        """Whether one more request would help to fill the next pass."""
        asked = sum(tokens_of(entry) for job in self.active for entry in job.entries)
        return not self.waiting and asked < self.budget.per_pass and self._held < self.budget.tokens

    def admit(self) -> None:
        """In order. A request that doesn't fit is passed only until its elders have ended."""
        refused = 0
        for job in list(self.waiting):
            with self._guarding(job):
                if self._start(job):
                    continue
                if not refused:
                    job.elders = job.elders or set(self.active)
                    if job.elders.isdisjoint(self.active):
                        return
                if (refused := refused + 1) == _LOOK_AHEAD:
                    return

    def take_ended(self) -> list[Job]:
        """Those that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def turn(self) -> None:
        """One pass of every request that has been admitted."""
        began = time.perf_counter()
        with torch.no_grad():
            self.admit()
            owners = {entry: job for job in self.active for entry in job.entries}
            per_call = self.budget.per_pass if self._cuts or self.budget.lowered else _UNBOUNDED
            for entries in self._runner.calls(list(owners), per_call):
                self._call(entries, owners)
            for job in list(self.active):
                with self._guarding(job):
                    self._advance(job)
        self.budget.passed()
        self.passes_run += bool(owners)
        self.rows_run += sum(len(entry.lines) for entry in owners)
        sizes = list(map(tokens_of, owners))
        each = (time.perf_counter() - began) / max(1, sum(sizes))
        for job, size in zip(owners.values(), sizes, strict=True):
            job.seconds += each * size

    @contextlib.contextmanager
    def _guarding(self, job: Job) -> Iterator[None]:
        try:
            yield
        except self._faults as error:
            self.drop(job, error)

    def _next_work(self, job: Job, enqueue: Callable[[Job], None]) -> None:
        try:
            job.work = next(job.program)
            enqueue(job)
        except StopIteration as end:
            job.done, job.value = True, end.value
            self._ended.append(job)

    def _start(self, job: Job) -> bool:
        """Whether it has left the queue."""
        work = job.work
        rows = max(work.twins, min(work.rows(self.budget.per_pass), job.most_rows))
        crowded = job.alone or any(other.alone for other in list(self.active)[:1])
        if self.active and (crowded or self._held + rows * work.length > self.budget.tokens):
            return False
        capacity = self.budget.arena if self._shared and not job.alone else 0
        try:
            if job.alone:
                self._runner.free()
            leases = (
                self._runner.lease(rows, work.length, capacity) if work.cached else [None] * rows
            )
            if leases is None:
                return False
            self.waiting.remove(job)
            self.active[job] = job.elders = None  # or each would keep all earlier jobs alive
            job.rows, job.leases = rows, {lease for lease in leases if lease is not None}
            self._held += rows * work.length
            give_back = functools.partial(self._give_back, job)
            job.passes = work.passes(self._runner.pool, leases, give_back)
            job.entries = next(job.passes)
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if work.cached and capacity > rows * work.length and job not in self.active:
            # It was the arena that didn't fit, and one that only just does leaves a pass no room.
            self.budget.lower(tokens=capacity // 2)
        else:
            self._make_room(job, rows)
        return job.done or self._start(job)

    def _give_back(self, job: Job, lease: int) -> None:
        job.leases.remove(lease)
        self._runner.give_back(lease)
        job.rows -= 1
        self._held -= job.work.length

    def _stop(self, job: Job) -> None:
        if job in self.active:
            del self.active[job]
            for lease in list(job.leases):
                self._give_back(job, lease)
            self._held -= job.rows * job.work.length
            if job.passes is not None:
                job.passes.close()
            job.passes, job.entries = None, []

    def _advance(self, job: Job) -> None:
        assert job.passes is not None
        job.entries = next(job.passes, [])
        if job.watch is not None:
            job.watch(job.work)
        if not job.entries:
            self._stop(job)
            self._next_work(job, self.waiting.appendleft)

    def _call(self, entries: list[Entry], owners: dict[Entry, Job]) -> None:
        """Launch `entries`. After a failure, try each half, down to the request that is to blame.

        A forward may be run again, since it rewrites the same keys and values.
        """
        entries = [entry for entry in entries if owners[entry] in self.active]
        failure: BaseException | None = None
        try:
            if entries:
                self._runner.run(entries)
            return
        except self._faults as error:
            failure = None if is_out_of_memory(error) else error
            if isinstance(failure, torch.AcceleratorError):  # the device is lost, to everybody
                raise
        # Out here, the tensors of a call that ran out of memory are gone.
        left = [entry for entry in entries if entry.result is None]
        jobs = list(dict.fromkeys(map(owners.get, left)))
        if failure is None and len(left) > 1:
            self.budget.lower(per_pass=sum(map(tokens_of, entries)))
            halves = left[: len(left) // 2], left[len(left) // 2 :]
        elif failure is None:
            return self._make_room(owners[left[0]], owners[left[0]].rows)
        elif len(jobs) > 1:
            some = set(jobs[: len(jobs) // 2])
            halves = (
                [x for x in left if owners[x] in some],
                [x for x in left if owners[x] not in some],
            )
        else:
            return self.drop(owners[left[0]], failure)
        for half in halves:
            self._call(half, owners)

    def _make_room(self, job: Job, rows: int) -> None:
        """Not even one of its rows fitted. It starts over alone, then with fewer rows, or fails."""
        work = job.work
        if not job.alone:
            if self._shared and (work.cached or self._runner.capacity):
                self.budget.lower(tokens=max(self._held, self._runner.capacity))
        elif work.cached and rows >= 2 * work.twins:
            job.most_rows = rows // (2 * work.twins) * work.twins
        else:
            advice = "lower gen_length or the number of examples, or load the model quantised"
            cause = f"out of memory on a single row of {work.length:,} tokens; {advice}"
            return self.drop(job, NoRoom(cause))
        self._stop(job)
        job.alone = True
        if job not in self.waiting:
            self.waiting.appendleft(job)


def complete(model: Model, program: Program[T], watch: Watch | None = None) -> T:
    """Run one program on the caller's thread."""
    with contextlib.closing(Driver(model, None)) as driver:
        job = driver.add(program, watch)
        while not job.done:
            driver.turn()
    return job.result()


def stream(model: Model, programs: Iterable[Program[T]], budget: Budget) -> Iterator[Job[T]]:
    """Each program's finished job, in order, on the caller's thread.

    If `programs` itself raises, those before that are finished first.
    """
    source: Iterator[Program[T]] | None = iter(programs)
    held: deque[Job[T]] = deque()
    failure = None
    with contextlib.closing(Driver(model, budget)) as driver:
        while held or source:
            driver.admit()
            while source and len(held) < MOST_QUERIES and driver.hungry:
                try:
                    program = next(source)
                except Exception as error:
                    source, failure = None, None if isinstance(error, StopIteration) else error
                    break
                held.append(driver.add(program))
                if held[0].done:  # a failure with nothing before it is due at once
                    break
                driver.admit()
            driver.turn()
            driver.take_ended()  # `held` has them
            while held and held[0].done:
                yield held.popleft()
    if failure is not None:
        raise failure
