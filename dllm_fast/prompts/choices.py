"""A closed set of answers, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import Prompt, answer_lead


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]
    ids: tuple[tuple[int, ...], ...]
    blank: Prompt | None  # the prompt with an empty query, where the lengths differ

    @classmethod
    def of(
        cls,
        model: Model,
        texts: Sequence[str],
        query: str,
        pairs: Sequence[tuple[str, str]],
        wording: dict[str, Any],
    ) -> Self:
        lead = (
            ""
            if wording["chat"]
            else answer_lead(model.tokenizer, wording["template"], pairs, query)
        )
        ids = tuple(encode(model.tokenizer, lead + text) for text in texts)
        for i, (text, own) in enumerate(zip(texts, ids, strict=True)):
            if not own:
                raise ValueError(f"the choice {text!r} is no token at all to this tokenizer")
            if ids.index(own) < i:
                raise ValueError(
                    f"the choices {texts[ids.index(own)]!r} and {text!r} are the same tokens to "
                    "this tokenizer; reword one"
                )
        uneven = len({len(own) for own in ids}) > 1
        return cls(
            tuple(texts), ids, Prompt.from_text(model, "", pairs, **wording) if uneven else None
        )

    @property
    def lengths(self) -> list[int]:
        return sorted({len(own) for own in self.ids})
