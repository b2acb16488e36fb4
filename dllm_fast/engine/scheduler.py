"""Admission control: which jobs run and which wait, within the token budget."""

from collections import OrderedDict

from dllm_fast.engine.budget import Budget
from dllm_fast.engine.jobs import Job

_RESERVE = 16  # one part in this many of the budget is kept for the jobs that fit in that part


class Scheduler:
    """Keeps the waiting and the running jobs, and charges each running job to the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._admissions = 0  # how many jobs have ever been admitted
        # Each job's value is `_admissions` when it reached the head of the queue, if it has.
        self.waiting: OrderedDict[Job, int | None] = OrderedDict()
        self.running: dict[Job, int] = {}  # each job's value is `_admissions` when it was admitted
        self._charges: dict[Job, int] = {}
        self.held_tokens = 0  # the sum of those charges

    def enqueue(self, job: Job, *, first: bool) -> None:
        if job not in self.waiting:
            job.group.waiting += 1
            self.waiting[job] = None
            self.waiting.move_to_end(job, last=not first)

    def dequeue(self, job: Job) -> None:
        if job in self.waiting:
            job.group.waiting -= 1
            del self.waiting[job]

    def rows_for(self, job: Job, shared_prompt_tokens: int) -> int:
        """Return how many rows the job may start with now, or 0 if it must wait.

        When nothing runs, any job may start. Shared prompts count against the budget only up to
        their guaranteed part of it, since the rest of them can be evicted.
        """
        work, group, budget = job.work, job.group, self._budget
        each, half = work.rows_per_placement, budget.tokens // 2
        rows = work.rows_wanted(budget.per_pass)
        if job.rows_after_oom is not None:
            rows = min(rows, job.rows_after_oom)
        may_shrink = not group.is_sole and (group.evicts or not work.cached)
        if may_shrink and self._charge(job, rows) > half:
            rows = min(rows, half // work.row_length // each * each)
        rows = max(rows, each)

        if not self.running:
            return rows
        if job.rows_after_oom or next(iter(self.running)).rows_after_oom:
            return 0
        if group.tokens and not group.is_sole and group.tokens + rows * work.row_length > half:
            return 0
        guaranteed = budget.for_shared_prompts(budget.tokens)
        taken = self.held_tokens + min(shared_prompt_tokens, guaranteed)
        charge, reserve = self._charge(job, rows), budget.tokens // _RESERVE
        if charge > reserve and not group.is_sole:
            taken += reserve
        return rows if taken + charge <= budget.tokens else 0

    def may_be_overtaken(self, job: Job) -> bool:
        """Return whether smaller jobs may start before this one, which heads the queue.

        They may only until the jobs that were running when it reached the head have ended.
        """
        if (admissions := self.waiting[job]) is None:
            admissions = self.waiting[job] = self._admissions
        oldest_running = next(iter(self.running.values()), admissions)
        return oldest_running < admissions

    def admit(self, job: Job, rows: int) -> None:
        self.dequeue(job)
        self.running[job] = self._admissions
        self._admissions += 1
        self.resize(job, rows)

    def resize(self, job: Job, rows: int) -> None:
        charge = self._charge(job, rows)
        self.held_tokens += charge - self._charges.get(job, 0)
        job.group.tokens += (rows - job.rows) * job.work.row_length
        self._charges[job], job.rows = charge, rows

    def release(self, job: Job) -> None:
        self.resize(job, 0)
        del self.running[job], self._charges[job]

    def _charge(self, job: Job, rows: int) -> int:
        """Return the tokens that these rows cost. Exact rows cost at most one pass's worth."""
        work = job.work
        tokens = rows * work.row_length
        one_pass = max(self._budget.per_pass, work.rows_per_placement * work.row_length)
        return tokens if work.cached else min(tokens, one_pass)
