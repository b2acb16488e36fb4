"""The declarations of `route`'s settings. `Options` and `Plan` both have all of these fields.

To add a setting, declare it here or in `Wording`, `Decoding` or `Sampler`, add its keyword to the
public calls, and read it from the plan.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dllm_fast.checks import check_choice
from dllm_fast.declare import setting, settings_of
from dllm_fast.decoding.sampler import Decoding, Sampler, stored_values
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.prompts.wording import Wording
from dllm_fast.search import SearchLike, describe, get_search

Extract = Callable[[str], Hashable | None]
METHODS = ("bound", "chain", "confident")  # of estimating a likelihood


@dataclass(frozen=True, kw_only=True)
class Settings(Wording, Decoding):
    """Every setting of `route`, with its default and its help."""

    fast: bool = setting(
        False,
        "Pick shared examples, a cache, blocks, a threshold, the early stop and a search to suit "
        "the model and the request, and take the length as a cap on an automatic one. A setting "
        "that you give wins. Answers may change.",
    )
    search: SearchLike | None = setting(
        None,
        "exhaustive, best_first, beam or race, their settings, or a calibration. By default "
        "exhaustive.",
    )
    vote: str | Extract | None = setting(
        None,
        'The final answer with the most confidence summed over its placements wins. "text" takes '
        "an answer as it is, and a task's name reads it as that task does. With blanks it reads "
        "the last.",
        in_python="In Python, also a function from the text to the final answer, or to None for no "
        "answer.",
    )
    choices: Sequence[str] | None = setting(
        None, "The answer is one of these, and each gets a probability. They set the length."
    )
    weigh: str | None = setting(
        None,
        "How choices are weighed: by their likelihood, as bound, chain or confident estimates it, "
        "or by contrast, which uses an empty query to take out what a long choice loses by its "
        "length. By default by contrast.",
    )
    schema: SchemaLike | None = setting(
        None,
        "The answer is JSON that matches this JSON schema, and is committed from the left.",
        in_python="In Python, a dict or a pydantic model; the result's `parsed` has the value.",
    )
    regex: str | None = setting(
        None, "The whole answer matches this pattern, and is committed from the left."
    )
    max_rows: int | None = setting(
        None, "At most this many rows in one pass, and in the cache, to bound memory.", stored=False
    )
    backend: str | None = setting(
        None, "torch, cpu, triton or cuda. By default the device decides.", stored=False
    )


FIELDS, SAMPLER_FIELDS = settings_of(Settings), settings_of(Sampler)
NAMES = frozenset(field.name for field in FIELDS)
SAMPLER_NAMES = frozenset(field.name for field in SAMPLER_FIELDS)


def extractor(vote: str | Extract) -> Extract:
    """Return the function with which a vote reads the final answer from a text."""
    if callable(vote):
        return vote
    from dllm_fast.tasks import TASKS

    by_name = {"text": TASKS["custom"], **TASKS}
    check_choice("vote", vote, by_name)
    return by_name[vote].extract


def name_of(value: Any) -> Any:
    """Return a function's name, and any other value as it is."""
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value


def as_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments of `route` with the sampler and any search spelled out as dicts."""
    spelled = {"sampler": stored_values(arguments["sampler"])}
    if "search" in arguments:
        spelled["search"] = describe(get_search(arguments["search"]))
    return {**arguments, **spelled}


def stored_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of all settings in the form in which a run stores them."""
    kept = {field.name: name_of(values[field.name]) for field in FIELDS if field.metadata["stored"]}
    kept |= {name: str(kept[name]) for name in ("template", "separator")}  # a default has a type
    return as_json(kept) | {"schema": kept["schema"] and kept["schema"].given}


def defaults() -> dict[str, Any]:
    """Return each setting's default, in the form in which a run stores it."""
    return stored_settings(vars(Settings()))


def from_flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments of `route`, given a mapping that has the sampler's beside the others."""
    sampler = Sampler(**{name: x for name, x in values.items() if name in SAMPLER_NAMES})
    others = {name: x for name, x in values.items() if name not in SAMPLER_NAMES}
    return others | {"sampler": sampler}
