"""Tokenizes a request's raw prompt or chat, which may be more than a query and its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dllm_fast.checks import check_int
from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import encode, encode_after, unspelled
from dllm_fast.prompts.markup import ChatTemplateError, chat_ids
from dllm_fast.prompts.masking import shared_end
from dllm_fast.prompts.prompt import Example, Prompt, begin_answer, read_examples
from dllm_fast.prompts.room import refuse_huge
from dllm_fast.routing.options import Options
from dllm_fast.routing.query import TokenizedQuery, tokenize
from dllm_fast.serving.messages import Conversation, Message

AS_SENT: dict[str, Any] = {"template": "{input}{output}", "separator": ""}
NO_WORDING: dict[str, Any] = AS_SENT | {"instruction": "", "chat": False}


@dataclass(frozen=True)
class PromptBuilder:
    """Tokenizes a query and its examples as `route` does. Subclasses then adjust the prompt."""

    model: Model
    options: Options
    query: str
    examples: Sequence[Example] = ()

    def build(self) -> TokenizedQuery:
        query = tokenize(self.model, self.query, self.examples, self.options)
        if query.choices is None:
            return query._replace(prompt=self._adjust(query.prompt))
        # Choices are weighed against the same request with an empty query.
        choices = query.choices.adjusted(self._adjust, replace(self, query="")._adjust)
        return TokenizedQuery(choices.prompt, choices)

    def _adjust(self, prompt: Prompt) -> Prompt:
        return prompt


@dataclass(frozen=True, kw_only=True)
class RawBuilder(PromptBuilder):
    """Builds a prompt that is continued as it was sent.

    The client has applied any template itself, so a special token's spelling becomes the token.
    """

    ids: Sequence[int] | None  # given in place of the query's text
    suffix: str

    def build(self) -> TokenizedQuery:
        if self.options.choices is not None:  # their ids depend on the text before them
            return super().build()
        refuse_huge(self.model, {"shorten the prompt": [self.query, self.suffix]})
        return TokenizedQuery(self._adjust(tokenize(self.model, "", (), self.options).prompt))

    def _adjust(self, prompt: Prompt) -> Prompt:
        """Put in the text or ids and the suffix. Tokens such as BOS are not added a second time."""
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
        return replace(prompt, **parts)


@dataclass(frozen=True, kw_only=True)
class ChatBuilder(PromptBuilder):
    """Builds a chat's prompt. The `examples` are the chat's own, or else the server's."""

    chat: Conversation
    in_order: bool  # the query is not routed, so no turn moves
    tools: list[dict[str, Any]] | None  # for the template, or None if it is to see only text

    def build(self) -> TokenizedQuery:
        if self.options.choices is not None:
            return super().build()
        texts = [message.text for message in self.chat.messages]
        texts += self.chat.prefill or "", self.options.instruction
        refuse_huge(self.model, {"shorten the conversation": texts})
        try:
            query = super().build()
        except ChatTemplateError:
            if not self.in_order:
                raise
            # The template's turns can't be moved, but here no turn has to be.
            bare = Prompt.from_text(self.model, self.query, stop=self.options.stop, **NO_WORDING)
            prompt = self._templated(replace(bare, closing=()))
            prompt = begin_answer(self.model, prompt, self.chat.prefill or "")
            query = TokenizedQuery(prompt, outputs=[y for _, y in read_examples(self.examples)])
        if self.in_order and self.chat.examples:
            return TokenizedQuery(query.prompt, replies=query.outputs)
        return query

    def _adjust(self, prompt: Prompt) -> Prompt:
        """Add the tools, the turns that form no example, and the start of the reply."""
        chat = self.chat
        irregular = chat.query_index is None or chat.other_turns or self.tools or self._with_tools
        if self.options.chat and irregular:
            prompt = self._templated(prompt)
        return begin_answer(self.model, prompt, chat.prefill or "")

    @property
    def _with_tools(self) -> Sequence[Message]:
        """The messages as they were sent, if the template is to write their calls and results."""
        return self.chat.with_tools if self.in_order and self.tools is not None else ()

    def _templated(self, prompt: Prompt) -> Prompt:
        """Return `prompt`, with all that the template writes before the query as its opening."""
        try:
            turns = [message.for_template() for message in self._messages()]
            ids = chat_ids(self.model.tokenizer, turns, self.tools or [])
        except RecursionError:
            raise ValueError("a call's arguments are nested too deeply") from None
        if FAMILIES[self.model.family].opens_chats:
            ids = (*self.model.opening_ids, *ids)
        start = len(ids) - shared_end(ids, prompt.query)
        opening, query = ids[:start], ids[start:]
        if self.in_order:
            return replace(prompt, opening=opening, query=query, examples=())
        if query != prompt.query:
            raise ChatTemplateError(
                "the chat template can't put the turns that form no example first"
            )
        return replace(prompt, opening=opening)

    def _messages(self) -> list[Message]:
        """Return every message if the chat stays in order, and otherwise all but the examples."""
        chat, instruction = self.chat, self.options.instruction
        messages = [Message("system", instruction)] if instruction else []
        if not self.in_order:
            return [*messages, *chat.other_turns, Message("user", self.query)]
        if self._with_tools:
            return [*messages, *self._with_tools]
        for x, y in () if chat.examples else read_examples(self.examples):
            messages += Message("user", x), Message("assistant", y)
        for i, message in enumerate(chat.messages):
            messages.append(message._replace(text=self.query) if i == chat.query_index else message)
        return messages
