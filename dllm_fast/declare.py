"""How a setting is declared: once, as a dataclass field that carries its own help.

Docstrings, the command's flags, lm-eval's arguments and stored files all read these fields.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def setting(default: Any, help: str, *, stored: bool = True) -> Any:
    """A field. `stored=False` keeps one that can't change an answer out of runs."""
    return dataclasses.field(default=default, metadata={"help": help, "stored": stored})


def values_of(instance: Any, kind: Any) -> dict[str, Any]:
    """The fields that `instance` inherits from the dataclass `kind`."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(kind)}


def with_section(doc: str | None, title: str, fields: Iterable[dataclasses.Field]) -> str:
    """`doc`, with a section that lists `fields` before its example."""
    text, prompt, example = inspect.cleandoc(doc or "").partition(">>>")
    entries = (
        textwrap.fill(
            f"{field.name}: {field.metadata['help']}",
            96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for field in fields
    )
    return "\n".join([text.rstrip(), "", f"{title}:", *entries, "", prompt + example])


def documented(kind: type[T]) -> type[T]:
    """List a dataclass's settings in its docstring."""
    kind.__doc__ = with_section(kind.__doc__, "Attributes", dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind


def function_name(function: Any) -> str:
    """All that a stored file keeps of a function. The brackets tell it from a name of ours."""
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def is_function(stored: object) -> bool:
    return isinstance(stored, str) and stored.endswith("()")
