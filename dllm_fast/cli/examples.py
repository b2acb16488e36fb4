"""What a command checks of its examples, once and not for each query."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dllm_fast.models.model import Model


def check_examples_fit(
    model: "Model", examples: Sequence[tuple[str, ...]], options: dict[str, Any]
) -> None:
    from dllm_fast.prompts.prompt import PromptTooLong
    from dllm_fast.routing.options import Options
    from dllm_fast.routing.resolve import resolve

    choices = options.get("choices")
    if choices and examples and not any(output in choices for _, output in examples):
        warnings.warn(
            f"no example's output is one of the choices: the first is {examples[0][1]!r:.40}",
            stacklevel=1,
        )
    try:
        resolve(model, "", examples, Options.read(**options))
    except PromptTooLong as error:
        raise ValueError(no_room(error, len(examples))) from None


def no_room(error: Exception, shots: int) -> str:
    """The message for a prompt that is too long without its query."""
    advice = f" (--shots draws fewer than these {shots:,})" if shots else ""
    return f"no query can fit: {error}{advice}"
