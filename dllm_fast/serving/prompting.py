"""A raw prompt or a chat as a `Prompt`, where it is more than a query and its examples."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from dllm_fast.checks import check_int
from dllm_fast.declare import values_of
from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import encode, encode_after, unspelled
from dllm_fast.prompts.markup import ChatTemplateError
from dllm_fast.prompts.prompt import Example, Prompt, _refuse_huge, continued, read_examples
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.options import Options
from dllm_fast.serving.messages import Conversation, Message
from dllm_fast.serving.templating import chat_ids

AS_SENT: dict[str, Any] = {"template": "{input}{output}", "separator": ""}
NO_WORDING: dict[str, Any] = AS_SENT | {"instruction": "", "chat": False}


@dataclass(frozen=True)
class Asked:
    """A query and its examples as `route` takes them. Subclasses `reword` the prompt of that."""

    model: Model
    options: Options
    query: str
    examples: Sequence[Example] = ()

    def prompt(self) -> Prompt:
        wording = values_of(self.options, Wording)
        return self.reword(Prompt.from_text(self.model, self.query, self.examples, **wording))

    def reword(self, prompt: Prompt) -> Prompt:
        return prompt

    def blank(self) -> "Asked":
        """The same with an empty query, against which choices are weighed."""
        return dataclasses.replace(self, query="")


@dataclass(frozen=True, kw_only=True)
class RawPrompt(Asked):
    """Whoever sends one has applied a template, so here a special token is the token."""

    ids: Sequence[int] | None  # in place of the query
    suffix: str

    def prompt(self) -> Prompt:
        _refuse_huge(self.model, [self.query, self.suffix], 0)
        return self.reword(Asked(self.model, self.options, "").prompt())

    def reword(self, prompt: Prompt) -> Prompt:
        tokenizer, parts = self.model.tokenizer, dict[str, Any]()
        if self.ids is None:
            ids = encode(tokenizer, self.query, markup=True)
            parts |= dict(query=ids, _spaces=unspelled(tokenizer, self.query, ids))
            if ids[: len(prompt.opening)] == prompt.opening:
                parts["opening"] = ()
        else:
            check_int("a token id of the prompt", max(self.ids, default=0), 0, len(tokenizer) - 1)
            parts |= dict(query=self.ids, opening=(), closing=())
        if self.suffix:
            parts["after"] = ids = encode_after(tokenizer, (), self.suffix, markup=True)
            if ids[len(ids) - len(prompt.closing) :] == prompt.closing:
                parts["closing"] = ()
        return dataclasses.replace(prompt, **parts)


@dataclass(frozen=True, kw_only=True)
class Chatted(Asked):
    """Its `examples` are the chat's, or the server's if it has none."""

    chat: Conversation
    in_order: bool
    tools: Sequence[dict[str, Any]] | None  # for the template, or None if it is to see only text

    def prompt(self) -> Prompt:
        texts = [message.text for message in self.chat.messages]
        _refuse_huge(self.model, [*texts, self.chat.prefill or "", self.options.instruction], 0)
        try:
            return super().prompt()
        except ChatTemplateError:
            if not self.in_order:
                raise
        # Its turns can't be moved, and here none has to be.
        bare = Prompt.from_text(self.model, self.query, stop=self.options.stop, **NO_WORDING)
        return self._prefilled(self._templated(dataclasses.replace(bare, closing=())))

    def reword(self, prompt: Prompt) -> Prompt:
        chat = self.chat
        regular = not (chat.asked is None or chat.loose or self.tools or self._with_tools)
        return self._prefilled(
            self._templated(prompt) if self.options.chat and not regular else prompt
        )

    @property
    def _with_tools(self) -> Sequence[Message]:
        """The calls and results that the template writes itself."""
        return self.chat.with_tools if self.in_order and self.tools is not None else ()

    def _prefilled(self, prompt: Prompt) -> Prompt:
        return continued(self.model, prompt, self.chat.prefill or "")

    def _templated(self, prompt: Prompt) -> Prompt:
        """With all that the template writes before the prompt's query as its opening."""
        model, ids = self.model, chat_ids(self.model.tokenizer, self._messages(), self.tools or ())
        if FAMILIES[model.family].opens_chats:
            ids = (*model.opening_ids, *ids)
        alike = map(operator.eq, reversed(ids), reversed(prompt.query))
        start = len(ids) - sum(takewhile(bool, alike))
        opening, query = ids[:start], ids[start:]
        if self.in_order:
            return dataclasses.replace(prompt, opening=opening, query=query, examples=())
        if query != prompt.query:
            raise ChatTemplateError(
                "the chat template can't put the turns that form no example first"
            )
        return dataclasses.replace(prompt, opening=opening)

    def _messages(self) -> list[Message]:
        """All of them if they stay in order, and otherwise all but the examples."""
        chat, instruction = self.chat, self.options.instruction
        messages = [Message("system", instruction)] * bool(instruction)
        if not self.in_order:
            return [*messages, *chat.loose, Message("user", self.query)]
        if self._with_tools:
            return [*messages, *self._with_tools]
        for x, y in () if chat.examples else read_examples(self.examples):
            messages += Message("user", x), Message("assistant", y)
        for i, message in enumerate(chat.messages):
            messages.append(message._replace(text=self.query) if i == chat.asked else message)
        return messages
