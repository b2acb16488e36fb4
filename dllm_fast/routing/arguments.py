"""How the public calls take settings as keyword arguments, and what a misspelt one is told."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypedDict, TypeVar

from dllm_fast.declare import with_section
from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.routing.settings import FIELDS, NAMES, SAMPLER_NAMES, Extract
from dllm_fast.search import SearchLike

if TYPE_CHECKING:
    from dllm_fast.routing.placement import Placement

P = ParamSpec("P")
T = TypeVar("T")
Scoring: TypeAlias = "str | Callable[[Placement], float] | None"


class DecodingKeywords(TypedDict, total=False):
    """The settings that `calibrate` takes, for type checkers."""

    gen_length: Length
    steps: int | None
    template: str
    blanks: Mapping[str, int] | None
    separator: str
    instruction: str
    stop: str | Sequence[str] | None
    chat: bool | None
    schema: SchemaLike | None
    regex: str | None
    sampler: Sampler
    score: Scoring
    positions: Sequence[int] | None
    max_rows: int | None
    backend: str | None
    fast: bool


class Keywords(DecodingKeywords, total=False):
    """All settings, for type checkers. A test compares every public signature with `Settings`."""

    search: SearchLike | None
    vote: str | Extract | None
    choices: Sequence[str] | None
    weigh: str | None


def settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are settings. A public call passes its `locals()`."""
    return {name: value for name, value in arguments.items() if name in NAMES}


def check_names(call: str, given: Iterable[object], known: Collection[str]) -> None:
    """Raise a TypeError for the first name that `call` doesn't know, with the likely remedy."""
    for name in (str(name) for name in given if name not in known):
        if name in SAMPLER_NAMES and "sampler" in known:
            advice = f"; write sampler=Sampler({name}=...)"
        elif name in NAMES:
            advice = "; it is a setting of route()"
        else:
            offered = [*known, *(SAMPLER_NAMES if "sampler" in known else ())]
            nearest = difflib.get_close_matches(name, offered, 1, 0.4)
            spelled = (n if n in known else f"sampler=Sampler({n}=...)" for n in nearest)
            advice = "".join(f"; did you mean {spelling!r}?" for spelling in spelled)
        raise TypeError(f"{call} takes no {name!r}{advice}")


def takes_settings(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public call check its keywords' names. `route` also gets their help as a docstring."""
    parameters = inspect.signature(function).parameters.values()
    known = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):  # `**settings: Unpack[...]`
        known |= NAMES
    call = f"{function.__qualname__.removesuffix('.__init__')}()"

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        check_names(call, keywords, known)
        return function(*arguments, **keywords)

    if function.__name__ == "route":  # the others' docstrings point to it
        checked.__doc__ = with_section(function.__doc__, "Settings", FIELDS)
    return checked
