"""What routing returns, and how the winner is chosen."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from dllm_fast.decoding.flaws import least_flawed
from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.formats.notebook import render
from dllm_fast.routing.placement import Placement
from dllm_fast.routing.settings import as_json, extractor

if TYPE_CHECKING:
    from dllm_fast.routing.plan import Plan


@dataclass(frozen=True)
class RouteResult:
    """The winner's `position`, and all N+1 `placements`, indexed by position."""

    position: int
    placements: list[Placement]

    @property
    def winner(self) -> Placement:
        """The chosen placement."""
        return self.placements[self.position]

    @property
    def text(self) -> str:
        """The winner's text."""
        return self.winner.text

    @property
    def parsed(self) -> Any:
        """With `schema`, the winner's JSON value, or the model's instance."""
        return self.winner.parsed

    @property
    def parse_error(self) -> str | None:
        """With `schema`, why the winner has no `parsed`. None if it has."""
        return self.winner.parse_error

    @property
    def fields(self) -> dict[str, str]:
        """With `blanks`, the winner's text for each."""
        return self.winner.fields

    @property
    def gen_length(self) -> int:
        """The answer positions that were used, which `gen_length="auto"` finds."""
        return self.winner.gen_length

    @property
    def forward_passes(self) -> int:
        """Rows that went through the model: a pass over five placements counts five."""
        return sum(placement.forward_passes for placement in self.placements)

    @property
    def settings(self) -> dict[str, Any]:
        """What `fast=True` chose, as arguments that give this answer without it; else empty."""
        return self.winner.settings

    @property
    def _cached_tokens(self) -> int:
        """The number of the prompt's tokens that no placement had to compute."""
        return min((p._cached_tokens for p in self.placements if p.forward_passes), default=0)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        return {
            **({"settings": as_json(self.settings)} if self.settings else {}),
            "text": self.text,
            "fields": self.fields,
            **self.winner._json(),
            "finish_reason": self.winner.finish_reason,
            "position": self.position,
            "gen_length": self.gen_length,
            "forward_passes": self.forward_passes,
            "placements": [placement.to_dict() for placement in self.placements],
        }

    def _repr_html_(self) -> str:
        views = [placement._view() for placement in self.placements]
        return render(views, views[self.position])


class Decodes(NamedTuple):
    """One query's placements, before a winner has been chosen."""

    placements: list[Placement]  # all N+1
    histories: dict[int, History]  # of the finished ones, by position


def choose(decodes: Decodes, plan: "Plan") -> RouteResult:
    """Pick the winner among the finished placements, by the plan's score and its vote."""
    placements, histories = decodes
    flaws = {position: history.flaw for position, history in histories.items()}
    histories = {position: histories[position] for position in least_flawed(flaws)}
    if callable(score := plan.score):
        values = {position: own_score(score, placements[position]) for position in histories}
        if plan.vote is None:
            return RouteResult(best({position: -x for position, x in values.items()}), placements)
        if not all(0 <= x < math.inf for x in values.values()):
            raise ValueError("a vote adds scores up, so none may be negative or infinite")
        highest = max(values.values()) or 1
        shortfalls = {position: 1 - x / highest for position, x in values.items()}
    else:
        shortfalls = {p: SCORES[score or "decoded"].shortfall(h) for p, h in histories.items()}
    if plan.vote is None:
        return RouteResult(best(shortfalls), placements)
    extract = extractor(plan.vote)
    answers = {p: extract(final_text(placements[p].text, placements[p].fields)) for p in shortfalls}
    return RouteResult(elect(shortfalls, answers), placements)


def final_text(text: str, fields: Mapping[str, str] | None) -> str:
    """Return the text that a vote reads, which with blanks is the last blank's."""
    return [text, *(fields or {}).values()][-1]


def own_score(score: Callable[[Placement], float], placement: Placement) -> float:
    """Call a user's score function, and check what it returns."""
    value = score(placement)
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"score must return a number for each placement, got {value!r:.80}")
    return float(value)
