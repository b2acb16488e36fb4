"""Decides whose rows go into the next pass, by deficit round robin over tokens.

Each round gives every request the same credit, which is what the lightest of them needs for a whole
pass. So the lightest request never waits for more than its own number of tokens from each other
request. A row can't be cut, so a request with long rows saves up its credit over several rounds.
A row's tokens include those of any shared prompt that has to be prefilled for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from dllm_fast.decoding.token_pool import ScheduledRow
from dllm_fast.engine.jobs import Job, RequestGroup
from dllm_fast.engine.model_runner import tokens_of
from dllm_fast.models.forward.shared_prompts import CacheKey

_SIMILAR = 2  # a request that needs at most this many times the credit is given all that it needs


@dataclass
class _Account:
    """One request's queued rows, oldest first, each with its job and its tokens."""

    rows: dict[ScheduledRow, tuple[Job, int]] = field(default_factory=dict)
    tokens: int = 0  # in all of those rows
    peak_tokens: int = 0
    credit: int = 0
    payers: dict[CacheKey, ScheduledRow] = field(default_factory=dict)  # of each prefill


class FairQueue:
    """The rows that wait for a pass. No round gives less credit than `least_credit`.

    `prefills` gives the tokens of each shared prompt that a row needs and the cache lacks.
    """

    def __init__(
        self, least_credit: int, prefills: Callable[[ScheduledRow], dict[CacheKey, int]]
    ) -> None:
        self._least_credit, self._prefills = least_credit, prefills
        self._accounts: dict[RequestGroup, _Account] = {}  # only of requests that have rows queued

    @property
    def tokens(self) -> int:
        return sum(account.tokens for account in self._accounts.values())

    def add(self, job: Job) -> None:
        if not job.scheduled_rows:
            return
        account = self._accounts.setdefault(job.group, _Account())
        for row in job.scheduled_rows:
            tokens = tokens_of(row)
            for key, size in self._prefills(row).items():
                if account.payers.setdefault(key, row) is row:
                    tokens += size
            account.rows[row] = job, tokens
            account.tokens += tokens
        account.peak_tokens = max(account.peak_tokens, account.tokens)

    def remove(self, job: Job, row: ScheduledRow) -> None:
        """Remove a row that was launched or whose job has stopped. An idle request loses credit."""
        account = self._accounts.get(job.group)
        if account is not None and row in account.rows:
            _, tokens = account.rows.pop(row)
            account.tokens -= tokens
            account.payers = {key: x for key, x in account.payers.items() if x is not row}
            account.credit = max(0, account.credit - tokens)
            if not account.rows:
                del self._accounts[job.group]

    def next(self, per_pass: int) -> dict[ScheduledRow, Job]:
        """Return the rows that are left of this round, or else those of the next round."""
        accounts = list(self._accounts.values())
        if len(accounts) < 2:  # a lone request needs no credit
            return {row: job for account in accounts for row, (job, _) in account.rows.items()}
        while not (affordable := _affordable(accounts)):
            credit = max(self._least_credit, min(account.peak_tokens for account in accounts))
            for account in accounts:
                more = account.tokens if account.peak_tokens <= _SIMILAR * credit else credit
                # With more than one pass of credit, a request that arrives now would wait long.
                account.credit += min(more, max(per_pass, self._least_credit))
        return affordable


def _affordable(accounts: list[_Account]) -> dict[ScheduledRow, Job]:
    found = {}
    for account in accounts:
        credit = account.credit
        for row, (job, tokens) in account.rows.items():
            credit -= tokens
            if credit < 0:
                break
            found[row] = job
    return found
