"""Decides whose rows go into the next pass, by deficit round robin over tokens.

Each round gives every request the same credit, which is what the lightest of them needs for a whole
pass. A request that needs about that much is light, and any other is heavy. A row can't be cut, so
a heavy request saves up its credit over several rounds. A row's tokens include those of any shared
prompt that has to be prefilled for it.

The heavy requests also share one allowance, of twice the light requests' credit. So however many
they are, a light request takes about three times as long as it would with only its like.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dllm_fast.decoding.token_pool import ScheduledRow
from dllm_fast.engine.jobs import Job, RequestGroup
from dllm_fast.engine.model_runner import tokens_of
from dllm_fast.models.forward.shared_prompts import CacheKey

_SIMILAR = 2  # a request that needs at most this many times the credit is given all that it needs
_HEAVY_SHARE = 2  # all heavy requests' tokens in a round, for each token of the light ones' credit


@dataclass
class _Account:
    """One request's queued rows, oldest first, each with its job and its tokens."""

    rows: dict[ScheduledRow, tuple[Job, int]] = field(default_factory=dict)
    tokens: int = 0  # in all of those rows
    peak_tokens: int = 0
    credit: int = 0
    is_heavy: bool = False  # when rows were last chosen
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
        self._allowance = 0  # the tokens that the heavy requests may still take together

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
            if account.is_heavy:
                self._allowance = max(0, self._allowance - tokens)
            if not account.rows:
                del self._accounts[job.group]

    def next(self, per_pass: int) -> dict[ScheduledRow, Job]:
        """Return the rows that are left of this round, or else those of the next round."""
        accounts = list(self._accounts.values())
        if len(accounts) < 2:  # a lone request needs no credit
            return {row: job for account in accounts for row, (job, _) in account.rows.items()}
        credit = max(self._least_credit, min(account.peak_tokens for account in accounts))
        # With more than one pass of credit, a request that arrives now would wait long.
        most = max(per_pass, self._least_credit)
        for account in accounts:
            account.is_heavy = account.peak_tokens > _SIMILAR * credit
        light, heavy = ([x for x in accounts if x.is_heavy == kind] for kind in (False, True))
        share = _HEAVY_SHARE * len(light) * min(credit, most)
        # What they left unused is kept only as far as their longest row needs it.
        longest = max((tokens for x in heavy for _, tokens in x.rows.values()), default=0)
        self._allowance = min(self._allowance, longest + share if heavy else 0)
        while True:
            due = list(_affordable(heavy))
            rows = {row: job for row, job, _ in _affordable(light)}
            if rows := rows | dict(_within(due, self._allowance)):
                return rows
            for account in light:
                account.credit += min(account.tokens, most)
            for account in () if due else heavy:  # their round lasts until all have had their turn
                account.credit += min(credit, most)
            self._allowance += share


def _affordable(accounts: list[_Account]) -> Iterator[tuple[ScheduledRow, Job, int]]:
    """Yield the rows that each account has credit for, with their jobs and tokens."""
    for account in accounts:
        credit = account.credit
        for row, (job, tokens) in account.rows.items():
            credit -= tokens
            if credit < 0:
                break
            yield row, job, tokens


def _within(
    rows: list[tuple[ScheduledRow, Job, int]], allowance: int
) -> Iterator[tuple[ScheduledRow, Job]]:
    """Yield the first rows, as far as `allowance` covers their tokens."""
    for row, job, tokens in rows:
        allowance -= tokens
        if allowance < 0:
            return
        yield row, job
