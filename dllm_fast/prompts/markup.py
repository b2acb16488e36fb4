"""Renders a tokenizer's chat template, and keeps users' text out of the template's markup.

`chat_ids` encodes any conversation in its given order. `Markup` takes the template apart, so that
the turns of a regular conversation can be rearranged.
"""

import contextlib
import re
import uuid
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from dllm_fast.models.tokens import Ids, encode, special_tokens
from dllm_fast.prompts.masking import shared_end, shared_start

Json = dict[str, Any]

_STAND_IN = {"system": "\ue000", "user": "\ue001", "assistant": "\ue002"}  # private-use characters
_MESSAGE = re.compile(f"[{_STAND_IN['user']}{_STAND_IN['assistant']}]")
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_WORD = re.compile(r"[^\W\d_]+")


class ChatTemplateError(ValueError):
    """Raised when a chat template refuses a conversation, or its turns can't be rearranged."""


def _render(tokenizer: Any, turns: list[Json], tools: Sequence[Json] = (), *, ask: bool) -> str:
    """Return the template's text for these turns. With `ask`, it adds its generation prompt."""
    try:  # Qwen3's diffusion models were tuned with thinking turned off.
        return tokenizer.apply_chat_template(
            turns, tools or None, tokenize=False, add_generation_prompt=ask, enable_thinking=False
        )
    except (TemplateError, TypeError, LookupError) as error:  # a template is a program
        raise ChatTemplateError(f"the chat template refuses this conversation: {error}") from error


def _spellings(special: dict[int, str]) -> re.Pattern[str]:
    """Return a pattern that matches the spelling of any of these tokens, the longest first."""
    longest_first = sorted(special.values(), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def knows_tools(tokenizer: Any) -> bool:
    """Return whether the chat template writes out the tools that it is given."""
    name = uuid.uuid4().hex
    function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    with contextlib.suppress(ValueError):
        return name in _render(tokenizer, [{"role": "user", "content": "?"}], tools, ask=True)
    return False


def chat_ids(tokenizer: Any, turns: list[Json], tools: list[Json]) -> Ids:
    """Return the ids of a conversation, up to where the assistant's next reply begins.

    A special token's spelling in a turn or a tool stays plain text. It goes through the template in
    hexadecimal, between two copies of a random marker.
    """
    special, marker = _spellings(special_tokens(tokenizer)), uuid.uuid4().hex

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [*map(hidden, value)]
        if isinstance(value, str):
            return special.sub(lambda found: f"{marker}{found[0].encode().hex()}{marker}", value)
        return value

    ids: Ids = ()
    for i, piece in enumerate(_up_to_reply(tokenizer, hidden(turns), hidden(tools)).split(marker)):
        text = bytes.fromhex(piece).decode() if i % 2 else piece
        ids += encode(tokenizer, text, markup=i % 2 == 0)
    return ids


def _up_to_reply(tokenizer: Any, turns: list[Json], tools: list[Json]) -> str:
    """Return the template's text for these turns, up to where the next reply begins."""
    asking = _render(tokenizer, turns, tools, ask=True) if turns else ""
    if turns and asking != _render(tokenizer, turns, tools, ask=False):
        return asking
    # A template with no generation prompt shows where a reply begins only by writing a reply.
    reply = {"role": "assistant", "content": uuid.uuid4().hex}
    answered = _render(tokenizer, [*turns, reply], tools, ask=False)
    before, found, _ = answered.partition(reply["content"])
    return before if found else asking


class Markup:
    """The text that a chat template writes around each message of a regular conversation.

    The markup comes from rendering stand-ins, so users' text can't become part of it.

    Attributes:
        before_system: Precedes the instruction, if there is a system turn.
        head: Precedes the user's first message.
        reply: Lies between a user's message and the assistant's.
        joint: Lies between an assistant's message and the user's next.
        ask: Follows the user's last message, and opens the reply that is to be decoded.
        end_tag: The tag in `joint` that ends the assistant's turn, or "" if there is none.
        special: The spelling of each special token, by its id.
    """

    def __init__(self, tokenizer: Any, system: bool, shots: int) -> None:
        self._tokenizer = tokenizer
        self._first_roles = ["system"] if system else []
        self._around: dict[int, list[str]] = {}  # the text before and after a message, by its index
        self.special = special_tokens(tokenizer)
        self._special = _spellings(self.special)

        roles = [*self._first_roles, *["user", "assistant"] * max(2, shots)]
        pieces: list[str] = _MESSAGE.split(self._probe([*roles, "user"]))
        head, *between, self.ask = pieces
        replies, joints = set(between[::2]), set(between[1::2])
        if len(between) != len(roles) - system or len(replies) != 1 or len(joints) != 1:
            raise ChatTemplateError(
                "the chat template doesn't write every turn alike, so turns can't be moved"
            )
        if system and head.count(_STAND_IN["system"]) != 1:
            raise ChatTemplateError(
                "the chat template has no system turn; put the instruction in each input"
            )
        self.before_system, _, self.head = head.rpartition(_STAND_IN["system"])
        self.reply, self.joint = between[:2]
        # Unlike `_up_to_reply`, this leaves whitespace before a reply for the answer to bring.
        if self.reply.startswith(self.ask) and self.reply[len(self.ask) :].strip():
            self.ask = self.reply  # the template has no generation prompt

        # The turn ends at the joint's first tag, be that a token or, as in LLaDA-Base, mere text.
        tag = re.search(f"{self._special.pattern}|{_TAG}", self.joint)
        self.end_tag = tag[0] if tag else ""
        # This is what follows the assistant's last message.
        self._tail: str = _MESSAGE.split(self._probe(roles))[-1]
        if self._tail.endswith(self.reply):  # the template opens one more reply, asked or not
            end_of_turn = self.joint[: tag.end()] if tag else self.joint
            self._tail = self._tail[: shared_start(self._tail, end_of_turn)]

    def written(self, role: str, text: str, *, last: bool = False) -> str:
        """Return `text` as the template writes it in a message of `role`. It may be trimmed."""
        roles = [*self._first_roles, "user", "assistant", "user"]
        index = len(roles) - 1 if last else roles.index(role)
        if index not in self._around:
            self._around[index] = self._probe(roles, index, "\ue003").split("\ue003")
        before, after = self._around[index]
        whole = self._probe(roles, index, text)
        if not (whole.startswith(before) and whole[len(before) :].endswith(after)):
            raise ChatTemplateError(
                f"the chat template changes its markup for the message {text!r:.60}"
            )
        return whole[len(before) : len(whole) - len(after)]

    def margins(self) -> tuple[str, str]:
        """Return the markup that always precedes a user's text, and that follows an assistant's.

        A token can span the edge of a message, so each margin is tokenized with its turn. A margin
        reaches to a special token or else to the end of a word, which no token spans.
        """
        trail = self.joint[: shared_start(self.joint, self._tail)]
        if first := self._special.search(trail) or _WORD.search(trail):
            trail = trail[: first.end()]
        lead = self.head[len(self.head) - shared_end(self.head, self.joint[len(trail) :]) :]
        cuts = [match.start() for match in self._special.finditer(lead)]
        cuts = cuts or [match.end() for match in _WORD.finditer(lead)]
        return lead[max(cuts, default=0) :], trail

    def _probe(self, roles: Sequence[str], index: int = -1, text: str = "") -> str:
        """Render a message of each role, with `text` at `index` and a stand-in in the others."""
        turns = [
            {"role": role, "content": text if i == index else _STAND_IN[role]}
            for i, role in enumerate(roles)
        ]
        return _render(self._tokenizer, turns, ask=roles[-1] == "user")
