"""Any chat as the token ids that the model's template gives it. Users' text stays text."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from dllm_fast.models.tokens import Ids, encode, special_tokens
from dllm_fast.serving.messages import Message


def chat_ids(tokenizer: Any, messages: Sequence[Message]) -> Ids:
    """Up to where the assistant's next reply begins.

    A special token's spelling in a message goes through the template under a code name.
    """
    spellings = sorted(special_tokens(tokenizer).values(), key=len, reverse=True)
    special, code = re.compile("|".join(map(re.escape, spellings)) or "(?!)"), uuid.uuid4().hex

    def hidden(text: str) -> str:
        return special.sub(lambda found: f"{code}{found[0].encode().hex()}{code}", text)

    turns = [{"role": message.role, "content": hidden(message.text)} for message in messages]
    pieces = _up_to_the_reply(tokenizer, turns).split(code)
    ids: list[int] = []
    for i, piece in enumerate(pieces):
        ids += encode(
            tokenizer, bytes.fromhex(piece).decode() if i % 2 else piece, markup=i % 2 == 0
        )
    return tuple(ids)


def _up_to_the_reply(tokenizer: Any, turns: list[dict[str, Any]]) -> str:
    """A template with no generation prompt shows where a reply begins only by writing one."""
    asking, reply = _render(tokenizer, turns, True), uuid.uuid4().hex
    if asking != _render(tokenizer, turns, False):
        return asking
    answered = _render(tokenizer, [*turns, {"role": "assistant", "content": reply}], False)
    return answered.partition(reply)[0] if reply in answered else asking


def _render(tokenizer: Any, turns: list[dict[str, Any]], ask: bool) -> str:
    try:
        return tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=ask, enable_thinking=False
        )
    except (TemplateError, TypeError, LookupError) as error:  # a template is a program
        raise ValueError(f"the chat template refuses this conversation: {error}") from error
