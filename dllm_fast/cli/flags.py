"""Makes a flag of each setting of `route` from its declaration, and parses those flags."""

import csv
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from dllm_fast.cli.options import SearchOptions, given, listed
from dllm_fast.decoding.sampler import SHORTCUTS
from dllm_fast.decoding.shapes import read_schema
from dllm_fast.extras import FUNCTION, load_if_function
from dllm_fast.prompts.wording import unescape
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import FIELDS, NAMES, SAMPLER_FIELDS, SAMPLER_NAMES, from_flat


def _cells(text: str) -> list[str]:
    return [cell.strip() for row in csv.reader([text], skipinitialspace=True) for cell in row]


def _length(text: str) -> int | str:
    """Parse a number of positions. Any other word is left for `Options` to accept or refuse."""
    return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else text


def _blanks(texts: list[str]) -> dict[str, int] | None:
    blanks = {}
    for text in texts:
        found = re.fullmatch(r"\s*(.+?)\s*=\s*(\d+)\s*", text)
        if found is None:
            raise ValueError(f"--blank takes a name and a length, such as why=48, got {text!r:.60}")
        if found[1] in blanks:
            raise ValueError(f"--blank names {found[1]!r:.40} twice")
        blanks[found[1]] = int(found[2])
    return blanks or None


class _Spelling(NamedTuple):
    """How a setting is typed on the command line, where that differs from its Python type."""

    kind: Any  # the type that typer reads
    parse: Callable[[Any], Any] = str
    note: str = ""  # added to the setting's help


_ESCAPES = r"Write \n for a newline, \t for a tab and \\ for a backslash."
_OWN_FUNCTION = f"Or your own function, as {FUNCTION}."
_SPELLINGS = {
    "template": _Spelling(str, unescape, _ESCAPES),
    "blanks": _Spelling(list[str], _blanks, "Repeat it, as --blank why=48."),
    "separator": _Spelling(str, unescape, _ESCAPES),
    "instruction": _Spelling(str, note="It is taken as typed, backslashes and all."),
    "stop": _Spelling(
        list[str], lambda texts: [*map(unescape, texts)] or None, f"Repeatable. {_ESCAPES}"
    ),
    "positions": _Spelling(str, lambda text: listed("--positions", text, int), "Such as 0,-1."),
    "score": _Spelling(str),
    "order": _Spelling(str, lambda text: load_if_function("--order", text), _OWN_FUNCTION),
    "vote": _Spelling(str),
    "choices": _Spelling(
        str, _cells, "Put commas between them, and quotes round one with a comma."
    ),
    "schema": _Spelling(Path, read_schema, "Give its file."),
    "gen_length": _Spelling(str, _length, "A task has its own."),
}
_DEFAULTS = {"seed": 0}  # by default, the same command gives the same answer


def flag_of(setting: str) -> str | None:
    """Return the flag that gives a setting of `route`, or None if there is none."""
    if setting == "sampler" or setting not in NAMES | SAMPLER_NAMES:
        return None
    return "--blank" if setting == "blanks" else f"--{setting.replace('_', '-')}"


def _flag(field: dataclasses.Field) -> tuple[str, Any, Any]:
    """Return the name, the annotation and the default of a setting's flag."""
    name, kind, help = field.name, field.type, field.metadata["help"]
    flag = str(flag_of(name))
    # `fast` or the model may switch these on, so they have a --no- flag.
    if kind == bool | None or (kind is bool and name in SHORTCUTS):
        return name, Annotated[bool | None, Option(f"{flag}/--no-{flag[2:]}", help=help)], None
    if kind is bool:
        return name, Annotated[bool, Option(flag, help=help)], False
    if name in _SPELLINGS:
        kind, help = _SPELLINGS[name].kind, f"{help} {_SPELLINGS[name].note}".strip()
    if field.default not in (None, ""):
        help += " [default: {}]".format(str(field.default).replace("\n", r"\n"))
    # None stands for a flag that wasn't given, so that a task's own value can stand in for it.
    return name, Annotated[kind | None, Option(flag, help=help)], _DEFAULTS.get(name)  # type: ignore[operator]


def decode_flags(*without: str) -> Any:
    """Return a dataclass with a flag for each setting of `route` but those named in `without`."""
    left_out = ("sampler", "search", *without)  # each of these two is several flags
    flags = [_flag(field) for field in (*FIELDS, *SAMPLER_FIELDS) if field.name not in left_out]
    return dataclasses.make_dataclass("DecodeOptions", flags, frozen=True)


DecodeOptions: Any = decode_flags()
MACHINE_SETTINGS = ("backend", "max_rows")  # they change no answer, and a run doesn't store them
MachineOptions: Any = decode_flags(*(NAMES | SAMPLER_NAMES).difference(MACHINE_SETTINGS))


def route_arguments(flags: Any, search: SearchOptions | None = None) -> dict[str, Any]:
    """Return the keyword arguments of `route` that a group from `decode_flags` and `search` give.

    They are checked here, before any weights are fetched.
    """
    typed = given(**vars(flags))
    parsed = {n: _SPELLINGS[n].parse(x) if n in _SPELLINGS else x for n, x in typed.items()}
    arguments = from_flat(given(**parsed) | (search.arguments() if search else {}))
    Options.read(**arguments)
    return arguments
