"""Any chat as the token ids that the model's template gives it. Users' text stays text."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from dllm_fast.models.tokens import Ids, encode, special_tokens
from dllm_fast.prompts.markup import ChatTemplateError
from dllm_fast.serving.messages import Call, Message

Json = dict[str, Any]


def chat_ids(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Json] = ()) -> Ids:
    """Up to where the assistant's next reply begins.

    A special token's spelling in a message or a tool goes through the template under a code name.
    """
    spellings = sorted(special_tokens(tokenizer).values(), key=len, reverse=True)
    special, code = re.compile("|".join(map(re.escape, spellings)) or "(?!)"), uuid.uuid4().hex

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [*map(hidden, value)]
        if isinstance(value, str):
            return special.sub(lambda found: f"{code}{found[0].encode().hex()}{code}", value)
        return value

    try:
        text = _up_to_the_reply(tokenizer, hidden([*map(_turn, messages)]), hidden([*tools]))
    except RecursionError:
        raise ValueError("a call's arguments are nested too deeply") from None
    ids: list[int] = []
    for i, piece in enumerate(text.split(code)):
        plain = i % 2 == 1
        ids += encode(
            tokenizer, bytes.fromhex(piece).decode() if plain else piece, markup=not plain
        )
    return tuple(ids)


def knows_tools(tokenizer: Any) -> bool:
    """Whether its chat template writes out the tools that it is given."""
    name = uuid.uuid4().hex
    function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    turns, tools = [_turn(Message("user", "?"))], [{"type": "function", "function": function}]
    with contextlib.suppress(ValueError):
        return name in _render(tokenizer, turns, tools, ask=True)
    return False


def _turn(message: Message) -> Json:
    turn: Json = {"role": message.role, "content": message.text}
    if message.calls:
        turn["tool_calls"] = [*map(_call, message.calls)]
    return turn | {"tool_call_id": message.answers} if message.role == "tool" else turn


def _call(call: Call) -> Json:
    """Templates take the arguments as a value. Those of a call that was cut short stay text."""
    function = {"name": call.name, "arguments": call.arguments}
    with contextlib.suppress(ValueError):
        function["arguments"] = json.loads(call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _up_to_the_reply(tokenizer: Any, turns: list[Json], tools: list[Json]) -> str:
    """A template with no generation prompt shows where a reply begins only by writing one."""
    asking = _render(tokenizer, turns, tools, ask=True) if turns else ""
    if turns and asking != _render(tokenizer, turns, tools, ask=False):
        return asking
    reply = uuid.uuid4().hex
    answered = _render(tokenizer, [*turns, _turn(Message("assistant", reply))], tools, ask=False)
    return answered.partition(reply)[0] if reply in answered else asking


def _render(tokenizer: Any, turns: list[Json], tools: list[Json], *, ask: bool) -> str:
    try:
        return tokenizer.apply_chat_template(
            turns, tools or None, tokenize=False, add_generation_prompt=ask, enable_thinking=False
        )
    except (TemplateError, TypeError, LookupError) as error:  # a template is a program
        raise ChatTemplateError(f"the chat template refuses this conversation: {error}") from error
