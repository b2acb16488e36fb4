"""Writes the grammar of JSON numbers.

Bounds become regexes over the digits. llguidance has such regexes too, but for fractions they are
wrong at the edges: they let 0 through an exclusive minimum of 0, and bar 2.0 from [2, 2].
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from dllm_fast.decoding.schemas.json_strings import Terminals
from dllm_fast.decoding.schemas.merging import Merged

# The validator alone checks the bounds and the steps beyond these.
_SMALLEST, _LARGEST = 1e-20, 1e20
_MOST_MULTIPLES = 1000  # of a step within 1, or of 1 within a step

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_MANTISSA = f"[1-9]{_FRACTION}"
_Notation = Callable[[Fraction], tuple[str, str]]


class _Bound(NamedTuple):
    """A lower bound. An upper bound is held as the lower bound of the negated number."""

    number: Fraction
    is_exclusive: bool

    def first_multiple(self, step: Fraction) -> Fraction:
        return (self.number // step + (self.is_exclusive or self.number % step != 0)) * step


def _digits(number: Fraction) -> tuple[str, str]:
    """Return the digits before and after the point, without a sign or trailing zeros."""
    decimal = Decimal(abs(number.numerator)) / number.denominator
    whole, _, fraction = f"{decimal:f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(number: Fraction) -> str:
    """Return a regex of the plain spellings of a magnitude."""
    whole, fraction = _digits(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _above(number: Fraction) -> str:
    """Return a regex of the greater magnitudes. One has more digits, or first differs upward."""
    whole, fraction = _digits(number)
    forms = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for i, digit in enumerate(map(int, whole)):
        rest = f"[0-9]{{{len(whole) - i - 1}}}{_FRACTION}"
        forms += [f"{whole[:i]}[{digit + 1}-9]{rest}"] * (digit < 9)
    for i, digit in enumerate(map(int, fraction)):
        forms += [rf"{whole}\.{fraction[:i]}[{digit + 1}-9][0-9]*"] * (digit < 9)
    return "|".join(forms)


def _plainly(number: Fraction) -> tuple[str, str]:
    """Return regexes of the greater magnitudes and of the equal ones, with no exponent."""
    return _above(number), _equal(number)


def _scientifically(number: Fraction) -> tuple[str, str]:
    """Return the same two regexes for magnitudes that have one digit before the point, as 5e-05."""
    if not number:
        return f"{_MANTISSA}[eE][-+]?[0-9]+", "0e0"

    def power(n: int) -> str:
        return f"-0*{-n}" if n < 0 else rf"\+?0*{n}" if n else "[-+]?0+"

    exponent = (Decimal(abs(number.numerator)) / number.denominator).adjusted()
    above, equal = _plainly(abs(number) / Fraction(10) ** exponent)
    greater = [*map(power, range(exponent + 1, 30)), r"\+?0*([3-9][0-9]|[1-9][0-9]{2})"]
    own = f"[eE]{power(exponent)}"
    return f"({above}){own}|{_MANTISSA}[eE]({'|'.join(greater)})", f"({equal}){own}"


def constant(number: float, is_real: bool) -> str:
    """Return a regex of the usual spellings of a number. If it `is_real`, 1 may be 1.0 too."""
    if isinstance(number, int):
        return str(number) + r"(\.0+)?" * is_real
    short = repr(abs(number)).replace(".", r"\.")
    short = short.replace("e+", r"[eE]\+?").replace("e-0", "[eE]-0?")
    return f"{'-' * (number < 0)}({_equal(Fraction(repr(number)))}|{short})"


def _bound(merged: Merged, name: str, sign: int) -> _Bound | None:
    """Return the tightest "minimum", or with a `sign` of -1 the tightest "maximum"."""
    exclusive, bounds = f"exclusive{name.title()}", []
    for node in merged.nodes:
        if name in node:
            bounds.append((node[name], node.get(exclusive) is True))  # as in draft 4
        if type(node.get(exclusive)) in (int, float):
            bounds.append((node[exclusive], True))
    usable = ((x, is_open) for x, is_open in bounds if not x or _SMALLEST <= abs(x) <= _LARGEST)
    return max((_Bound(sign * Fraction(str(x)), is_open) for x, is_open in usable), default=None)


def _within(
    terminals: Terminals, bound: _Bound, notation: _Notation, own_sign: str, other_sign: str
) -> str:
    """Return the terminal of the numbers that meet a bound, whose positive side has `own_sign`."""
    above, equal = notation(bound.number)
    if bound.number > 0 or (bound.number == 0 and bound.is_exclusive):
        magnitudes = above if bound.is_exclusive else f"{above}|{equal}"
        return terminals.name(f"/{own_sign}({magnitudes})/")
    if bound.number == 0:
        return terminals.name(f"/{own_sign}({above})|{equal}/")
    beyond = f"{above}|{equal}" if bound.is_exclusive else above
    return "~" + terminals.name(f"/{other_sign}({beyond})/")


def _fractions(step: Fraction | None) -> str:
    """Return a regex of what may follow the whole part of a multiple of `step`."""
    if step is None or step.denominator > _MOST_MULTIPLES:
        return _FRACTION
    each = (_digits(Fraction(i, step.denominator))[1] or "0" for i in range(step.denominator))
    return rf"(\.({'|'.join(each)})0*)?"


def _whole_multiples(step: int, low: _Bound | None, high: _Bound | None) -> str:
    """Return llguidance's own rule, since only that can count modulo a step."""
    schema = {"type": "integer", "multipleOf": step, "x-guidance": {"whitespace_flexible": False}}
    for name, sign, bound in (("minimum", 1, low), ("maximum", -1, high)):
        if bound and abs(edge := bound.first_multiple(Fraction(step))) < 2**53:
            schema[name] = sign * int(edge)
    return f"%json {json.dumps(schema)}"


