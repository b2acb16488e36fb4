"""What routing returns, and how the winner is chosen."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.routing.notebook import render
from dllm_fast.routing.placement import Placement
from dllm_fast.routing.settings import Settings, as_json, extractor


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
    def _found(self) -> int:
        """Tokens of the prompt that no placement had to compute."""
        return min((p._found for p in self.placements if p.forward_passes), default=0)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        return {
            **({"settings": as_json(self.settings)} if self.settings else {}),
            "text": self.text,
            "fields": self.fields,
            **self.winner._json(),
            "position": self.position,
            "gen_length": self.gen_length,
            "forward_passes": self.forward_passes,
            "placements": [placement.to_dict() for placement in self.placements],
        }

    def _repr_html_(self) -> str:
        shown = [placement._shown() for placement in self.placements]
        return render(shown, shown[self.position])


class Decodes(NamedTuple):
    placements: list[Placement]  # all N+1
    histories: dict[int, History]  # of the finished ones, by position


def choose(decodes: Decodes, settings: Settings) -> RouteResult:
    placements, histories = decodes
    histories = {p: history for p, history in histories.items() if not history.cut_off} or histories
    if callable(score := settings.score):
        own = {position: own_score(score, placements[position]) for position in histories}
        if settings.vote is None:
            return RouteResult(best({position: -x for position, x in own.items()}), placements)
        if not all(0 <= x < math.inf for x in own.values()):
            raise ValueError("a vote adds scores up, so none may be negative or infinite")
        shortfalls = {position: 1 - x / (max(own.values()) or 1) for position, x in own.items()}
    else:
        shortfalls = {p: SCORES[score or "decoded"].shortfall(h) for p, h in histories.items()}
    if settings.vote is None:
        return RouteResult(best(shortfalls), placements)
    extract = extractor(settings.vote)
    answers = {p: extract(final_text(placements[p].text, placements[p].fields)) for p in shortfalls}
    return RouteResult(elect(shortfalls, answers), placements)


def final_text(text: str, fields: Mapping[str, str] | None) -> str:
    """What a vote reads: with blanks, the last."""
    return [text, *(fields or {}).values()][-1]


def own_score(score: Callable[[Placement], float], placement: Placement) -> float:
    value = score(placement)
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"score must return a number for each placement, got {value!r:.80}")
    return float(value)
