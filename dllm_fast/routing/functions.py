"""Tells whether a user's function is still the one that began some stored work."""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from dllm_fast.routing.settings import Settings


def code_digests(settings: Settings, *names: str) -> dict[str, str]:
    """Return a digest of each of the named settings that is a function, under a label for errors.

    A digest covers the function's code, the functions of its own module that it calls, and the
    numbers and texts that they read. Comments, and the place in the file, don't count.
    """
    values = vars(settings.sampler) | vars(settings)
    return {f"{name} function": _digest(values[name]) for name in names if callable(values[name])}


def _digest(function: object) -> str:
    return hashlib.sha256(repr([*_parts(function, [])]).encode()).hexdigest()[:12]


def _parts(value: Any, seen: list[Any]) -> Iterator[object]:
    """Yield what identifies `value`. The functions in `seen` have been read already."""
    if isinstance(value, int | float | str | bytes):
        yield value
    elif isinstance(value, tuple | frozenset):
        for item in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _parts(item, seen)
    elif isinstance(value, CodeType):
        yield from _parts((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, *value.keywords.items()), seen)
    elif inspect.isfunction(value):
        if value not in seen and (not seen or value.__module__ == seen[0].__module__):
            seen.append(value)
            named = inspect.getclosurevars(value)
            read = sorted(
                {**named.globals, **named.nonlocals, **(value.__kwdefaults__ or {})}.items()
            )
            yield from _parts((value.__code__, value.__defaults__, *read), seen)
    elif callable(value) and not inspect.isclass(value):  # a bound method, or an object's __call__
        method = value if inspect.ismethod(value) else value.__call__
        if inspect.ismethod(method) and method.__func__ not in seen:
            state = getattr(method.__self__, "__dict__", {})
            yield from _parts((method.__func__, *state.items()), seen)
