"""Turns a query and its examples into token ids, which is the first half of `resolve`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dllm_fast.checks import SettingError
from dllm_fast.declare import values_of
from dllm_fast.models.model import Model
from dllm_fast.prompts.choices import Choices, with_choices
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.options import Options


class TokenizedQuery(NamedTuple):
    """A prompt, and what else is known about its answer."""

    prompt: Prompt
    choices: Choices | None = None
    outputs: Sequence[str] = ()  # of the examples. They show how long the answer will be.
    replies: Sequence[str] = ()  # of a conversation so far. They only hint at that.


def tokenize(
    model: Model, query: str | Prompt, examples: Iterable[Example], options: Options
) -> TokenizedQuery:
    wording = values_of(options, Wording)
    if isinstance(query, Prompt):
        if options.choices is not None:
            message = "choices need the query as text, through route() or decode()"
            raise SettingError("choices", message)
        if list(examples) or Wording(**wording) != Wording():
            raise ValueError(f"a Prompt is complete, so it takes no examples, {', '.join(wording)}")
        return TokenizedQuery(query)
    shown = read_examples(examples, options.template, options.blanks)
    if options.choices is not None:
        return TokenizedQuery(*with_choices(model, query, shown, options.choices, wording))
    prompt = Prompt.from_text(model, query, shown, **wording)
    return TokenizedQuery(prompt, outputs=[example[-1] for example in shown])
