"""Given answers, and closed sets of them, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode, encode_each_after
from dllm_fast.prompts.prompt import Prompt, answer_lead, read_query
from dllm_fast.prompts.wording import split_template


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]
    ids: tuple[tuple[int, ...], ...]
    blank: Prompt  # the prompt with an empty query
    asked: bool  # False for an empty query, which serves to check a prompt but gets no choice

    @property
    def lengths(self) -> list[int]:
        return sorted({len(own) for own in self.ids})


def continuations(
    tokenizer: Any, query: Sequence[int], texts: Sequence[str]
) -> list[tuple[int, ...]]:
    """The tokens that each text has after `query`. After an empty one, it opens the whole text."""
    if not query:
        return [encode(tokenizer, text) for text in texts]
    return encode_each_after(tokenizer, query, texts)


def check_spelled(tokenizer: Any, name: str, text: str, ids: Sequence[int]) -> None:
    if not ids:
        raise ValueError(f"the {name} {text!r:.80} is empty: it is no token at all")
    if tokenizer.unk_token_id in ids:
        raise ValueError(
            f"the {name} {text!r:.80} holds the unknown token, so the model can't tell it from "
            "other text that its tokenizer can't spell; reword it"
        )


def with_choices(
    model: Model,
    query: str,
    pairs: Sequence[Sequence[str]],
    texts: Sequence[str],
    wording: dict[str, Any],
) -> tuple[Prompt, Choices]:
    """The choices are the answers, so they decide who brings the space before one."""
    blank, tokenizer, lead = Prompt.from_text(model, "", pairs, **wording), model.tokenizer, ""
    query = read_query(model, query, wording["template"])
    if wording["chat"]:
        whole = Prompt.from_text(model, query, pairs, **wording)
    else:
        template = wording["template"]
        lead = answer_lead(tokenizer, template, [("", text) for text in texts], "")
        before, after = split_template(template)
        before, after = before.removesuffix(lead), after + wording["separator"]
        blank = replace(blank, query=encode(tokenizer, before.replace("{input}", "")))
        whole = replace(
            blank,
            query=encode(tokenizer, before.replace("{input}", query)),
            after=encode(tokenizer, after.replace("{input}", query)),
        )
    ids = tuple(continuations(tokenizer, whole.query, [lead + text for text in texts]))
    seen: dict[tuple[int, ...], str] = {}
    for text, own in zip(texts, ids, strict=True):
        check_spelled(tokenizer, "choice", text, own)
        if own in seen:
            raise ValueError(
                f"the choices {seen[own]!r} and {text!r} are the same tokens to this tokenizer; "
                "reword one"
            )
        seen[own] = text
    return whole, Choices(tuple(texts), ids, blank, bool(query.strip()))
