"""What routing returns, and how the winner is chosen."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES, best, elect
from dllm_fast.routing.notebook import render
from dllm_fast.routing.settings import Settings, as_json, extractor


@dataclass(frozen=True)
class Placement:
    """The decode of one placement. It owns all that it holds.

    Attributes:
        position: How many examples stand before the query.
        text: The answer up to its first EOS or stop string, stripped. Empty if unfinished, or if
            the model has no tokenizer.
        finished: False if the search dropped or never started it.
        average_confidence: The mean of the trace (Eq. 6). None if unfinished or not scored.
        decoded_confidence: The mean confidence at unmasking (Eq. 8). None if unfinished.
        input_ids: The row, with its masks.
        tokens: All G answer positions, uncut. One that was never committed holds the mask.
        unmask_step: The step that committed each of them, or -1.
        answer_length: How many of `tokens` make up the answer. Count throughput in these.
        forward_passes: Rows that went through the model for this placement. With shared examples
            they include those that primed them, unless they were found.
        trace: [steps + 1, G]: the largest probability at each position, in each step reached.
        scores: Each score that is known, by the name that `score=` takes.
        finish_reason: Why the text ended: "eos", "stop" (a stop string), "length" (it filled every
            position, so it may be cut short) or "choice". None if unfinished.
        probabilities: With `choices`, the probability of each.
        fields: With `blanks`, each one's text, up to its own end. `text` then joins them with the
            template's text between them, and `finish_reason` is "length" if any of them is full.
    """

    position: int
    text: str
    finished: bool
    average_confidence: float | None
    decoded_confidence: float | None
    input_ids: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    unmask_step: list[int] = field(repr=False)
    answer_length: int
    forward_passes: int
    trace: NDArray[np.float32] = field(repr=False, compare=False)
    scores: dict[str, float] = field(default_factory=dict, repr=False)
    finish_reason: str | None = None
    probabilities: dict[str, float] | None = field(default=None, repr=False)
    fields: dict[str, str] = field(default_factory=dict, repr=False)
    _pieces: Iterable[str] = field(default=(), repr=False, compare=False)  # of the answer's tokens
    _leads: dict[int, str] = field(default_factory=dict, repr=False, compare=False)  # `Ending`'s
    _found: int = field(default=0, repr=False, compare=False)  # tokens, primed for somebody else
    _settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """What `fast=True` chose, as arguments that give this answer without it; else empty."""
        return dict(self._settings)

    @property
    def gen_length(self) -> int:
        """G, the answer positions that were used."""
        return len(self.unmask_step)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name[0] != "_"}
        return public | {"trace": self.trace.tolist()}

    def _repr_html_(self) -> str:
        return render([self], self)


class _MadeWhenRead:
    """A field that may be given a function. N+1 rows of N examples are too many to make unasked."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None:
            return self
        if callable(value := vars(owner)[self._name]):
            value = vars(owner)[self._name] = value()
        return value

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._name] = value


Placement.input_ids = _MadeWhenRead("input_ids")  # type: ignore[assignment]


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
            "position": self.position,
            "gen_length": self.gen_length,
            "forward_passes": self.forward_passes,
            "placements": [placement.to_dict() for placement in self.placements],
        }

    def _repr_html_(self) -> str:
        return render(self.placements, self.winner)


class Decodes(NamedTuple):
    placements: list[Placement]  # all N+1
    histories: dict[int, History]  # of the finished ones, by position


def choose(decodes: Decodes, settings: Settings) -> RouteResult:
    placements, histories = decodes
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
