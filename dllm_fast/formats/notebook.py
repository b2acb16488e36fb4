"""Renders a result as HTML for a notebook.

Styles are inline and colours translucent, under the page's own text colour, so that one rendering
serves light and dark themes. Users' text is escaped, and stands in <pre>, which MathJax skips.
"""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dllm_fast.formats.tables import printable

_EARLY = (40, 130, 255)  # the colour of the tokens that were unmasked first
_LATE = (255, 150, 20)
_EXCERPT = 160  # characters of an answer in the table
_PRE = (
    "margin:0;padding:0;border:0;background:none;color:inherit;white-space:pre-wrap;"
    "overflow-wrap:anywhere;unicode-bidi:isolate"
)
_CELL = "padding:.25em .8em .25em 0;text-align:left;vertical-align:baseline"


class Token(NamedTuple):
    text: str
    step: int  # the step that unmasked the token
    confidence: float


class PlacementView(NamedTuple):
    """The text and scores of one placement, ready to render as HTML."""

    position: int
    text: str
    finished: bool
    scores: dict[str, float]
    probabilities: dict[str, float] | None
    tokens: Iterable[Token]  # the answer's tokens
    leads: dict[int, str]  # the text between blanks, by the position that it stands before


def render(placements: Sequence[PlacementView], winner: PlacementView) -> str:
    """Return HTML that shows the winner's answer above a table of all the placements."""
    scores = [name for name in ("average", "decoded") if name in winner.scores]
    columns = ["Position", *(f"{name.capitalize()} confidence" for name in scores), "Answer"]
    head = "".join(f'<th style="{_CELL}">{column}</th>' for column in columns)
    rows = "".join(_row(p, scores, p is winner and len(placements) > 1) for p in placements)
    table = (
        '<table style="border-collapse:collapse;color:inherit;table-layout:auto;margin:.8em 0 0">'
        f"<thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
    )
    answer = _tokens(winner) if winner.probabilities is None else _choices(winner.probabilities)
    return f'<div class="tex2jax_ignore mathjax_ignore">{answer}{table}</div>'


def _text(text: str) -> str:
    return html.escape(printable(text, keep="\n\t"))


def _pre(inner: str, style: str = "") -> str:
    # HTML drops a newline that opens a <pre>, so there is one to spare.
    return f'<pre style="{_PRE};{style}">\n{inner}</pre>'


def _shade(lateness: float) -> str:
    mixed = (round(a + (b - a) * lateness) for a, b in zip(_EARLY, _LATE, strict=True))
    return f"background-color:rgba({','.join(map(str, mixed))},.45)"


def _tokens(placement: PlacementView) -> str:
    """Return a placement's answer, with each token shaded by the step that unmasked it."""
    pieces = {i: piece for i, piece in enumerate(placement.tokens) if piece.text}
    while pieces and next(reversed(pieces.values())).text.isspace():  # as the answer is stripped
        pieces.popitem()
    if not pieces:
        return _pre(_text(placement.text))
    steps = [piece.step for piece in pieces.values()]
    first, last = min(steps), max(steps)

    def token(piece: Token) -> str:
        shade = _shade((piece.step - first) / max(1, last - first))
        hint = f"step {piece.step}, confidence {piece.confidence:.3f}"
        return f'<span style="{shade};border-radius:3px" title="{hint}">{_text(piece.text)}</span>'

    ramp = "".join(f'<span style="{_shade(i / 5)}">&emsp;</span>' for i in range(6))
    key = f'<div style="opacity:.8;margin-top:.4em">Unmasked at step {first} {ramp} {last}</div>'
    leads = placement.leads  # the template's text is not shaded
    shown = (
        _text(leads.get(i, "").rstrip(" ")) + (token(pieces[i]) if i in pieces else "")
        for i in sorted({*pieces, *leads})
    )
    return _pre("".join(shown), "line-height:1.6") + key


def _choices(probabilities: dict[str, float]) -> str:
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])
    return _pre("\n".join(f"{p:6.1%}  {_text(choice)}" for choice, p in ranked))


def _bar(value: float) -> str:
    return (
        f'{value:.4f}<div style="width:9em;background-color:rgba(128,128,128,.25)">'
        f'<div style="width:{value:.1%};height:4px;background-color:rgb{_EARLY}"></div></div>'
    )


def _row(placement: PlacementView, scores: Sequence[str], chosen: bool) -> str:
    cells = [f"{placement.position} (chosen)" if chosen else str(placement.position)]
    if placement.finished:
        text = placement.text
        if len(text) > _EXCERPT:
            text = text[:_EXCERPT] + "\u2026"
        cells += [
            *(_bar(placement.scores[name]) for name in scores),
            _pre(_text(text.replace("\n", "\u21b5"))),
        ]
    else:
        cells += [*[""] * len(scores), "<i>unfinished</i>"]
    style = "border-top:1px solid rgba(128,128,128,.3)"
    if chosen:
        style += ";font-weight:bold"
    inner = "".join(f'<td style="{_CELL};white-space:nowrap">{cell}</td>' for cell in cells)
    return f'<tr style="{style}">{inner}</tr>'