def number(terminals: Terminals, merged: Merged) -> str | None:
    """Return the expression of the numbers that `merged` allows, or None if there are none."""
    low, high = _bound(merged, "minimum", 1), _bound(merged, "maximum", -1)
    is_whole = "number" not in merged.types
    step = next((Fraction(str(x)) for x in merged.values("multipleOf")), None)
    if is_whole:  # the whole multiples of 3/2 are those of 3
        step = Fraction(step.numerator if step else 1)
    if low and high:
        first = _Bound(low.first_multiple(step), False) if step else low
        room = -high.number - first.number
        if room < 0 or (room == 0 and (first.is_exclusive or high.is_exclusive)):
            return None
    if step and step.denominator == 1 and 1 < step <= _MOST_MULTIPLES:
        return f"({_whole_multiples(int(step), low, high)})" + r" /\.0+/?" * (not is_whole)

    def bounded(spellings: str, notation: _Notation) -> str:
        conditions = [terminals.name(f"/-?{spellings}/")]
        conditions += [_within(terminals, low, notation, "", "-")] if low else []
        conditions += [_within(terminals, high, notation, "-", "")] if high else []
        return terminals.name(" & ".join(conditions))

    digits = bounded(f"{_WHOLE}{'' if is_whole else _fractions(step)}", _plainly)
    # If an exponent were barred, 1e-3 would end as 1. So one may follow wherever the number may be
    # that small or that large, and the validator checks the result.
    least, most = low.number if low else -math.inf, -high.number if high else math.inf
    signs = ["-"] * (least < 1 and most > -1) + [r"\+?"] * (max(most, -least) >= 1000)
    if is_whole or not signs or (step and step.denominator <= _MOST_MULTIPLES):
        return digits
    exponent = f"[eE]({'|'.join(signs)})[0-9]{{1,3}}"
    plain = f"{digits} /({exponent})?/"
    if not (low or high):
        return terminals.name(plain)
    # The digits of 5e-05 are outside of (0, 1], though its value is inside.
    return terminals.name(f"{plain} | {bounded(_MANTISSA + exponent, _scientifically)}")
