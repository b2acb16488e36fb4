"""Whose rows go into the next pass: deficit round robin, over tokens.

Each round gives every request the same credit, which is what the lightest of them needs for a whole
pass. So that one never waits for more than its own tokens of each other request. A row can't be
cut, so a request with long rows saves up over several rounds.
"""

from dataclasses import dataclass, field

from dllm_fast.decoding.pool import Entry
from dllm_fast.engine.jobs import Job, Share
from dllm_fast.engine.passes import tokens_of

_LIKE = 2  # a request that needs at most this many times the credit is given all that it needs


@dataclass
class _Account:
    due: dict[Entry, tuple[Job, int]] = field(default_factory=dict)  # with its tokens, oldest first
    tokens: int = 0  # in all of those
    most: int = 0  # that `tokens` has been
    credit: int = 0


class Turns:
    """The entries that wait for a pass. No round gives less credit than `least`."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._accounts: dict[Share, _Account] = {}  # of the requests that have something due

    @property
    def tokens(self) -> int:
        return sum(account.tokens for account in self._accounts.values())

    def add(self, job: Job) -> None:
        account = self._accounts.setdefault(job.share, _Account())
        for entry in job.entries:
            account.due[entry] = job, (tokens := tokens_of(entry))
            account.tokens += tokens
        account.most = max(account.most, account.tokens)

    def remove(self, job: Job, entry: Entry) -> None:
        """It was launched, or its job has stopped. Credit is not saved beyond what is due."""
        account = self._accounts.get(job.share)
        if account is not None and entry in account.due:
            _, tokens = account.due.pop(entry)
            account.tokens -= tokens
            account.credit = max(0, account.credit - tokens)
            if not account.due:
                del self._accounts[job.share]

    def next(self, per_pass: int) -> dict[Entry, Job]:
        """What is left of this round, or else the next one. A lone request needs no credit."""
        accounts = list(self._accounts.values())
        if len(accounts) < 2:
            return {entry: job for own in accounts for entry, (job, _) in own.due.items()}
        while not (affordable := _affordable(accounts)):
            credit = max(self._least, min(account.most for account in accounts))
            for account in accounts:
                more = account.tokens if account.most <= _LIKE * credit else credit
                # No more than a pass, or one who comes during the round would wait long.
                account.credit += min(more, max(per_pass, self._least))
        return affordable


def _affordable(accounts: list[_Account]) -> dict[Entry, Job]:
    found = {}
    for account in accounts:
        left = account.credit
        for entry, (job, tokens) in account.due.items():
            if (left := left - tokens) < 0:
                break
            found[entry] = job
    return found
