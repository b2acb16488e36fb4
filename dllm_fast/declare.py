"""How a setting is declared: once, as a dataclass field that carries its own help.

Docstrings, the command's flags, the server's fields, lm-eval's arguments and stored files are all
made from these fields.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any, TypeVar

from dllm_fast.checks import check_bool

T = TypeVar("T")


def setting(default: Any, help: str, *, in_python: str = "", stored: bool = True) -> Any:
    """Declare a setting.

    Args:
        default: Its value when it isn't given.
        help: What it means, for docstrings and `--help`.
        in_python: More help, on values that only Python can give.
        stored: False keeps it out of runs. That suits a setting that can't change an answer.
    """
    metadata = {"help": help, "in_python": in_python, "stored": stored}
    return dataclasses.field(default=default, metadata=metadata)


def settings_of(kind: Any) -> list[dataclasses.Field]:
    """Return the fields of a dataclass that were declared with `setting`."""
    return [field for field in dataclasses.fields(kind) if field.metadata]


def values_of(instance: Any, kind: Any) -> dict[str, Any]:
    """Return the values that `instance` has for the settings of the dataclass `kind`."""
    return {field.name: getattr(instance, field.name) for field in settings_of(kind)}


def check_switches(instance: Any) -> None:
    """Check every setting of `instance` that is declared as a bool."""
    for field in settings_of(instance):
        if field.type is bool:
            check_bool(field.name, getattr(instance, field.name))


def with_section(doc: str | None, title: str, fields: Iterable[dataclasses.Field]) -> str:
    """Return the docstring `doc` with a section that lists `fields`, placed before its example."""
    text, prompt, example = inspect.cleandoc(doc or "").partition(">>>")
    entries = (
        textwrap.fill(
            f"{field.name}: {field.metadata['help']} {field.metadata['in_python']}",
            96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for field in fields
    )
    return "\n".join([text.rstrip(), "", f"{title}:", *entries, "", prompt + example])


def documented(kind: type[T]) -> type[T]:
    """List a dataclass's settings in its docstring."""
    kind.__doc__ = with_section(kind.__doc__, "Attributes", settings_of(kind))
    return kind


def function_name(function: Any) -> str:
    """Return what a stored file keeps of a function. The brackets tell it from a built-in name."""
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def is_function(stored: object) -> bool:
    return isinstance(stored, str) and stored.endswith("()")
