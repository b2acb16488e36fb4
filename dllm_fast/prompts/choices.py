"""A closed set of answers, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import Prompt, answer_lead
from dllm_fast.prompts.wording import split_template


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]
    ids: tuple[tuple[int, ...], ...]
    blank: Prompt | None  # the prompt with an empty query, where the lengths differ

    @property
    def lengths(self) -> list[int]:
        return sorted({len(own) for own in self.ids})


def with_choices(
    model: Model,
    query: str,
    pairs: Sequence[Sequence[str]],
    texts: Sequence[str],
    wording: dict[str, Any],
) -> tuple[Prompt, Choices]:
    """The choices are the answers, so they decide who brings the space before one."""
    whole = Prompt.from_text(model, query, pairs, **wording)
    lead = ""
    if wording["chat"]:
        blank = Prompt.from_text(model, "", pairs, **wording)
    else:
        template, answers = wording["template"], [("", text) for text in texts]
        lead = answer_lead(model.tokenizer, template, answers, "")
        before = split_template(template)[0].removesuffix(lead)
        whole, blank = (
            replace(whole, query=encode(model.tokenizer, before.replace("{input}", text)))
            for text in (str(query), "")
        )
    ids = tuple(encode(model.tokenizer, lead + text) for text in texts)
    for i, (text, own) in enumerate(zip(texts, ids, strict=True)):
        if not own:
            raise ValueError(f"the choice {text!r} is no token at all to this tokenizer")
        if ids.index(own) < i:
            raise ValueError(
                f"the choices {texts[ids.index(own)]!r} and {text!r} are the same tokens to this "
                "tokenizer; reword one"
            )
    uneven = len({len(own) for own in ids}) > 1
    return whole, Choices(tuple(texts), ids, blank if uneven else None)
