"""The engine's main loop: admit jobs, run their rows in shared forward passes, and finish them.

When memory runs out, the core goes down these steps until the work fits:

1. Halve the pass, down to one row, or halve the KV cache, down to what one job needs.
2. Start that job over, alone.
3. Start it over with half as many cached rows, down to one.
4. Fail it.
"""

import contextlib
import functools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from dllm_fast.checks import is_out_of_memory
from dllm_fast.decoding.token_pool import ScheduledRow
from dllm_fast.engine.budget import CPU_PASS, GPU_PASS, Budget, RowTooLarge
from dllm_fast.engine.fair_queue import FairQueue
from dllm_fast.engine.jobs import Job, Program, RequestGroup, Watch
from dllm_fast.engine.model_runner import ModelRunner, tokens_of
from dllm_fast.engine.scheduler import Scheduler
from dllm_fast.models.forward.packed_batch import PackedForward
from dllm_fast.models.model import Model

T = TypeVar("T")
Owners = dict[ScheduledRow, Job]

MOST_QUERIES = 256  # that `stream` holds at once, with those that wait for an earlier one
_LOOK_AHEAD = 64  # waiting jobs that one step tries to admit, so that a long queue costs little
_CPU_CREDIT, _GPU_CREDIT = 32, 256  # `FairQueue`'s least; a smaller pass is hardly quicker
_CPU_STARTS, _GPU_STARTS = 8, 64  # jobs that a request among others may start in one step
_LEAST_TURN = 0.005  # seconds that a request may work on the host in one step, before it pauses
_UNBOUNDED = 2**62


def is_device_lost(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)


