"""A tokenizer's chat template, taken apart into the markup around each message.

The markup comes from rendering stand-ins, so users' text can't become part of it.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from dllm_fast.models.tokens import special_tokens

_STAND_IN = {"system": "\ue000", "user": "\ue001", "assistant": "\ue002"}  # private-use characters
_MESSAGE = re.compile(f"[{_STAND_IN['user']}{_STAND_IN['assistant']}]")
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class ChatTemplateError(ValueError):
    """Raised when a chat template refuses a conversation, or its turns can't be rearranged."""


class Markup:
    """A conversation is `head`, a user's text, `reply`, an assistant's, `joint`, a user's, ...

    It ends on `ask` after a user's text, or on `tail` after an assistant's. With a system turn,
    `before_system` and the instruction come first.
    """

    def __init__(self, tokenizer: Any, system: bool, shots: int) -> None:
        self._tokenizer, self._start = tokenizer, ["system"] * system
        self._around: dict[int, list[str]] = {}  # the text before and after a message, by its place
        self.special = special_tokens(tokenizer)
        spellings = sorted(self.special.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

        turns = [*self._start, *["user", "assistant"] * max(2, shots)]
        pieces: list[str] = _MESSAGE.split(self._render([*turns, "user"]))
        head, *between, self.ask = pieces
        replies, joints = set(between[::2]), set(between[1::2])
        if len(between) != len(turns) - system or len(replies) != 1 or len(joints) != 1:
            raise ChatTemplateError(
                "the chat template doesn't write every turn alike, so turns can't be moved"
            )
        if system and head.count(_STAND_IN["system"]) != 1:
            raise ChatTemplateError(
                "the chat template has no system turn; put the instruction in each input"
            )
        before_system, _, head = head.rpartition(_STAND_IN["system"])
        self.before_system, self.head = before_system, head
        self.reply, self.joint = between[:2]
        if self.reply.startswith(self.ask) and self.reply[len(self.ask) :].strip():
            self.ask = self.reply  # the template has no generation prompt

        # The turn ends at the joint's first tag, be that a token or, as in LLaDA-Base, mere text.
        tag = re.search(f"{self._special.pattern}|{_TAG}", self.joint)
        self.end_tag = tag[0] if tag else ""
        self.tail = _MESSAGE.split(self._render(turns))[-1]
        if self.tail.endswith(self.reply):  # the template opens one more reply, asked or not
            self.tail = _shared_start(self.tail, self.joint[: tag.end() if tag else None])

    def written(self, role: str, text: str, *, last: bool = False) -> str:
        """`text` as the template writes it in a message of `role`: trimmed, for one."""
        roles = [*self._start, "user", "assistant", "user"]
        place = len(roles) - 1 if last else roles.index(role)
        if place not in self._around:
            self._around[place] = self._render(roles, place, "\ue003").split("\ue003")
        before, after = self._around[place]
        whole = self._render(roles, place, text)
        if not (whole.startswith(before) and whole[len(before) :].endswith(after)):
            raise ChatTemplateError(
                f"the chat template changes its markup for the message {text!r:.60}"
            )
        return whole[len(before) : len(whole) - len(after)]

    def margins(self) -> tuple[str, str]:
        """What always precedes a user's text, and what always follows an assistant's.

        A token can span the edge of a message, so each is tokenized with its turn. They reach to a
        special token or else to the end of a word, which no token spans.
        """
        trail = _shared_start(self.joint, self.tail)
        if first := self._special.search(trail) or re.search(r"[^\W\d_]+", trail):
            trail = trail[: first.end()]
        lead = _shared_start(self.head[::-1], self.joint[len(trail) :][::-1])[::-1]
        cuts = [match.start() for match in self._special.finditer(lead)]
        cuts = cuts or [match.end() for match in re.finditer(r"[^\W\d_]+", lead)]
        return lead[max(cuts, default=0) :], trail

    def _render(self, roles: Sequence[str], place: int = -1, text: str = "") -> str:
        messages = [
            {"role": role, "content": text if i == place else _STAND_IN[role]}
            for i, role in enumerate(roles)
        ]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=roles[-1] == "user",
                enable_thinking=False,  # as Qwen3's diffusion models were tuned
            )
        except TemplateError as error:
            raise ChatTemplateError(
                f"the chat template refuses this conversation: {error}"
            ) from error


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
