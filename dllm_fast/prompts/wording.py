"""The settings that turn text into a prompt, and what a template's braces mean."""

import codecs
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dllm_fast.checks import SettingError, blaming, check_int
from dllm_fast.declare import setting
from dllm_fast.formats.rows import brief, fold_key

TEMPLATE = "Q: {input}\nA: {output}"
SEPARATOR = "\n\n"


@dataclass(frozen=True, kw_only=True)
class Wording:
    template: str = setting(
        TEMPLATE,
        "One example, with {input} and {output}, or with each blank in braces. Other braces are "
        "plain text.",
    )
    blanks: Mapping[str, int] | None = setting(
        None,
        "The name and length of each blank that the template has in place of {output}. They are "
        "decoded together, and they set the length.",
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


def checked_blanks(template: str, blanks: Mapping[str, int] | None) -> dict[str, int] | None:
    """Check the template, and return `blanks` in the order in which the template has them."""
    if blanks is None:
        split_template(template)
        return None
    with blaming("blanks"):
        _check_blanks(template, blanks)
    return {n: int(blanks[n]) for n in sorted(blanks, key=lambda n: template.index(f"{{{n}}}"))}


def _check_blanks(template: str, blanks: Mapping[str, int]) -> None:
    if not isinstance(blanks, Mapping) or not blanks:
        raise ValueError(
            f'blanks must give names their lengths, as {{"why": 48}}, got {blanks!r:.80}'
        )
    if not isinstance(template, str):
        raise ValueError(f"template must be text, got {template!r:.80}")
    for name, length in blanks.items():
        if not isinstance(name, str) or not re.fullmatch("[^{}]+", name) or name == "input":
            raise ValueError(
                f"a blank's name must be text with no braces, other than 'input', got {name!r:.40}"
            )
        check_int(f"the length of the blank {name!r:.40}", length, 1)
        if (count := template.count(f"{{{name}}}")) != 1:
            raise ValueError(
                f"the template must hold the blank {{{name:.40}}} once, not {count} times: "
                f"{template!r:.120}"
            )
    if "{output}" in template and "output" not in blanks:
        raise ValueError("the template holds {output}, so blanks must give 'output' a length too")


def split_template(template: str, blanks: Collection[str] | None = None) -> list[str]:
    """Return the template's texts around {output}, or around and between the checked `blanks`."""
    if blanks:
        return re.split("|".join(re.escape(f"{{{name}}}") for name in blanks), template)
    parts = template.split("{output}") if isinstance(template, str) else []
    if len(parts) != 2 or "{input}" not in template:
        raise SettingError(
            "template",
            f"template must hold {{input}}, and {{output}} once, got {template!r:.120}; "
            "any other blank needs a length in blanks",
        )
    return parts


def warn_of_unfilled(
    template: str, keys: Iterable[object], blanks: Collection[str] | None = None
) -> None:
    """Warn if the template has one of the examples' `keys` in braces, and won't fill it in."""
    known = {fold_key(key) for key in keys if isinstance(key, str)}
    filled = ("input", *(blanks or ["output"]))
    for field in dict.fromkeys(re.findall(r"\{([^{}]+)\}", template)):
        if field not in filled and known & {fold_key(field), fold_key(field.split(".")[0])}:
            warnings.warn(
                f"the template's {{{field:.40}}} reaches the model as it is written: only "
                f"{{input}} and {'the blanks' if blanks else '{output}'} are filled in; put "
                f"{brief(field)} in each input, or make it a blank",
                stacklevel=1,
            )


def unescape(text: str) -> str:
    r"""Turn the \n, \t and \\ that are typed on a command line into the characters they mean."""
    return re.sub(r"\\[nt\\]", lambda match: codecs.decode(match[0], "unicode_escape"), text)