class EngineCore:
    """Runs jobs to completion, and batches their rows into shared forward passes.

    Its owner calls `step` in a loop, on one thread.

    Args:
        model: The model that all jobs run on.
        budget: None is for a core that serves one request, and holds no more than that needs.
        faults: An exception of this type fails only the job that raised it. Any other escapes from
            `step`, as does the loss of the device.
    """

    def __init__(
        self, model: Model, budget: Budget | None, faults: type[BaseException] = Exception
    ) -> None:
        self._budgeted, self._faults = budget is not None, faults
        on_cpu = torch.device(model.device).type == "cpu"
        self.budget = budget or Budget(_UNBOUNDED, CPU_PASS if on_cpu else GPU_PASS)
        # For a lone request, a user's own forward gets all placements as one batch, while they fit.
        self._limits_passes = self._budgeted or isinstance(model.forward, PackedForward)
        self._runner = ModelRunner(model)
        self._scheduler = Scheduler(self.budget)
        self._queue = FairQueue(_CPU_CREDIT if on_cpu else _GPU_CREDIT, self._runner.prefills)
        self._most_starts = _CPU_STARTS if on_cpu else _GPU_STARTS
        self._pass_seconds = 0.0  # what the latest pass took, for each request that was in it
        self._host_seconds: defaultdict[RequestGroup, float] = defaultdict(float)  # not yet paid
        self.waiting, self.running = self._scheduler.waiting, self._scheduler.running
        self._backlogged: dict[RequestGroup, None] = {}  # an ordered set
        self._ended: list[Job] = []
        self.unfinished = self.passes_run = self.rows_run = 0

    def add(
        self, program: Program[T], watch: Watch | None = None, group: RequestGroup | None = None
    ) -> Job[T]:
        """Add a job, and at once run its program up to its first work if its group allows."""
        job = self.add_later(program, watch, group)
        self._begin(job.group)
        return job

    def add_later(
        self, program: Program[T], watch: Watch | None, group: RequestGroup | None
    ) -> Job[T]:
        """Add a job that begins in a later step. With no `group`, it is a request of its own."""
        job = Job(program, watch, group or RequestGroup(is_sole=not self._budgeted))
        self.unfinished += 1
        job.group.backlog.append(job)
        self._backlogged[job.group] = None
        return job

    def abort(self, job: Job, error: BaseException | None = None) -> None:
        """End `job` where it stands, and free what it holds."""
        self._stop(job)
        self._scheduler.dequeue(job)
        if job in job.group.backlog:
            job.group.backlog.remove(job)
        self._end(job, error)
        job.program.close()

    def abort_all(self, error: BaseException | None = None) -> None:
        backlog = [job for group in self._backlogged for job in group.backlog]
        self._backlogged.clear()
        for job in (*self.running, *self.waiting, *backlog):
            self.abort(job, error)

    def close(self) -> None:
        self.abort_all()
        self._runner.close(keep_kv_cache=not self._budgeted)

    @property
    def wants_more(self) -> bool:
        """Whether one more job would help to fill the next pass."""
        pass_has_room = self._queue.tokens < self.budget.per_pass
        budget_has_room = self._scheduler.held_tokens < self.budget.tokens
        return pass_has_room and budget_has_room and not self.waiting

    def take_ended(self) -> list[Job]:
        """Return the jobs that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def admit(self) -> None:
        """Start the waiting jobs that fit, in order.

        A request's next job joins the queue once the job before it has left the queue.
        """
        for group in list(self._backlogged):
            self._begin(group)
        queue, refused, starts = deque(self.waiting), 0, Counter[RequestGroup]()
        while queue and refused < _LOOK_AHEAD:
            job = queue.popleft()
            with self._guarding(job):
                self._start(job)
            if job not in self.waiting:
                starts[job.group] += 1
                begun = self._begin(job.group)
                if job.group.is_sole or starts[job.group] < self._most_starts:
                    queue += begun
            elif not job.group.tokens:  # none of its request's jobs is running
                if not refused and not self._scheduler.may_be_overtaken(job):
                    return
                refused += 1

    def step(self) -> None:
        """Run one pass's worth of rows, so that a new request waits for no more than that."""
        began = time.perf_counter()
        with torch.no_grad():
            for job in [job for job in self.running if not job.scheduled_rows]:
                if job.group not in self._host_seconds or self._has_time(job.group):
                    with self._guarding(job):
                        self._advance(job)
            self.admit()
            if self._budgeted:
                room = self.budget.for_shared_prompts(self._scheduler.held_tokens)
                self._runner.shared_prompt_room = room
            due = self._queue.next(self.budget.per_pass)
            # A lone request's batches don't depend on which shared prompts the model has kept.
            sizes = self._runner.sizes(due) if self._budgeted else {x: tokens_of(x) for x in due}
            batches = self._batches(sizes)
            owners = {row: due[row] for batch in batches for row in batch}
            launched = time.perf_counter()
            for batch in batches:
                self._launch(batch, owners)
            if groups := {job.group for job in owners.values()}:
                self._pass_seconds = (time.perf_counter() - launched) / len(groups)
            for row, job in owners.items():
                self._queue.remove(job, row)
            for job in dict.fromkeys(owners.values()):
                if job in self.running and all(row.output for row in job.scheduled_rows):
                    job.has_run = True
                    with self._guarding(job):
                        self._advance(job)
        self.budget.note_pass()
        self._carry_host_seconds()
        self._account(owners, sizes, time.perf_counter() - began)

    def _account(self, owners: Owners, sizes: dict[ScheduledRow, int], seconds: float) -> None:
        """Count a step's rows, and divide its time among their jobs by tokens."""
        self.passes_run += bool(owners)
        self.rows_run += sum(len(row.batch_rows) for row in owners)
        per_token = seconds / max(1, sum(sizes[row] for row in owners))
        for row, job in owners.items():
            job.seconds += per_token * sizes[row]

    @contextlib.contextmanager
    def _guarding(self, job: Job) -> Iterator[None]:
        try:
            yield
        except self._faults as error:
            self.abort(job, error)
            if is_device_lost(error):
                raise

    def _begin(self, group: RequestGroup) -> list[Job]:
        """Run the group's next program up to its first work, unless one of its jobs is waiting.

        So a request of many jobs has one place in the queue, and only a few of them take memory.
        The result holds the job that has joined the queue, if any has.
        """
        begun = []
        while group.backlog and not group.waiting:
            job = group.backlog.popleft()
            with self._guarding(job):
                self._next_work(job, first=False)
            if not job.done:
                begun.append(job)
        if not group.backlog:
            self._backlogged.pop(group, None)
        return begun

    def _next_work(self, job: Job, *, first: bool) -> None:
        """Resume the job's program. With `first`, its next work goes to the head of the queue."""
        try:
            job.work = next(job.program)
        except StopIteration as end:
            job.value = end.value
            self._end(job, None)
        else:
            self._scheduler.enqueue(job, first=first)

    def _end(self, job: Job, error: BaseException | None) -> None:
        job.done, job.error = True, error
        self.unfinished -= 1
        self._ended.append(job)

    def _start(self, job: Job) -> None:
        """Start a waiting job's work, if the budget and the memory have room for it."""
        work = job.work
        while not job.done:
            rows = self._scheduler.rows_for(job, self._runner.shared_prompt_tokens)
            if not rows:
                return
            capacity = self.budget.kv_cache if self._budgeted and not job.rows_after_oom else 0
            try:
                return self._start_with(job, rows, capacity)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if work.cached and capacity > rows * work.row_length and job not in self.running:
                # The KV cache didn't fit. One that only just fits would leave a pass no room.
                self.budget.lower(tokens=capacity // 2)
            else:
                self._preempt(job, rows)

    def _start_with(self, job: Job, rows: int, capacity: int) -> None:
        """Give the job so many rows. It keeps waiting if the KV cache has no gaps for them."""
        work, runner = job.work, self._runner
        if job.rows_after_oom:
            runner.free_memory()
        slots = (
            runner.allocate_slots(rows, work.row_length, capacity) if work.cached else [None] * rows
        )
        if slots is not None:
            self._scheduler.admit(job, rows)
            job.first_slots = {slot for slot in slots if slot is not None}
            job.passes = work.passes(runner.pool, slots, functools.partial(self._free_slots, job))
            job.scheduled_rows, job.has_run = self._next_rows(job) or [], False
            self._queue.add(job)

    def _free_slots(self, job: Job, first_slot: int) -> None:
        job.first_slots.remove(first_slot)
        self._runner.free_slots(first_slot)
        self._scheduler.resize(job, job.rows - 1)

    def _stop(self, job: Job) -> None:
        """Stop the job's current work, if it is running, and free what the work holds."""
        if job in self.running:
            for first_slot in list(job.first_slots):
                self._free_slots(job, first_slot)
            self._scheduler.release(job)
            for row in job.scheduled_rows:
                self._queue.remove(job, row)
            if job.passes is not None:
                job.passes.close()
            job.passes, job.scheduled_rows = None, []

    def _advance(self, job: Job) -> None:
        """Queue the job's next pass, or move on to its next work, unless it has to pause."""
        rows = self._next_rows(job)
        job.scheduled_rows = rows or []
        if rows == []:
            return
        if job.watch is not None and job.has_run:
            job.watch(job.work)
        if job.scheduled_rows:
            self._queue.add(job)
        else:
            self._stop(job)
            self._next_work(job, first=True)

    def _next_rows(self, job: Job) -> list[ScheduledRow] | None:
        """Return the rows of the job's next pass, no rows if it must pause, or None at its end."""
        assert job.passes is not None
        while True:
            began = time.perf_counter()
            rows = next(job.passes, None)
            self._host_seconds[job.group] += time.perf_counter() - began
            if rows != [] or not self._has_time(job.group):
                return rows

    def _has_time(self, group: RequestGroup) -> bool:
        """Return whether a request's work on the host has taken less than its share of a pass.

        This work is charged by the clock, since a grammar's cost for a byte varies a thousandfold.
        """
        return group.is_sole or self._host_seconds[group] < self._turn

    @property
    def _turn(self) -> float:
        return max(_LEAST_TURN, self._pass_seconds)

    def _carry_host_seconds(self) -> None:
        """Carry over what a request has used beyond its turn, so that it sits out the next turns.

        Some work can't pause, such as validating an answer.
        """
        owed = {group: seconds - self._turn for group, seconds in self._host_seconds.items()}
        self._host_seconds = defaultdict(float, {g: x for g, x in owed.items() if x > 0})

    def _batches(self, sizes: dict[ScheduledRow, int]) -> list[list[ScheduledRow]]:
        """Split rows into calls of the forward, and return as many as this step may run."""
        limited = self._limits_passes or self.budget.lowered
        per_pass = self.budget.per_pass if limited else _UNBOUNDED
        batches: list[list[ScheduledRow]] = []
        tokens = 0
        for batch in self._runner.split(sizes, per_pass):
            tokens += sum(sizes[row] for row in batch)
            if batches and self._budgeted and tokens > per_pass:
                break
            batches.append(batch)
        return batches

    def _launch(self, batch: list[ScheduledRow], owners: Owners) -> None:
        """Run a batch. After a failure, run each half of it, down to the job that is to blame.

        A forward may be run again, since it rewrites the same keys and values.
        """
        todo = [batch]
        while todo:
            rows = [row for row in todo.pop() if owners[row] in self.running]
            if not rows:
                continue
            try:
                self._runner.run(rows)
            except self._faults as error:  # its traceback holds the tensors, until this block ends
                if is_device_lost(error):
                    raise
                unfinished = [row for row in rows if row.output is None]
                if is_out_of_memory(error):
                    halves = self._halve_rows(unfinished, owners, sum(map(tokens_of, rows)))
                else:
                    halves = self._halve_jobs(unfinished, owners, error)
                todo += reversed(halves)

    def _halve_jobs(
        self, rows: list[ScheduledRow], owners: Owners, error: BaseException
    ) -> list[list[ScheduledRow]]:
        jobs = list(dict.fromkeys(owners[row] for row in rows))
        if len(jobs) == 1:
            self.abort(jobs[0], error)
            return []
        halves = set(jobs[: len(jobs) // 2]), set(jobs[len(jobs) // 2 :])
        return [[row for row in rows if owners[row] in half] for half in halves]

    def _halve_rows(
        self, rows: list[ScheduledRow], owners: Owners, tokens: int
    ) -> list[list[ScheduledRow]]:
        """Take step 1 of the module's list, after a batch of `tokens` ran out of memory."""
        if len(rows) == 1:
            job = owners[rows[0]]
            self._preempt(job, job.rows)
            return []
        self.budget.lower(per_pass=tokens)
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]

    def _preempt(self, job: Job, rows: int) -> None:
        """Take the next of steps 2 to 4, for a job that didn't fit with so many `rows`."""
        work, each = job.work, job.work.rows_per_placement
        if job.rows_after_oom is None:
            job.rows_after_oom = _UNBOUNDED
            if self._budgeted and (work.cached or self._runner.capacity):
                self.budget.lower(tokens=max(self._scheduler.held_tokens, self._runner.capacity))
        elif work.cached and rows >= 2 * each:
            job.rows_after_oom = rows // (2 * each) * each
        else:
            advice = "lower gen_length or the number of examples, or load the model quantised"
            cause = f"out of memory on a single row of {work.row_length:,} tokens; {advice}"
            return self.abort(job, RowTooLarge(cause))
        self._stop(job)
        self._scheduler.enqueue(job, first=True)


def complete(model: Model, program: Program[T], watch: Watch | None = None) -> T:
    """Run one program on the caller's thread, and return its result."""
    with contextlib.closing(EngineCore(model, None)) as core:
        job = core.add(program, watch)
        while not job.done:
            core.step()
    return job.result()


def stream(model: Model, programs: Iterable[Program[T]], budget: Budget) -> Iterator[Job[T]]:
    """Run programs in shared passes on the caller's thread, and yield their jobs in order.

    If `programs` itself raises, the programs that it gave before are finished first.
    """
    source: Iterator[Program[T]] | None = iter(programs)
    jobs: deque[Job[T]] = deque()
    group, failure = RequestGroup(is_sole=True), None
    with contextlib.closing(EngineCore(model, budget)) as core:
        while jobs or source:
            core.admit()
            while source and len(jobs) < MOST_QUERIES and core.wants_more:
                try:
                    program = next(source)
                except Exception as error:
                    source = None
                    failure = None if isinstance(error, StopIteration) else error
                    break
                jobs.append(core.add(program, group=group))
                if jobs[0].done:  # a failure with nothing before it is due at once
                    break
                core.admit()
            core.step()
            core.take_ended()  # `jobs` has them too
            while jobs and jobs[0].done:
                yield jobs.popleft()
    if failure is not None:
        raise failure
