"""Checks a command's examples once, so that one fault isn't reported for every query."""

import warnings
from collections.abc import Sequence
from typing import Any

import dllm_fast
from dllm_fast.routing.options import Options


def check_examples_fit(
    model: "dllm_fast.Model", examples: Sequence[tuple[str, ...]], arguments: dict[str, Any]
) -> None:
    """Raise if the examples leave no room for a query, and warn if they show no choice."""
    from dllm_fast.prompts.prompt import PromptTooLong
    from dllm_fast.routing.resolve import resolve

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
