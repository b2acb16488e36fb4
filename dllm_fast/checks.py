"""Argument checks, whose errors name the argument, what it got and what it takes.

Each check's `name` is how the message calls the value. That is usually a setting's name, and the
error is then a `SettingError`. It may also be a phrase, such as "a token id of the prompt".
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any


class SettingError(ValueError):
    """Raised for a setting or an argument that has a bad value, or that can't go with another.

    Attributes:
        setting: The name of the setting to change, as Python spells it.

    >>> from dllm_fast import Sampler
    >>> try:
    ...     Sampler(temperature=-1)
    ... except SettingError as error:
    ...     print(error.setting)
    temperature
    """

    def __init__(self, setting: str, message: str) -> None:
        super().__init__(message)
        self.setting = setting

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.setting, str(self))


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """Turn any ValueError from the block into a `SettingError` for this setting."""
    try:
        yield
    except ValueError as error:
        raise SettingError(setting, str(error)) from None


def _bad_value(name: str, message: str) -> ValueError:
    return SettingError(name, message) if name.isidentifier() else ValueError(message)


# The ops run these checks at every call. `int` and `float` come first, since an ABC's test is slow.
def check_int(name: str, value: Any, low: int, high: int | None = None) -> None:
    whole = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    if whole and low <= value and (high is None or value <= high):
        return
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise _bad_value(name, f"{name} must be an integer {span}, got {value!r}")


def check_real(
    name: str, value: object, low: float, high: float = float("inf"), *, open_low: bool = False
) -> None:
    """Require a finite number in [low, high], or in (low, high] if `open_low`."""
    if isinstance(value, (float, int, Real)) and not isinstance(value, bool):
        number = float(value)
        if (low < number if open_low else low <= number) and number <= min(high, 1e300):
            return
    span = f"{'above' if open_low else 'at least'} {low:g}"
    if high < float("inf"):
        span += f" and at most {high:g}"
    raise _bad_value(name, f"{name} must be a finite number {span}, got {value!r}")


def check_bool(name: str, value: Any) -> None:
    """Accept 0, 1 and numpy's booleans too. Text is refused, since "no" would count as true."""
    if getattr(value, "ndim", 0) or value not in (False, True):
        raise _bad_value(name, f"{name} must be True or False, got {value!r:.80}")


def check_unicode(name: str, text: str) -> None:
    """Refuse a lone surrogate. JSON can spell half of an emoji, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _bad_value(name, f"{name} is not valid Unicode: {error}") from None


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise _bad_value(name, f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation. On a CPU torch raises a bare RuntimeError for one."""
    signs = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
