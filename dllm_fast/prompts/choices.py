"""Tokenizes answers that are given in advance, such as the choices of a question."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from dllm_fast.checks import SettingError, blaming
from dllm_fast.formats.rows import Input
from dllm_fast.models.model import Model, check_model
from dllm_fast.models.tokens import encode, encode_each_after
from dllm_fast.prompts.prompt import Prompt, answer_lead, read_input
from dllm_fast.prompts.wording import Wording, emptied, is_empty


class Choice(NamedTuple):
    """One possible answer, and the prompts in which it is weighed."""

    text: str
    ids: tuple[int, ...]  # as the text has them after the query
    prompt: Prompt
    blank: Prompt | None  # the prompt with an empty query, if the choice has several tokens


@dataclass(frozen=True)
class Choices:
    """The possible answers to a query."""

    each: tuple[Choice, ...]
    asked: bool  # False for an empty query, which serves to check a prompt but gets no choice

    @property
    def prompt(self) -> Prompt:
        """The longest of the choices' prompts. They differ only in a space before the answer."""
        return max((choice.prompt for choice in self.each), key=lambda prompt: len(prompt.query))

    @property
    def lengths(self) -> list[int]:
        return [len(choice.ids) for choice in self.each]

    def adjusted(
        self, of_prompt: Callable[[Prompt], Prompt], of_blank: Callable[[Prompt], Prompt]
    ) -> Self:
        """Return these choices with each prompt and each blank passed through a function."""
        of_prompt, of_blank = functools.cache(of_prompt), functools.cache(of_blank)
        each = (
            x._replace(prompt=of_prompt(x.prompt), blank=x.blank and of_blank(x.blank))
            for x in self.each
        )
        return replace(self, each=tuple(each))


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


def tokenize_choices(
    model: Model,
    query: Input,
    pairs: Sequence[Sequence[str]],
    texts: Sequence[str],
    wording: dict[str, Any],
) -> Choices:
    """Return the choices of a query whose answer is one of `texts`.

    Each choice decides for itself whether it or the query has the space between them. So neither
    the examples nor the other choices change its tokens.
    """
    check_model(model)
    words, tokenizer = Wording(**wording).for_model(model), model.tokenizer
    query = read_input("query", query, words.template)
    by_spacing: dict[bool | None, list[str]] = {}
    for text in texts:
        keep_space = None
        if tokenizer is not None and not words.chat:
            keep_space = not answer_lead(tokenizer, words.template, [("", text)], "")
        by_spacing.setdefault(keep_space, []).append(text)

    found: dict[str, Choice] = {}
    for keep_space, own in by_spacing.items():
        prompt, blank = Prompt._from_wording(model, query, pairs, words, keep_space), None
        spelled = continuations(tokenizer, prompt.query, [" " * prompt._spaces + x for x in own])
        if max(map(len, spelled)) > 1:
            blank = Prompt._from_wording(model, emptied(query), pairs, words, keep_space)
        for text, ids in zip(own, spelled, strict=True):
            found[text] = Choice(text, ids, prompt, blank if len(ids) > 1 else None)
    choices = tuple(found[text] for text in texts)
    _check_distinct(tokenizer, choices)
    return Choices(choices, not is_empty(query))


def _check_distinct(tokenizer: Any, choices: Sequence[Choice]) -> None:
    """Refuse choices that the model can't tell apart."""
    seen: dict[tuple[int, ...], str] = {}
    for text, ids, *_ in choices:
        with blaming("choices"):
            check_spelled(tokenizer, "choice", text, ids)
        if ids in seen:
            raise SettingError(
                "choices",
                f"the choices {seen[ids]!r} and {text!r} are the same tokens to this tokenizer; "
                "reword one",
            )
        seen[ids] = text
