"""A tokenizer's chat template, taken apart into the markup around each turn.

The template renders stand-ins and never sees users' text, so that text can't become markup.
"""

import re
from typing import NamedTuple

from jinja2 import TemplateError

from dllm_fast.models.family import FAMILIES
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import decode, encode

_SYSTEM, _USER, _ASSISTANT = "\ue000", "\ue001", "\ue002"  # private-use characters


class ChatMarkup(NamedTuple):
    opening: tuple[int, ...]  # up to the first user's text, the instruction included
    reply: tuple[int, ...]  # from a user's text to the assistant's
    joint: tuple[int, ...]  # from an assistant's text to the next user's
    closing: tuple[int, ...]
    end_ids: tuple[int, ...]
    stop: tuple[str, ...]


def read_chat_markup(model: Model, instruction: str, shots: int) -> ChatMarkup:
    tokenizer, turns = model.tokenizer, max(2, shots + 1)
    if not tokenizer.chat_template:
        raise ValueError(
            f"chat=True needs a chat template, and {model.name or 'this model'} has none"
        )
    turn = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _ASSISTANT}]
    system = [{"role": "system", "content": _SYSTEM}] if instruction else []
    try:
        text = tokenizer.apply_chat_template(system + turn * turns, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the chat template refuses this conversation: {error}") from error

    head, *between, tail = re.split(f"[{_USER}{_ASSISTANT}]", text)
    replies, joints = set(between[::2]), set(between[1::2])
    if len(between) != 2 * turns - 1 or len(replies) != 1 or len(joints) != 1:
        raise ValueError(
            "the chat template doesn't write every turn alike, so turns can't be moved"
        )
    if instruction and head.count(_SYSTEM) != 1:
        raise ValueError("the chat template has no system turn; put the instruction in each input")

    def markup(text: str) -> tuple[int, ...]:
        return encode(tokenizer, text, markup=True)

    before, _, after = head.partition(_SYSTEM)
    opening = markup(before) + encode(tokenizer, instruction) + markup(after)
    joint, closing = markup(between[1]), markup(tail)

    # The turn ends at the joint's first special token or, if it has none, at its text.
    end_ids = tuple(token for token in joint if not decode(tokenizer, [token]))[:1]
    stop = () if end_ids or not between[1] else (between[1].rstrip() or between[1],)
    if end_ids and tail.endswith(between[0]):  # the template opens one more reply, asked or not
        closing = joint[: joint.index(end_ids[0]) + 1]

    # A masked LM's own tokens stay outermost. Dream's BOS belongs to its plain prompts only.
    if (
        FAMILIES[model.family].opens_chats
        and opening[: len(model.opening_ids)] != model.opening_ids
    ):
        opening = model.opening_ids + opening
    if closing[len(closing) - len(model.closing_ids) :] != model.closing_ids:
        closing += model.closing_ids
    return ChatMarkup(opening, markup(between[0]), joint, closing, end_ids, stop)
