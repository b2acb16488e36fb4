"""Which jobs hold rows and which wait, within a budget and each request's part of it."""

from collections import OrderedDict

from dllm_fast.engine.budget import Budget
from dllm_fast.engine.jobs import Job

_RESERVE = 16  # one part in so many of the budget is kept for the jobs that fit in it


class Admission:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._admitted = budget, 0
        # With how many jobs had been admitted when it came to the head of the queue, if it has.
        self.waiting: OrderedDict[Job, int | None] = OrderedDict()
        self.active: dict[Job, int] = {}  # with how many were admitted before it
        self._charges: dict[Job, int] = {}
        self.held = 0  # tokens: the sum of those charges

    def enqueue(self, job: Job, *, first: bool) -> None:
        if job not in self.waiting:
            job.share.waiting += 1
            self.waiting[job] = None
            self.waiting.move_to_end(job, last=not first)

    def dequeue(self, job: Job) -> None:
        if job in self.waiting:
            job.share.waiting -= 1
            del self.waiting[job]

    def room_for(self, job: Job, primed: int) -> int:
        """The rows that it may start with now, or 0. With nothing under way, any job may start.

        The model's sets have `primed` tokens, and give way down to their part of the budget.
        """
        work, share, budget = job.work, job.share, self._budget
        rows, part = work.rows(budget.per_pass), budget.tokens // 2
        if job.rows_alone is not None:
            rows = min(rows, job.rows_alone)
        if not share.only and self._charge(job, rows) > part and (share.evicts or not work.cached):
            rows = min(rows, part // work.length // work.twins * work.twins)
        rows = max(rows, work.twins)
        if not self.active:
            return rows
        if job.rows_alone or next(iter(self.active)).rows_alone:
            return 0
        if share.tokens and not share.only and share.tokens + rows * work.length > part:
            return 0
        taken = self.held + min(primed, budget.for_primed(budget.tokens))
        charge, reserve = self._charge(job, rows), budget.tokens // _RESERVE
        if charge > reserve and not share.only:
            taken += reserve
        return rows if taken + charge <= budget.tokens else 0

    def may_be_passed(self, job: Job) -> bool:
        """The head of the queue is passed only until the jobs that it found under way are over."""
        if (admitted := self.waiting[job]) is None:
            admitted = self.waiting[job] = self._admitted
        return next(iter(self.active.values()), admitted) < admitted

    def admit(self, job: Job, rows: int) -> None:
        self.dequeue(job)
        self.active[job], self._admitted = self._admitted, self._admitted + 1
        self.resize(job, rows)

    def resize(self, job: Job, rows: int) -> None:
        charge = self._charge(job, rows)
        self.held += charge - self._charges.get(job, 0)
        job.share.tokens += (rows - job.rows) * job.work.length
        self._charges[job], job.rows = charge, rows

    def release(self, job: Job) -> None:
        self.resize(job, 0)
        del self.active[job], self._charges[job]

    def _charge(self, job: Job, rows: int) -> int:
        """Exact rows keep nothing on the device between passes, so at most one pass counts."""
        work = job.work
        most = max(self._budget.per_pass, work.twins * work.length)
        return rows * work.length if work.cached else min(rows * work.length, most)
