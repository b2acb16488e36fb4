"""The settings that turn text into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from dllm_fast.declare import setting

TEMPLATE = "Q: {input}\nA: {output}"
SEPARATOR = "\n\n"


@dataclass(frozen=True, kw_only=True)
class Wording:
    template: str = setting(
        TEMPLATE, "One example, with {input} and {output}. Other braces are plain text."
    )
    separator: str = setting(SEPARATOR, "Follows the instruction, each example and the answer.")
    instruction: str = setting("", "Text that stays first at every placement.")
    stop: str | Sequence[str] | None = setting(
        None,
        "Strings that end the answer. By default the template's text after {output}, or else the "
        "separator and the template's opening.",
    )
    chat: bool = setting(
        False, "Use the tokenizer's chat template in place of the template and the separator."
    )
