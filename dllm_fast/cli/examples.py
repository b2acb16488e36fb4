"""Checks a command's examples once, so that one fault isn't reported for every query."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import dllm_fast
from dllm_fast.routing.options import Options


def check_examples_fit(
    model: "dllm_fast.Model",
    examples: Sequence[tuple[Any, ...]],
    arguments: Mapping[str, Any],
    *,
    for_rows: bool = False,
) -> None:
    """Raise if the examples can serve no query, and warn if they show no choice.

    The queries are plain texts, unless the examples are `for_rows` of a file.
    """
    from dllm_fast.prompts.room import PromptTooLong
    from dllm_fast.routing.resolve import resolve

    if not for_rows and examples and isinstance(examples[0][0], Mapping):
        _, column, *_ = examples[0][0]
        raise ValueError(
            f"the template's {{{column:.40}}} is a column of the examples, and a query that is "
            "only text can't fill it; drop it from the template, or use route --queries FILE"
        )
    choices = arguments.get("choices")
    if choices and examples and not any(output in choices for _, output in examples):
        warnings.warn(
            f"no example's output is one of the choices: the first is {examples[0][1]!r:.40}",
            stacklevel=1,
        )
    try:
        resolve(model, "", examples, Options.read(**arguments))
    except PromptTooLong as error:
        raise ValueError(no_room(error, len(examples))) from None


def no_room(error: Exception, shots: int) -> str:
    """Return the message for a prompt that is too long even without its query."""
    advice = f" (--shots draws fewer than these {shots:,})" if shots else ""
    return f"no query can fit: {error}{advice}"
