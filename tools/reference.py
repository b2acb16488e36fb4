"""Print docs/api.md from the public docstrings: `make docs`. A test fails if the page is stale."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import dllm_fast
from dllm_fast import evaluation, harness, ops
from dllm_fast.integrations import diffusers

_SECTION = re.compile(r"^(\w+):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def _section(match: re.Match[str]) -> str:
    entries = [f"- `{name}`: {' '.join(text.split())}" for name, text in _ENTRY.findall(match[2])]
    return "\n".join([f"**{match[1]}**\n", *(entries or [" ".join(match[2].split())]), ""])


def _markdown(doc: str) -> str:
    text, prompt, example = inspect.cleandoc(doc).partition(">>>")
    body = _SECTION.sub(_section, text).strip()
    return f"{body}\n\n```pycon\n{prompt}{example.strip(chr(10))}\n```" if prompt else body


def _signature(name: str, value: Any) -> str:
    """Without annotations, whose spelling changes from one Python to the next."""
    signature, words = inspect.signature(value), []
    for p in signature.parameters.values():
        if p.kind is p.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = f"{type(p.default).__name__}()" if dataclasses.is_dataclass(p.default) else None
        bare = str(p.replace(annotation=p.empty))
        if p.name != "self" and not p.name.startswith("_"):
            words.append(f"{p.name}={default}" if default else bare)
    return f"{name}({', '.join(words)})"


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        doc = inspect.getdoc(member) if getattr(member, "__doc__", None) else None
        if doc and not name.startswith("_"):
            if isinstance(member, property | functools.cached_property):
                yield f"### `{kind.__name__}.{name}`\n\n{_markdown(doc)}"
            elif inspect.isroutine(member) and member.__module__.startswith("dllm_fast"):
                call = _signature(name, getattr(kind, name))
                yield f"### `{kind.__name__}.{name}`\n\n`{call}`\n\n{_markdown(doc)}"


def page() -> str:
    parts = ["# API reference", "Generated from the docstrings by `make docs`."]
    for module in (dllm_fast, ops, diffusers, evaluation, harness):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if inspect.ismodule(value := getattr(module, name)):
                continue
            parts.append(f"## `{module.__name__}.{name}`")
            if getattr(value, "_is_protocol", False):
                parts += [
                    f"`{_signature(name, value.__call__)}`",
                    _markdown(value.__call__.__doc__),
                ]
                continue
            parts += [f"`{_signature(name, value)}`", _markdown(value.__doc__)]
            parts += _members(value) if inspect.isclass(value) else ()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
