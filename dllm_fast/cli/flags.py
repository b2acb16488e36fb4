"""The settings of `route` as flags, made from their declarations."""

import csv
import dataclasses
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from dllm_fast.cli.options import given, listed
from dllm_fast.decoding.shapes import read_schema
from dllm_fast.extras import FUNCTION, load_if_function
from dllm_fast.prompts.wording import unescape
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import FIELDS, NAMES, SAMPLER_FIELDS, SAMPLER_NAMES, from_flat


def _cells(text: str) -> list[str]:
    return [cell.strip() for row in csv.reader([text], skipinitialspace=True) for cell in row]


def _length(text: str) -> int | str:
    """Any other word is for the settings to refuse."""
    return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else text


def _blanks(texts: list[str]) -> dict[str, int] | None:
    blanks = {}
    for text in texts:
        if (found := re.fullmatch(r"\s*(.+?)\s*=\s*(\d+)\s*", text)) is None:
            raise ValueError(f"--blank takes a name and a length, such as why=48, got {text!r:.60}")
        if found[1] in blanks:
            raise ValueError(f"--blank names {found[1]!r:.40} twice")
        blanks[found[1]] = int(found[2])
    return blanks or None


class _Spelling(NamedTuple):
    """How a setting is typed, where that isn't as its own type would be."""

    kind: Any
    parse: Callable[[Any], Any]
    note: str
    flags: tuple[str, ...] = ()  # where it is not the setting's name


_ESCAPES = r"Write \n for a newline, \t for a tab and \\ for a backslash."
_SPELLINGS = {
    "template": _Spelling(str, unescape, _ESCAPES),
    "blanks": _Spelling(list[str], _blanks, "Repeat it, as --blank why=48.", ("--blank",)),
    "separator": _Spelling(str, unescape, _ESCAPES),
    "instruction": _Spelling(str, str, "It is taken as typed, backslashes and all."),
    "stop": _Spelling(
        list[str], lambda texts: [*map(unescape, texts)] or None, f"Repeatable. {_ESCAPES}"
    ),
    "positions": _Spelling(str, lambda text: listed("--positions", text, int), "Such as 0,-1."),
    "score": _Spelling(str, str, ""),
    "order": _Spelling(
        str, lambda text: load_if_function("--order", text), f"Or your own function, as {FUNCTION}."
    ),
    "vote": _Spelling(str, str, ""),
    "choices": _Spelling(
        str, _cells, "Put commas between them, and quotes round one with a comma."
    ),
    "schema": _Spelling(Path, read_schema, "Give its file."),
    "gen_length": _Spelling(str, _length, "A task has its own."),
}
_DEFAULTS = {"seed": 0}  # a command repeats itself unless it is told otherwise
_NO_FLAG = ("sampler", "search")  # each is several flags
_SET_BY_FAST = ("share_examples", "stop_early")  # so they can be turned off too
_OF_THE_MACHINE = ("backend", "max_rows")


class _Flags:
    def arguments(self) -> dict[str, Any]:
        """The flags that were given, parsed."""
        typed = given(**vars(self))
        return given(
            **{n: _SPELLINGS[n].parse(v) if n in _SPELLINGS else v for n, v in typed.items()}
        )


def _flag(field: dataclasses.Field) -> tuple[str, Any, Any]:
    name, kind, help = field.name, field.type, field.metadata["help"]
    flag = name.replace("_", "-")
    if name in _SET_BY_FAST:
        return name, Annotated[bool | None, Option(f"--{flag}/--no-{flag}", help=help)], None
    if kind is bool:
        return name, Annotated[bool, Option(f"--{flag}", help=help)], False
    if name in _SPELLINGS:
        kind, help = _SPELLINGS[name].kind, f"{help} {_SPELLINGS[name].note}".strip()
    if field.default not in (None, ""):
        help += " [default: {}]".format(str(field.default).replace("\n", r"\n"))
    flags = _SPELLINGS[name].flags if name in _SPELLINGS else ()
    # None stands for a flag that wasn't given, so that a task's own value can stand in for it.
    return name, Annotated[kind | None, Option(*flags, help=help)], _DEFAULTS.get(name)  # type: ignore[operator]


def _group(name: str, fields: Iterable[dataclasses.Field]) -> Any:
    return dataclasses.make_dataclass(name, map(_flag, fields), bases=(_Flags,), frozen=True)


def decode_flags(*without: str) -> Any:
    """Return the group of flags for a command that takes all settings but these."""
    left_out = (*_NO_FLAG, *_OF_THE_MACHINE, *without)
    return _group(
        "DecodeOptions", (f for f in (*FIELDS, *SAMPLER_FIELDS) if f.name not in left_out)
    )


def flag_of(setting: str) -> str | None:
    """Return the flag that gives a setting of `route`, or None if there is none."""
    if setting in _SPELLINGS and _SPELLINGS[setting].flags:
        return _SPELLINGS[setting].flags[0]
    has_flag = setting != "sampler" and setting in NAMES | SAMPLER_NAMES
    return f"--{setting.replace('_', '-')}" if has_flag else None


DecodeOptions: Any = decode_flags()
MachineOptions: Any = _group("MachineOptions", (f for f in FIELDS if f.name in _OF_THE_MACHINE))


def route_options(*groups: Any) -> dict[str, Any]:
    """Arguments of `route` from groups of flags, checked before any weights are fetched."""
    options = from_flat({k: v for group in groups for k, v in group.arguments().items()})
    Options.read(**options)
    return options
