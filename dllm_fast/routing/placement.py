"""`Placement`: the answer, the trace and the scores of one placement, as users get them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllm_fast.decoding.flaws import Flaw
from dllm_fast.formats.notebook import PlacementView, Token, render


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
            they include the passes that prefilled those, unless they were cached.
        trace: [steps + 1, G]: the largest probability at each position, in each step reached.
        scores: Each score that is known, by the name that `score=` takes.
        finish_reason: Why the text ended: "eos", "stop" (a stop string), "length" (it filled every
            position, so it may be cut short) or "choice". None if unfinished.
        probabilities: With `choices`, the probability of each.
        fields: With `blanks`, each one's text, up to its own end. `text` then joins them with the
            template's text between them, and `finish_reason` is "length" if any of them is full.
        parse_error: With `schema`, why there is no `parsed`: the answer ran out of masks, or it
            fails the schema. Else None.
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
    parse_error: str | None = field(default=None, repr=False)
    # For the notebook's view: each token's text, and the fixed text between blanks.
    _pieces: Iterable[str] = field(default=(), repr=False, compare=False)
    _leads: dict[int, str] = field(default_factory=dict, repr=False, compare=False)
    _cached_tokens: int = field(default=0, repr=False, compare=False)  # prefilled by another call
    _parsed: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # as in `Answer`
    _flaw: Flaw | None = field(default=None, repr=False, compare=False)
    _settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """What `fast=True` chose, as arguments that give this answer without it; else empty."""
        return dict(self._settings)

    @property
    def parsed(self) -> Any:
        """With `schema`, the valid JSON value or the model's instance. See also `parse_error`."""
        return self._parsed[0] if self._parsed else None

    @property
    def _mismatch(self) -> str | None:
        """Why the answer fails the schema, if it ended and does."""
        return self.parse_error if self._flaw == "invalid" else None

    @property
    def gen_length(self) -> int:
        """G, the answer positions that were used."""
        return len(self.unmask_step)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON."""
        names = (f.name for f in fields(self) if f.name[0] != "_" and f.name != "parse_error")
        public = {name: getattr(self, name) for name in names}
        return public | {"trace": self.trace.tolist()} | self._json()

    def _json(self) -> dict[str, Any]:
        """Return `parsed` as JSON, or `parse_error`, or with no schema neither."""
        if self.parse_error:
            return {"parse_error": self.parse_error}
        return {"parsed": json.loads(self.text)} if self._parsed else {}

    def _repr_html_(self) -> str:
        view = self._view()
        return render([view], view)

    def _view(self) -> PlacementView:
        spelled = enumerate(zip(self._pieces, self.unmask_step, strict=False))
        tokens = (Token(piece, step, self.trace[step, i]) for i, (piece, step) in spelled)
        return PlacementView(
            position=self.position,
            text=self.text,
            finished=self.finished,
            scores=self.scores,
            probabilities=self.probabilities,
            tokens=tokens,
            leads=self._leads,
        )


class _MadeWhenRead:
    """A field that may be given a function, which is called when the field is first read.

    With many examples, laying out all N+1 rows would take long, and most are never looked at.
    """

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
