"""Turns a query and its examples into token ids, which is the first half of `resolve`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dllm_fast.checks import SettingError
from dllm_fast.declare import values_of
from dllm_fast.decoding.sampler import given_values
from dllm_fast.formats.rows import EXAMPLES, Input, columns_among
from dllm_fast.models.model import Model
from dllm_fast.prompts.choices import Choices, tokenize_choices
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.prompts.wording import Wording, other_names
from dllm_fast.routing.arguments import check_names
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES, Settings, from_flat


class TokenizedQuery(NamedTuple):
    """A prompt, and what else is known about its answer."""

    prompt: Prompt
    choices: Choices | None = None
    outputs: Sequence[str] = ()  # of the examples. They show how long the answer will be.
    replies: Sequence[str] = ()  # of a conversation so far. They only hint at that.


def with_own(
    query: object, examples: Iterable[Example], options: Options
) -> tuple[Iterable[Example], Options]:
    """Return the examples and the options of a query, which may be a mapping that brings its own.

    A setting stands beside "input" or in "settings". A key that the template names is a column and
    no setting, and None stands for a key that isn't there.
    """
    if not isinstance(query, Mapping):
        return examples, options
    nested = {} if query.get("settings") is None else query["settings"]
    if not isinstance(nested, Mapping):
        raise ValueError(f"a query's settings must be a mapping, got {nested!r:.80}")
    check_names("a query", nested, NAMES | SAMPLER_NAMES)
    names = other_names(str(nested.get("template", query.get("template") or options.template)))
    own = {k: x for k, x in query.items() if x is not None and not columns_among(names, [k])}
    changes = {name: own[name] for name in own.keys() & (NAMES | SAMPLER_NAMES)}
    if twice := changes.keys() & nested.keys():
        raise SettingError(min(twice), f"a query gives {min(twice)} in its settings too; keep one")
    if changes := changes | dict(nested):
        settings: dict[str, Any] = {name: changes[name] for name in changes.keys() & NAMES}
        options = Options.read(**values_of(options, Settings) | settings)
        if of_sampler := {name: changes[name] for name in changes.keys() & SAMPLER_NAMES}:
            options = replace(options, **from_flat(given_values(options.sampler) | of_sampler))
    return own.get(EXAMPLES, examples), options


def given_prompt(query: object) -> Prompt | None:
    """Return the `Prompt` that a query is, or that it has as its "input". Text gives None."""
    inner = query.get("input") if isinstance(query, Mapping) else query
    return inner if isinstance(inner, Prompt) else None


def tokenize(
    model: Model, query: Input | Prompt, examples: Iterable[Example], options: Options
) -> TokenizedQuery:
    wording = values_of(options, Wording)
    if (prompt := given_prompt(query)) is not None:
        if options.choices is not None:
            message = "choices need the query as text, through route() or decode()"
            raise SettingError("choices", message)
        if list(examples) or replace(Wording(**wording), chat=options.chat or None) != Wording():
            raise ValueError(f"a Prompt is complete, so it takes no examples, {', '.join(wording)}")
        return TokenizedQuery(prompt)
    assert not isinstance(query, Prompt)
    shown = read_examples(examples, options.template, options.blanks)
    if options.choices is not None:
        choices = tokenize_choices(model, query, shown, options.choices, wording)
        return TokenizedQuery(choices.prompt, choices)
    prompt = Prompt.from_text(model, query, shown, **wording)
    return TokenizedQuery(prompt, outputs=[example[-1] for example in shown])
