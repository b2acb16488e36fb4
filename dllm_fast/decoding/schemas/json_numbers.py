"""Writes the grammar of a JSON number. llguidance turns the bounds and the step into a regex."""

import json
import math
from collections.abc import Sequence
from fractions import Fraction

from dllm_fast.decoding.schemas.reading import Json

# llguidance holds a bound as a float, and its work on `multipleOf` grows with the step's digits.
# The validator alone checks the numbers beyond these.
_SMALLEST, _LARGEST = 1e-9, 2**53
_MOST_STEP_DIGITS = 4

Bound = tuple[float, bool]  # a number, and whether it is itself excluded


def constant(number: float) -> str:
    """Return a regex of the usual spellings of a number."""
    if isinstance(number, int):
        return str(number)
    exact = Fraction(repr(abs(number)))
    places = next(n for n in range(400) if (exact * 10**n).denominator == 1)
    digits = str(exact * 10**places).zfill(places + 1)
    plain = rf"{digits}(\.0{{1,16}})?"
    if places:
        plain = rf"{digits[:-places]}\.{digits[-places:]}0{{0,16}}"
    short = repr(abs(number)).replace(".", r"\.")
    short = short.replace("e+", r"[eE]\+?").replace("e-0", "[eE]-0?")
    return f"{'-' * (number < 0)}({plain}|{short})"


def _bound(nodes: Sequence[Json], name: str, sign: int) -> Bound:
    """Return the tightest bound of one side, times `sign`, so that the highest is the tightest."""
    exclusive, bounds = f"exclusive{name.title()}", [(-math.inf, False)]
    for node in nodes:
        if name in node:
            bounds.append((sign * node[name], node.get(exclusive) is True))
        if type(node.get(exclusive)) in (int, float):
            bounds.append((sign * node[exclusive], True))
    usable = (x for x in bounds if not x[0] or _SMALLEST <= abs(x[0]) <= _LARGEST)
    return max(usable, default=(-math.inf, False))


def _step(nodes: Sequence[Json]) -> float | None:
    steps = (node["multipleOf"] for node in nodes if "multipleOf" in node)
    usable = (x for x in steps if len(repr(x).replace(".", "").lstrip("0")) <= _MOST_STEP_DIGITS)
    return next((x for x in usable if x >= 10**-_MOST_STEP_DIGITS), None)


def _is_empty(low: Bound, high: Bound, step: Fraction | None) -> bool:
    if math.isinf(low[0]) or math.isinf(high[0]):
        return False
    least, most = Fraction(str(low[0])), Fraction(str(high[0]))
    if step is None:
        return least > most or (least == most and (low[1] or high[1]))
    first = (least // step + (low[1] or least % step != 0)) * step
    return first > most or (first == most and high[1])


def number(nodes: Sequence[Json], whole: bool) -> tuple[str, str] | None:
    """Return the rule of the numbers that all of `nodes` allow, and of an exponent after them.

    Return None if there is no such number.
    """
    low, (high, open_high) = _bound(nodes, "minimum", 1), _bound(nodes, "maximum", -1)
    high, step = -high, _step(nodes)
    spacing = Fraction(str(step)) if step else None
    if whole:  # the whole multiples of 3/2 are those of 3
        spacing = Fraction(spacing.numerator if spacing else 1)
    if _is_empty(low, (high, open_high), spacing):
        return None
    schema: Json = {"type": "integer" if whole else "number"}
    if math.isfinite(low[0]):
        schema["exclusiveMinimum" if low[1] else "minimum"] = low[0]
    if math.isfinite(high):
        schema["exclusiveMaximum" if open_high else "maximum"] = high
    if step:
        schema["multipleOf"] = step
    # With bounds, llguidance allows no exponent. One may follow where it can't break a bound.
    signs = ["-"] * (low[0] <= 0 <= high) + [r"\+?"] * (high == math.inf and low[0] >= 0)
    may_follow = signs and not whole and not step and len(schema) > 1
    exponent = f"/[eE]({'|'.join(signs)})[0-9]{{1,3}}/" if may_follow else ""
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}), exponent
