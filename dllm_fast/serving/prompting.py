"""A raw prompt or a chat as a `Request`, where it is more than a query and its examples."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from dllm_fast.checks import check_int
from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import encode, encode_after
from dllm_fast.prompts.prompt import Example, Prompt, PromptTooLong, answer_lead, read_examples
from dllm_fast.routing.request import Request
from dllm_fast.routing.settings import Settings
from dllm_fast.serving.messages import Conversation, Message
from dllm_fast.serving.refusal import Refusal
from dllm_fast.serving.templating import chat_ids

AS_SENT: dict[str, Any] = {"template": "{input}{output}", "separator": ""}
NO_WORDING: dict[str, Any] = AS_SENT | {"instruction": "", "chat": False}
_MOST_CHARACTERS_A_TOKEN = 100


def continuation(
    model: Model, text: str | list[int], suffix: str, settings: Settings, longest: int
) -> Request:
    """Whoever sends a raw prompt has applied a template, so here a special token is the token."""
    tokenizer, parts = model.tokenizer, dict[str, Any]()
    if settings.choices and (suffix or not isinstance(text, str)):
        raise Refusal("choices need the prompt as text, with no suffix", "choices")
    _refuse_huge(model, len(text) + len(suffix))
    if isinstance(text, str):
        parts["query"] = ids = encode(tokenizer, text, markup=True)
        if ids[: len(model.opening_ids)] == tuple(model.opening_ids):
            parts["opening"] = ()
    else:
        check_int("a token id of the prompt", max(text, default=0), 0, len(tokenizer) - 1)
        parts |= dict(query=text, opening=(), closing=())
    if suffix:
        parts["after"] = ids = encode_after(tokenizer, (), suffix, markup=True)
        if model.closing_ids and ids[-len(model.closing_ids) :] == tuple(model.closing_ids):
            parts["closing"] = ()
    # Choices are tokenized as they follow the text.
    request = Request.of(model, str(text) if settings.choices else "", (), settings, longest)
    return dataclasses.replace(request, prompt=dataclasses.replace(request.prompt, **parts))


def chat_request(
    model: Model,
    chat: Conversation,
    examples: Sequence[Example],
    settings: Settings,
    longest: int,
    *,
    in_order: bool,
) -> Request:
    """`examples` are the chat's, or the server's if it has none."""
    loose = chat.loose
    _refuse_huge(model, sum(len(message.text) for message in chat.messages), chat.prefill)
    if not settings.chat:  # there is no markup for a turn, so loose ones join the instruction
        texts = [settings.instruction, *(message.text for message in loose)]
        settings = dataclasses.replace(settings, instruction="\n\n".join(filter(None, texts)))
    templated = settings.chat and (bool(loose) or chat.asked is None)
    try:
        request = Request.of(model, chat.query, examples, settings, longest)
    except ValueError as error:
        if not (in_order and str(error).startswith("the chat template")):
            raise
        # Its turns can't be moved, and here none has to be.
        bare = dataclasses.replace(settings, **NO_WORDING)
        request, templated = Request.of(model, chat.query, (), bare, longest), True
        request = _reworded(request, chat, lambda x, _: dataclasses.replace(x, closing=()))

    def template(prompt: Prompt, query: str) -> Prompt:
        messages = [Message("system", settings.instruction)] * bool(settings.instruction)
        if not in_order:
            return _opened(model, prompt, [*messages, *loose, Message("user", query)], in_order)
        for x, y in () if chat.examples else read_examples(examples):
            messages += Message("user", x), Message("assistant", y)
        for i, message in enumerate(chat.messages):
            messages.append(message._replace(text=query) if i == chat.asked else message)
        return _opened(model, prompt, messages, in_order)

    def prefill(prompt: Prompt, query: str) -> Prompt:
        pairs, tokenizer = read_examples(examples, settings.template), model.tokenizer
        lead = "" if settings.chat else answer_lead(tokenizer, settings.template, pairs, query)
        begun = encode_after(tokenizer, prompt.query, f"{lead}{chat.prefill}")
        return dataclasses.replace(prompt, query=(*prompt.query, *begun))

    request = _reworded(request, chat, template) if templated else request
    return _reworded(request, chat, prefill) if chat.prefill else request


def _reworded(
    request: Request, chat: Conversation, reword: Callable[[Prompt, str], Prompt]
) -> Request:
    """Choices are also weighed under an empty query, whose prompt must change alike."""
    choices = request.choices
    if choices is not None:
        choices = dataclasses.replace(choices, blank=reword(choices.blank, ""))
    return dataclasses.replace(request, prompt=reword(request.prompt, chat.query), choices=choices)


def _opened(model: Model, prompt: Prompt, messages: list[Message], in_order: bool) -> Prompt:
    """With all of `messages` that comes before the prompt's query as its opening."""
    ids = chat_ids(model.tokenizer, messages)
    if FAMILIES[model.family].opens_chats:
        ids = (*model.opening_ids, *ids)
    start = len(ids) - len(os.path.commonprefix([ids[::-1], tuple(prompt.query)[::-1]]))  # noqa: RUF071
    if in_order:
        return dataclasses.replace(prompt, opening=ids[:start], query=ids[start:], examples=())
    if ids[start:] != prompt.query:
        raise ValueError("the chat template can't put the turns that form no example first")
    return dataclasses.replace(prompt, opening=ids[:start])


def _refuse_huge(model: Model, characters: int, more: str | None = None) -> None:
    """Without tokenizing it."""
    characters += len(more or "")
    if model.max_length and characters > _MOST_CHARACTERS_A_TOKEN * model.max_length:
        raise PromptTooLong(
            f"a prompt of {characters:,} characters exceeds the model's {model.max_length:,} tokens"
        )
