"""Rows that hold a chat's `messages`: the user's is the input, and the assistant's the output."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dllm_fast.formats.rows import Record, Unusable, fold_key

_ROLES = {"input": "user", "output": "assistant"}


def with_turns(records: Iterable[Record], keys: Sequence[str]) -> Iterator[Record]:
    """`records`, with those of `keys` that they lack taken from their messages."""
    wanted, warned = [key for key in map(fold_key, keys) if key in _ROLES], False
    for record in records:
        messages = record.fields.get("messages")
        lacking = [key for key in wanted if key not in record.fields]
        if lacking and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
            if not warned and any(m.get("role") not in _ROLES.values() for m in messages):
                warned = True
                warnings.warn(
                    f"{record.where}: only the user's and the assistant's messages are read; "
                    "give a system message as the instruction",
                    stacklevel=1,
                )
            turns = {key: _turn(messages, _ROLES[key]) for key in lacking}
            record = Record(record.fields | turns, record.where)
        yield record


def _turn(messages: list[dict[str, Any]], role: str) -> Any:
    contents = [message.get("content") for message in messages if message.get("role") == role]
    if len(contents) != 1:
        return Unusable(f"needs one {role} turn in 'messages', and there are {len(contents)}")
    (content,) = contents
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    return content
