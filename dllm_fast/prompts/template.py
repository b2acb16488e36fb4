"""A template's text. No braces but {input} and {output} mean anything."""

import re
import warnings
from collections.abc import Iterable

from dllm_fast.formats.rows import brief, fold_key

_FIELDS = ("input", "output")


def split_template(template: str) -> tuple[str, str]:
    """What comes before and after {output}."""
    parts = template.split("{output}") if isinstance(template, str) else []
    if len(parts) != 2 or "{input}" not in template:
        raise ValueError(
            f"template must hold {{input}}, and {{output}} once, got {template!r:.120}"
        )
    return parts[0], parts[1]


def warn_of_unfilled(template: str, keys: Iterable[object]) -> None:
    """`keys` are those of the examples, which a user may well expect the template to fill."""
    known = {fold_key(key) for key in keys if isinstance(key, str)}
    for field in dict.fromkeys(re.findall(r"\{([^{}]+)\}", template)):
        if field not in _FIELDS and known & {fold_key(field), fold_key(field.split(".")[0])}:
            warnings.warn(
                f"the template's {{{field:.40}}} reaches the model as it is written: only "
                f"{{input}} and {{output}} are filled in; put {brief(field)} in each input",
                stacklevel=1,
            )
