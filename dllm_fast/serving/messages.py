"""A chat as clients send it, and the parts that routing sees in it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from msgspec import Meta, Struct


class Message(NamedTuple):
    role: str  # system, user or assistant
    text: str


class _Part(Struct):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    refusal: str = ""


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal for part in content)
    return content or ""


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    # Clients send a reply back as they got it, with these empty.
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None

    def read(self) -> Message:
        return Message(self.role.replace("developer", "system"), _text(self.content))


class InputItem(Struct):
    """Of `/v1/responses`."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None

    def __post_init__(self) -> None:
        if self.role is None:
            raise ValueError("a message needs a role, and stored items can't be referred to")

    def read(self) -> Message:
        return Message(str(self.role).replace("developer", "system"), _text(self.content))


@dataclass(frozen=True)
class Conversation:
    system: str | None  # the text that opens it
    messages: tuple[Message, ...]  # between that and the prefill
    prefill: str | None  # a last message of the assistant's, which the reply continues

    @classmethod
    def of(cls, messages: Iterable[Message]) -> Self:
        """Neighbours of one role are joined."""
        joined = [
            Message(role, "\n\n".join(message.text for message in run if message.text))
            for role, run in itertools.groupby(messages, lambda message: message.role)
        ]
        system = joined.pop(0).text if joined[0].role == "system" else None
        prefill = joined.pop().text if joined and joined[-1].role == "assistant" else None
        return cls(system, tuple(joined), prefill)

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
