"""Runs a search on finished decodes, with no model."""

import bisect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dllm_fast.decoding.flaws import Flaw, penalty
from dllm_fast.decoding.scores import SCORES, best
from dllm_fast.search.base import Search

if TYPE_CHECKING:
    from dllm_fast.decoding.history import History

Histories = Mapping[int, "History"]  # of one query's placements, by position


class Outcome(NamedTuple):
    position: int
    passes: int


class Replay:
    """A `Scoreboard` of one query's finished decodes. Any number of searches can `run` on it."""

    def __init__(self, histories: Histories, score: str) -> None:
        rule, self._histories = SCORES[score], histories
        self.curves = {p: rule.curve(history) for p, history in histories.items()}
        self._penalty = {p: penalty(h.flaw) for p, h in histories.items()}
        self.finals = {p: rule.shortfall(h) + self._penalty[p] for p, h in histories.items()}
        self.room = len(histories)
        self.positions: Sequence[int] = sorted(histories)
        self.total = histories[self.positions[0]].total
        self.ends = {p: [0, *history.pass_ends] for p, history in histories.items()}
        self.passes = dict.fromkeys(histories, 0)

    def progress(self, position: int) -> int:
        return self.ends[position][self.passes[position]]

    def finished(self, position: int) -> bool:
        return self.progress(position) == self.total

    def shortfall(self, position: int, upto: int | None = None) -> float:
        if upto is not None:
            return self.curves[position].at(upto)
        added = self._penalty[position] if self.finished(position) else 0
        return self.curves[position].at(self.progress(position)) + added

    def flaw(self, position: int) -> Flaw | None:
        return self._histories[position].flaw

    def leap(self, positions: Sequence[int], progress: int) -> None:
        for p in positions:
            self.passes[p] = bisect.bisect_left(self.ends[p], progress, self.passes[p])

    def keep(self, positions: Sequence[int]) -> None:
        """Do nothing, since a replay has no memory to free."""

    def run(self, search: Search) -> Outcome:
        self.passes = dict.fromkeys(self.positions, 0)
        for positions in search.rounds(self):
            for position in positions:
                self.passes[position] += 1
        finished = {p: final for p, final in self.finals.items() if self.finished(p)}
        return Outcome(best(finished), sum(self.passes.values()))
