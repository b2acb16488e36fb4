"""Reads a chat as clients send it, and finds the query and the examples in it."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Struct

_Role = Literal["system", "developer", "user", "assistant"]
_Arguments = Any  # JSON text by the API, though clients also send an object, or nothing


class _Function(Struct):
    name: str
    arguments: _Arguments = None

    def read(self) -> dict[str, Any]:
        """Return the call with its arguments as an object, which keeps as text what isn't one."""
        arguments = self.arguments
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            while isinstance(arguments, str):  # some clients encode them twice
                arguments = msgspec.json.decode(arguments.strip() or "null")
        if not isinstance(arguments, dict):
            arguments = {"text": self.arguments} if arguments else {}
        return {"name": self.name, "arguments": arguments}


class _ToolCall(Struct):
    function: _Function
    id: str = ""

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": self.function.read()}


class Message(NamedTuple):
    """One message of a chat, whichever route it came by."""

    role: str  # system, user, assistant or tool
    text: str
    calls: Sequence[_ToolCall] = ()  # in an assistant's message
    call_id: str = ""  # in a tool's message, the id of the call that it answers

    def for_template(self) -> dict[str, Any]:
        """Return the message in the form that chat templates take."""
        turn: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.calls:
            turn["tool_calls"] = [call.for_template() for call in self.calls]
        return turn | {"tool_call_id": self.call_id} if self.role == "tool" else turn


class _Part(Struct):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    refusal: str = ""


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal for part in content)
    return content or ""


class ChatMessage(Struct):
    """An item of `messages` in `/v1/chat/completions`."""

    role: Literal[_Role, "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    # Clients send a reply back as they got it, with these empty.
    function_call: None = None
    audio: None = None

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant has tool_calls")

    def read(self) -> Message:
        role = self.role.replace("developer", "system")
        return Message(role, _text(self.content), self.tool_calls or (), self.tool_call_id or "")


class InputItem(Struct):
    """An item of `input` in `/v1/responses`."""

    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: _Role | None = None
    content: str | list[_Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: _Arguments = None
    output: str | list[_Part] | None = None

    def __post_init__(self) -> None:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a role, and stored items can't be referred to")
        if self.type == "function_call" and self.name is None:
            raise ValueError("a function_call needs a name")

    def read(self) -> Message:
        if self.type == "function_call":
            call = _ToolCall(_Function(str(self.name), self.arguments), self.call_id)
            return Message("assistant", "", [call])
        if self.type == "function_call_output":
            return Message("tool", _text(self.output), call_id=self.call_id)
        return Message(str(self.role).replace("developer", "system"), _text(self.content))


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages with each call as the model should write it, and results as the user's."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call.id: call.function.name for call in message.calls}
        if message.role == "tool":
            name = names.get(message.call_id, "the call")
            yield Message("user", f"Result of {name}: {message.text}")
        else:
            calls = (json.dumps(call.function.read(), ensure_ascii=False) for call in message.calls)
            yield Message(message.role, "\n".join(filter(None, [message.text, *calls])))


@dataclass(frozen=True)
class Conversation:
    """A chat, divided into its system message, its turns and the start of its reply."""

    system: str | None  # the opening system message
    messages: tuple[Message, ...]  # those between `system` and `prefill`, as plain text
    prefill: str | None  # a last message of the assistant's, which the reply continues
    with_tools: tuple[Message, ...]  # `messages` as they were sent, if they hold calls or results

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        """Divide the messages, after joining neighbours that have the same role."""
        sent = list(itertools.dropwhile(lambda message: message.role == "system", messages))
        joined = [
            Message(role, "\n\n".join(message.text for message in run if message.text))
            for role, run in itertools.groupby(_as_text(messages), lambda message: message.role)
        ]
        system = joined.pop(0).text if joined[0].role == "system" else None
        prefill = joined.pop().text if joined and joined[-1].role == "assistant" else None
        while sent and sent[-1].role == "assistant":
            if sent.pop().calls:
                raise ValueError("the last message calls a tool, so its result must follow")
        tools = any(message.calls or message.role == "tool" for message in sent)
        return cls(system, tuple(joined), prefill, tuple(sent) if tools else ())

    @property
    def query_index(self) -> int | None:
        """The index of the query, which is the user's last message."""
        return max((i for i, x in enumerate(self.messages) if x.role == "user"), default=None)

    @property
    def query(self) -> str:
        return "" if self.query_index is None else self.messages[self.query_index].text

    @property
    def examples(self) -> list[tuple[str, str]]:
        """Each message of the user's before the query, with the reply that follows it."""
        return [(self.messages[i].text, self.messages[i + 1].text) for i in self._example_starts]

    @property
    def other_turns(self) -> list[Message]:
        """The messages that are neither the query nor part of an example."""
        taken = {self.query_index, *self._example_starts, *(i + 1 for i in self._example_starts)}
        return [message for i, message in enumerate(self.messages) if i not in taken]

    @property
    def _example_starts(self) -> list[int]:
        roles = [message.role for message in self.messages[: self.query_index or 0]]
        return [i for i in range(len(roles)) if roles[i : i + 2] == ["user", "assistant"]]
