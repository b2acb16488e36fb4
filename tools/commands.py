"""Print docs/commands.md from the commands' own help: `make docs`. A test fails if it is stale.

A flag that several commands share with the same help is described once, under the first of them.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from dllm_fast.cli import app


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("|", "\\|").replace("*", "\\*").replace("<", "\\<")


def _section(name: str, command: Any, seen: set[tuple[str, str]]) -> Iterator[str]:
    context = typer.Context(command, info_name=f"dllm-fast {name}")
    yield f"## `dllm-fast {name}`"
    yield f"`dllm-fast {name} {' '.join(command.collect_usage_pieces(context))}`"
    yield inspect.cleandoc(command.help)
    records = [record for x in command.params if (record := x.get_help_record(context))]
    rows = [
        f"| `{flag.replace('|', ' or ')}` | {_escaped(' '.join(text.split()))} |"
        for flag, text in records
        if (flag, text) not in seen
    ]
    if rows:
        yield "\n".join(["| Flag | Meaning |", "|---|---|", *rows])
    if shared := [f"`{record[0].split()[0]}`" for record in records if record in seen]:
        yield f"It also takes these flags, which are described above: {', '.join(shared)}."
    seen.update(records)


def page() -> str:
    parts = ["# Commands", "Generated from each command's `--help` by `make docs`."]
    seen: set[tuple[str, str]] = set()
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        parts += _section(name, command, seen)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
