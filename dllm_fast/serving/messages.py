"""A chat as clients send it, and the parts that routing sees in it."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from msgspec import Struct

_Role = Literal["system", "developer", "user", "assistant"]


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str
    calls: tuple[Call, ...] = ()  # an assistant's
    answers: str = ""  # a tool's: the id of its call


def call_opening(name: str) -> str:
    """A call is written as this, its arguments and a closing brace."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


class _Part(Struct):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    api_error: str = ""


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.api_error for part in content)
    return content or ""


class _Called(Struct):
    name: str
    arguments: str = "{}"


class _ToolCall(Struct):
    function: _Called
    id: str = ""


class ChatMessage(Struct):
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
        calls = (Call(x.id, x.function.name, x.function.arguments) for x in self.tool_calls or ())
        role = self.role.replace("developer", "system")
        return Message(role, _text(self.content), tuple(calls), self.tool_call_id or "")


class InputItem(Struct):
    """Of `/v1/responses`."""

    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: _Role | None = None
    content: str | list[_Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | list[_Part] | None = None

    def __post_init__(self) -> None:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a role, and stored items can't be referred to")
        if self.type == "function_call" and self.name is None:
            raise ValueError("a function_call needs a name")

    def read(self) -> Message:
        if self.type == "function_call":
            return Message("assistant", "", (Call(self.call_id, str(self.name), self.arguments),))
        if self.type == "function_call_output":
            return Message("tool", _text(self.output), answers=self.call_id)
        return Message(str(self.role).replace("developer", "system"), _text(self.content))


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """A call as the model is to write one, and its result as a message of the user's."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        if message.role == "tool":
            yield Message(
                "user", f"Result of {names.get(message.answers, 'the call')}: {message.text}"
            )
        else:
            calls = (f"{call_opening(call.name)}{call.arguments}}}" for call in message.calls)
            yield Message(message.role, "\n".join(filter(None, [message.text, *calls])))


@dataclass(frozen=True)
class Conversation:
    system: str | None  # the text that opens it
    messages: tuple[Message, ...]  # between that and the prefill, as plain text
    prefill: str | None  # a last message of the assistant's, which the reply continues
    with_tools: tuple[Message, ...]  # `messages` as they were sent, if they hold calls or results

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        """Neighbours of one role are joined."""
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
    def ends_with_a_result(self) -> bool:
        return bool(self.with_tools) and self.with_tools[-1].role == "tool"

    @property
    def asked(self) -> int | None:
        """The place of the query: the user's last message."""
        places = (i for i, message in enumerate(self.messages) if message.role == "user")
        return max(places, default=None)

    @property
    def query(self) -> str:
        return "" if (asked := self.asked) is None else self.messages[asked].text

    @property
    def examples(self) -> list[tuple[str, str]]:
        """Each message of the user's before the query, with the reply that follows it."""
        return [(self.messages[i].text, self.messages[i + 1].text) for i in self._answered]

    @property
    def loose(self) -> list[Message]:
        """What is neither the query nor part of an example."""
        taken = {self.asked, *self._answered, *(i + 1 for i in self._answered)}
        return [message for i, message in enumerate(self.messages) if i not in taken]

    @property
    def _answered(self) -> list[int]:
        roles = [message.role for message in self.messages[: self.asked or 0]]
        return [i for i in range(len(roles)) if roles[i : i + 2] == ["user", "assistant"]]
