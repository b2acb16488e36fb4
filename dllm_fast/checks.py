"""Argument checks whose errors name the argument, what it got and what it takes."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_int(name: str, value: Any, low: int, high: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if whole and low <= value and (high is None or value <= high):
        return
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise ValueError(f"{name} must be an integer {span}, got {value!r}")


def check_real(
    name: str, value: object, low: float, high: float = float("inf"), *, open_low: bool = False
) -> None:
    """A finite number in [low, high], or in (low, high] if `open_low`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if (low < number if open_low else low <= number) and number <= min(high, 1e300):
            return
    span = f"{'above' if open_low else 'at least'} {low:g}"
    if high < float("inf"):
        span += f" and at most {high:g}"
    raise ValueError(f"{name} must be a finite number {span}, got {value!r}")


def check_bool(name: str, value: Any) -> None:
    """0 and 1 will do, and numpy's booleans. Text won't, since "no" is true."""
    if getattr(value, "ndim", 0) or value not in (False, True):
        raise ValueError(f"{name} must be True or False, got {value!r:.80}")


def check_unicode(name: str, text: str) -> None:
    """JSON can spell half of an emoji, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a bare RuntimeError."""
    signs = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
