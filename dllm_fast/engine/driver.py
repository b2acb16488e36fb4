"""The driver: it admits jobs, runs their rows in shared passes, and hands out results.

Whoever owns the driver turns it, on one thread. `Admission` says which jobs hold rows, and `Turns`
whose rows go next. When memory runs out, the driver goes down these steps until the work fits:

1. Halve the pass, down to one row, or the arena, down to what one job needs.
2. Start that job over, alone.
3. Start it over with half as many cached rows, down to one.
4. Fail it.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from dllm_fast.checks import is_out_of_memory
from dllm_fast.decoding.pool import Entry
from dllm_fast.engine.admission import Admission
from dllm_fast.engine.budget import CPU_PASS, GPU_PASS, Budget, NoRoom
from dllm_fast.engine.jobs import Job, Program, Share, Watch, Work
from dllm_fast.engine.passes import Runner, tokens_of
from dllm_fast.engine.turns import Turns
from dllm_fast.models.forward.flat import PackedForward
from dllm_fast.models.model import Model

__all__ = ["Driver", "Job", "Program", "Watch", "Work", "complete", "stream"]

T = TypeVar("T")
MOST_QUERIES = 256  # that `stream` holds at once, with those that wait for an earlier one
_LOOK_AHEAD = 64  # waiting jobs, so that a long queue costs a pass little
_CPU_FEW, _GPU_FEW = 32, 256  # tokens: a pass of fewer is hardly quicker
_UNBOUNDED = 2**62


def is_device_lost(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)


class Driver:
    """With no `budget` it serves one request, and holds no more than that needs.

    `faults` fail the job that raised them. Anything else ends the turn, as a lost device does.
    """

    def __init__(
        self, model: Model, budget: Budget | None, faults: type[BaseException] = Exception
    ) -> None:
        self._shared, self._faults = budget is not None, faults
        on_cpu = torch.device(model.device).type == "cpu"
        self.budget = budget or Budget(_UNBOUNDED, CPU_PASS if on_cpu else GPU_PASS)
        # Alone, a forward of the user's gets all placements as one batch, while they fit.
        self._cuts = self._shared or isinstance(model.forward, PackedForward)
        self._runner, self._admission = Runner(model), Admission(self.budget)
        self._turns = Turns(_CPU_FEW if on_cpu else _GPU_FEW)
        self.waiting, self.active = self._admission.waiting, self._admission.active
        self._backlogged: dict[Share, None] = {}
        self._ended: list[Job] = []
        self.unfinished = self.passes_run = self.rows_run = 0

    def add(
        self, program: Program[T], watch: Watch | None = None, share: Share | None = None
    ) -> Job[T]:
        """As `enter`, but the program runs up to its first work at once, if it may."""
        job = self.enter(program, watch, share)
        self._begin(job.share)
        return job

    def enter(self, program: Program[T], watch: Watch | None, share: Share | None) -> Job[T]:
        """A job that begins in a later turn. With no `share`, it is a request of its own."""
        job = Job(program, watch, share or Share(only=not self._shared))
        self.unfinished += 1
        job.share.backlog.append(job)
        self._backlogged[job.share] = None
        return job

    def drop(self, job: Job, error: BaseException | None = None) -> None:
        """End `job` where it stands, and free what it holds."""
        self._stop(job)
        self._admission.dequeue(job)
        if job in job.share.backlog:
            job.share.backlog.remove(job)
        self._end(job, error)
        job.program.close()

    def drop_all(self, error: BaseException | None = None) -> None:
        backlog = [job for share in self._backlogged for job in share.backlog]
        self._backlogged.clear()
        for job in (*self.active, *self.waiting, *backlog):
            self.drop(job, error)

    def close(self) -> None:
        self.drop_all()
        self._runner.close(keep_arena=not self._shared)

    @property
    def hungry(self) -> bool:
        """Whether one more job would help to fill the next pass."""
        room = self._turns.tokens < self.budget.per_pass
        return room and not self.waiting and self._admission.held < self.budget.tokens

    def take_ended(self) -> list[Job]:
        """Those that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def admit(self) -> None:
        """In order. A request's next job joins the queue once the one before has left it."""
        for share in list(self._backlogged):
            self._begin(share)
        queue, refused = deque(self.waiting), 0
        while queue and refused < _LOOK_AHEAD:
            job = queue.popleft()
            with self._guarding(job):
                self._start(job)
            if job not in self.waiting:
                queue += self._begin(job.share)
            elif not job.share.tokens:  # nothing of its request is under way
                if not refused and not self._admission.may_be_passed(job):
                    return
                refused += 1

    def turn(self) -> None:
        """One pass, so that whoever comes next waits for no more than that."""
        began = time.perf_counter()
        with torch.no_grad():
            self.admit()
            if self._shared:
                self._runner.room = self.budget.for_primed(self._admission.held)
            owners = self._turns.next(self.budget.per_pass)
            calls = self._calls(list(owners))
            owners = {entry: owners[entry] for call in calls for entry in call}
            for call in calls:
                self._launch(call, owners)
            for entry, job in owners.items():
                self._turns.remove(job, entry)
            for job in dict.fromkeys(owners.values()):
                if job in self.active and all(entry.result for entry in job.entries):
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
            if is_device_lost(error):
                raise

    def _begin(self, share: Share) -> list[Job]:
        """Run its next program up to the first work, unless one already waits. Returns that job.

        So a request of many jobs has one place in the queue, and only a few of them take memory.
        """
        begun = []
        while share.backlog and not share.waiting:
            job = share.backlog.popleft()
            with self._guarding(job):
                self._next_work(job, first=False)
            begun += [] if job.done else [job]
        if not share.backlog:
            self._backlogged.pop(share, None)
        return begun

    def _next_work(self, job: Job, *, first: bool) -> None:
        try:
            job.work = next(job.program)
        except StopIteration as end:
            job.value = end.value
            self._end(job, None)
        else:
            self._admission.enqueue(job, first=first)

    def _end(self, job: Job, error: BaseException | None) -> None:
        job.done, job.error = True, error
        self.unfinished -= 1
        self._ended.append(job)

    def _start(self, job: Job) -> None:
        """Give it rows, if there is room for them."""
        work = job.work
        while not job.done and (rows := self._admission.room_for(job, self._runner.primed)):
            arena = self.budget.arena if self._shared and not job.rows_alone else 0
            try:
                return self._lease(job, rows, arena)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if work.cached and arena > rows * work.length and job not in self.active:
                # It was the arena that didn't fit. One that only just does leaves a pass no room.
                self.budget.lower(tokens=arena // 2)
            else:
                self._retreat(job, rows)

    def _lease(self, job: Job, rows: int, arena: int) -> None:
        """It stays in the queue if the arena's free ranges are too short."""
        work = job.work
        if job.rows_alone:
            self._runner.free()
        leases = self._runner.lease(rows, work.length, arena) if work.cached else [None] * rows
        if leases is not None:
            self._admission.admit(job, rows)
            job.leases = {lease for lease in leases if lease is not None}
            give_back = functools.partial(self._give_back, job)
            job.passes = work.passes(self._runner.pool, leases, give_back)
            job.entries = next(job.passes)
            self._turns.add(job)

    def _give_back(self, job: Job, lease: int) -> None:
        job.leases.remove(lease)
        self._runner.give_back(lease)
        self._admission.resize(job, job.rows - 1)

    def _stop(self, job: Job) -> None:
        if job in self.active:
            for lease in list(job.leases):
                self._give_back(job, lease)
            self._admission.release(job)
            for entry in job.entries:
                self._turns.remove(job, entry)
            if job.passes is not None:
                job.passes.close()
            job.passes, job.entries = None, []

    def _advance(self, job: Job) -> None:
        assert job.passes is not None
        job.entries = next(job.passes, [])
        if job.watch is not None:
            job.watch(job.work)
        if job.entries:
            self._turns.add(job)
        else:
            self._stop(job)
            self._next_work(job, first=True)

    def _calls(self, entries: list[Entry]) -> list[list[Entry]]:
        """The first calls of the forward that `entries` need, as many as make one pass."""
        per_pass = self.budget.per_pass if self._cuts or self.budget.lowered else _UNBOUNDED
        calls: list[list[Entry]] = []
        tokens = 0
        for call in self._runner.calls(entries, per_pass):
            tokens += sum(map(tokens_of, call))
            if calls and self._shared and tokens > per_pass:
                break
            calls.append(call)
        return calls

    def _launch(self, call: list[Entry], owners: dict[Entry, Job]) -> None:
        """After a failure, try each half, down to the job that is to blame.

        A forward may be run again, since it rewrites the same keys and values.
        """
        todo = [call]
        while todo:
            if not (entries := [entry for entry in todo.pop() if owners[entry] in self.active]):
                continue
            try:
                self._runner.run(entries)
            except self._faults as error:  # its traceback holds the tensors, until this block ends
                if is_device_lost(error):
                    raise
                left = [entry for entry in entries if entry.result is None]
                if is_out_of_memory(error):
                    halves = self._halve_rows(left, owners, sum(map(tokens_of, entries)))
                else:
                    halves = self._halve_jobs(left, owners, error)
                todo += reversed(halves)

    def _halve_jobs(
        self, entries: list[Entry], owners: dict[Entry, Job], error: BaseException
    ) -> list[list[Entry]]:
        jobs = list(dict.fromkeys(owners[entry] for entry in entries))
        if len(jobs) == 1:
            self.drop(jobs[0], error)
            return []
        halves = set(jobs[: len(jobs) // 2]), set(jobs[len(jobs) // 2 :])
        return [[entry for entry in entries if owners[entry] in half] for half in halves]

    def _halve_rows(
        self, entries: list[Entry], owners: dict[Entry, Job], tokens: int
    ) -> list[list[Entry]]:
        """Step 1, after a call of so many `tokens` ran out of memory."""
        if len(entries) == 1:
            self._retreat(job := owners[entries[0]], job.rows)
            return []
        self.budget.lower(per_pass=tokens)
        return [entries[: len(entries) // 2], entries[len(entries) // 2 :]]

    def _retreat(self, job: Job, rows: int) -> None:
        """The next of steps 2 to 4, for a job that didn't fit with so many `rows`."""
        work = job.work
        if job.rows_alone is None:
            job.rows_alone = _UNBOUNDED
            if self._shared and (work.cached or self._runner.capacity):
                self.budget.lower(tokens=max(self._admission.held, self._runner.capacity))
        elif work.cached and rows >= 2 * work.twins:
            job.rows_alone = rows // (2 * work.twins) * work.twins
        else:
            advice = "lower gen_length or the number of examples, or load the model quantised"
            cause = f"out of memory on a single row of {work.length:,} tokens; {advice}"
            return self.drop(job, NoRoom(cause))
        self._stop(job)
        self._admission.enqueue(job, first=True)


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
    failure, share = None, Share(only=True)
    with contextlib.closing(Driver(model, budget)) as driver:
        while held or source:
            driver.admit()
            while source and len(held) < MOST_QUERIES and driver.hungry:
                try:
                    program = next(source)
                except Exception as error:
                    source, failure = None, None if isinstance(error, StopIteration) else error
                    break
                held.append(driver.add(program, share=share))
                if held[0].done:  # a failure with nothing before it is due at once
                    break
                driver.admit()
            driver.turn()
            driver.take_ended()  # `held` has them
            while held and held[0].done:
                yield held.popleft()
    if failure is not None:
        raise failure
