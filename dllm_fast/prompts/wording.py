"""The settings that turn text into a prompt, and what a template's braces mean."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from dllm_fast.checks import SettingError, blaming, check_bool, check_int
from dllm_fast.declare import setting
from dllm_fast.formats.rows import Input, texts_of

if TYPE_CHECKING:  # it brings torch, and the command's --help imports this module
    from dllm_fast.models.model import Model


class _Default(str):
    """A default text. Its type tells it from the same text that a user has given."""


TEMPLATE: str = _Default("Q: {input}\nA: {output}")
SEPARATOR: str = _Default("\n\n")
_BRACES = re.compile(r"\{([^{}]+)\}")


def is_default(text: str) -> bool:
    """Return whether a template or a separator was left at its default, and not given."""
    return isinstance(text, _Default)


@dataclass(frozen=True, kw_only=True)
class Wording:
    template: str = setting(
        TEMPLATE,
        "One example, with {input} and {output}, or with each blank in braces. Another column's "
        "name in braces is filled in too, and other braces are plain text.",
    )
    blanks: Mapping[str, int] | None = setting(
        None,
        "The name and length of each blank that the template has in place of {output}. They are "
        "decoded together, and they set the length.",
    )
    separator: str = setting(
        SEPARATOR, "Stands between the instruction, the examples and the query."
    )
    instruction: str = setting("", "Text that stays first at every placement.")
    stop: str | Sequence[str] | None = setting(
        None,
        "Strings that end the answer. By default the template's text after {output}, or else the "
        "separator and the template's opening.",
    )
    chat: bool | None = setting(
        None,
        "Use the tokenizer's chat template in place of the template and the separator. By default "
        "a model that was tuned to chat does, unless you give one of those two.",
    )

    @property
    def has_own_format(self) -> bool:
        """Whether the user gave a template or a separator, even one that equals the default."""
        return not (is_default(self.template) and is_default(self.separator))

    def for_model(self, model: "Model") -> Self:
        """Return the wording with `chat` decided."""
        if self.chat is None:
            return replace(self, chat=model.chat and not self.has_own_format)
        check_bool("chat", self.chat)
        return self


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


def other_names(template: str, blanks: Collection[str] | None = None) -> list[str]:
    """Return what a template has in braces, apart from the input and the outputs.

    Such a name is filled in if it is a column of the rows, and is plain text otherwise.

    >>> other_names("{context} Q: {input} A: {output}")
    ['context']
    """
    ours = ("input", *(blanks or ["output"]))
    return [name for name in dict.fromkeys(_BRACES.findall(template)) if name not in ours]


def fill(part: str, given: Input) -> str:
    """Return a part of a template with an input's texts in it. Braces in those texts stay."""
    texts = texts_of(given)
    return _BRACES.sub(lambda found: texts.get(found[1], found[0]), part)


def fixed_start(part: str, given: Input) -> str:
    """Return a part of a template up to the first place that `fill` would fill in."""
    return re.split("|".join(re.escape(f"{{{name}}}") for name in texts_of(given)), part)[0]


def emptied(given: Input) -> Input:
    """Return an input that has the same columns, and no text in any of them."""
    return dict.fromkeys(given, "") if isinstance(given, Mapping) else ""


def is_empty(given: Input) -> bool:
    return not any(text.strip() for text in texts_of(given).values())


def check_columns(inputs: Mapping[str, Input]) -> None:
    """Raise unless all `inputs` fill the same columns. The keys are what an error calls them."""
    columns = dict.fromkeys(name for given in inputs.values() for name in texts_of(given))
    for whose, given in inputs.items():
        if absent := [name for name in columns if name not in texts_of(given)]:
            raise ValueError(
                f"{whose} has no {absent[0]!r:.40} to fill the template's {{{absent[0]:.40}}}, as "
                'others have; give it that column, or that key beside "input" in a mapping'
            )


def with_system(instruction: str, system: str) -> str:
    """Return the instruction followed by a row's system message, unless it has that already."""
    if not system or f"\n\n{system}\n\n" in f"\n\n{instruction.strip()}\n\n":
        return instruction
    return f"{instruction}\n\n{system}" if instruction else system


def unescape(text: str) -> str:
    r"""Turn the \n, \t and \\ that are typed on a command line into the characters they mean."""
    return re.sub(r"\\[nt\\]", lambda match: codecs.decode(match[0], "unicode_escape"), text)
