"""Tokenizes answers that are given in advance, such as the choices of a question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dllm_fast.checks import SettingError, blaming
from dllm_fast.formats.rows import Input
from dllm_fast.models.model import Model, check_model
from dllm_fast.models.tokens import encode, encode_each_after
from dllm_fast.prompts.prompt import Prompt, answer_lead, read_input
from dllm_fast.prompts.wording import Wording, emptied, is_empty


@dataclass(frozen=True)
class Choices:
    """The possible answers to a query, as text and as the ids that they have after the query."""

    texts: tuple[str, ...]
    ids: tuple[tuple[int, ...], ...]
    blank: Prompt | None  # the prompt with an empty query, if the choices' lengths differ
    asked: bool  # False for an empty query, which serves to check a prompt but gets no choice

    @property
    def lengths(self) -> list[int]:
        return sorted({len(own) for own in self.ids})


def continuations(
    tokenizer: Any, query: Sequence[int], texts: Sequence[str]
) -> list[tuple[int, ...]]:
    """Return the ids that each text has after `query`, or at the very start if that is empty."""
    if not query:
        return [encode(tokenizer, text) for text in texts]
    return encode_each_after(tokenizer, query, texts)


def check_spelled(tokenizer: Any, name: str, text: str, ids: Sequence[int]) -> None:
    """Refuse a text whose `ids` are empty or hold the unknown token."""
    if not ids:
        raise ValueError(f"the {name} {text!r:.80} is empty: it is no token at all")
    if tokenizer.unk_token_id in ids:
        raise ValueError(
            f"the {name} {text!r:.80} holds the unknown token, so the model can't tell it from "
            "other text that its tokenizer can't spell; reword it"
        )


def with_choices(
    model: Model,
    query: Input,
    pairs: Sequence[Sequence[str]],
    texts: Sequence[str],
    wording: dict[str, Any],
) -> tuple[Prompt, Choices]:
    """Return the prompt and the tokenized choices of a query whose answer is one of `texts`.

    The choices, and not the examples, decide whether the query or the answer has the space between
    them.
    """
    check_model(model)
    words, tokenizer = Wording(**wording).for_model(model), model.tokenizer
    keep_space = None
    if tokenizer is not None and not words.chat:
        keep_space = not answer_lead(tokenizer, words.template, [("", text) for text in texts], "")
    query = read_input("query", query, words.template)
    prompt = Prompt._from_wording(model, query, pairs, words, keep_space)
    lead = " " * prompt._spaces
    ids = tuple(continuations(tokenizer, prompt.query, [lead + text for text in texts]))
    seen: dict[tuple[int, ...], str] = {}
    for text, own in zip(texts, ids, strict=True):
        with blaming("choices"):
            check_spelled(tokenizer, "choice", text, own)
        if own in seen:
            raise SettingError(
                "choices",
                f"the choices {seen[own]!r} and {text!r} are the same tokens to this tokenizer; "
                "reword one",
            )
        seen[own] = text
    unequal = len({*map(len, ids)}) > 1
    blank = (
        Prompt._from_wording(model, emptied(query), pairs, words, keep_space) if unequal else None
    )
    return prompt, Choices(tuple(texts), ids, blank, not is_empty(query))
