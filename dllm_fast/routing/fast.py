"""What `fast=True` chooses. docs/caches.md has the same table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.length import can_end
from dllm_fast.routing.settings import Settings
from dllm_fast.search import Beam, Calibration

_SHORT = 64  # answer positions
_LONG_OPENING = 64  # tokens


class Case(NamedTuple):
    """What the table reads of a model and a request."""

    caches: bool  # the forward keeps keys and values
    repeats: bool  # there are examples or a long instruction, and the user's cache can share them
    decodes: bool  # and doesn't weigh choices
    unscheduled: bool  # the user gave no `steps`
    long: bool  # the answer is one run of text that may pass `_SHORT` positions
    races: bool  # several placements, and nothing that needs them all to finish


# The first row that sets a thing wins, after the user.
RULE: list[tuple[Callable[[Case], bool], dict[str, Any]]] = [
    # The examples are most of a row, and the same for every placement and query.
    (lambda c: c.caches and c.repeats, dict(share_examples=True)),
    # Fast-dLLM's published setting for LLaDA and Dream. Blocks fill from the left, so a decode can
    # stop where its text ends.
    (lambda c: c.long, dict(block_length=32, stop_early=True)),
    (lambda c: c.long and c.unscheduled, dict(threshold=0.9)),
    (lambda c: c.long and c.caches, dict(cache="nested")),
    # A short answer stays whole, with its query in the window: blocks, a narrower window and a
    # threshold of 0.9 each cost the pocket model's Sudoku 12 points or more.
    (lambda c: c.decodes and c.caches, dict(cache="examples")),
    (lambda c: c.decodes and c.unscheduled, dict(threshold=0.99)),
    # As late as keeps routing near the cost of one placement.
    (lambda c: c.races and c.long, dict(search=Beam(keep=1, after=1 / 16))),
    (lambda c: c.races, dict(search=Beam(keep=1, after=1 / 2))),
]
CHOSEN = frozenset(name for _, row in RULE for name in row) - {"search"}  # of the sampler


def chosen(
    model: Model, prompt: Prompt, settings: Settings, expected: int | None, whole: bool, lone: bool
) -> Settings:
    """The settings that `fast` stands for, with an automatic length if one can apply.

    `expected` is the length that the examples suggest. With `whole`, the length is fixed and every
    placement finishes, as ranks and calibrations need. A `lone` placement needs no search.
    """
    sampler, length = settings.sampler, settings.gen_length
    decodes, masked_lm = settings.choices is None, bool(model.closing_ids)
    free = decodes and not (prompt.blanks or masked_lm)  # a masked LM fills every mask with text
    whole |= isinstance(settings.search, Calibration)
    automatic = free and not (whole or sampler.ban_eos) and can_end(model, prompt)
    given = {name: getattr(sampler, name) for name in sampler._given}
    case = Case(
        caches=isinstance(model.forward, CachingForward),
        repeats=bool(prompt.examples or len(prompt.opening) >= _LONG_OPENING)
        and given.get("cache", "examples") in ("examples", "nested"),
        decodes=decodes,
        unscheduled=settings.steps is None,
        long=free and all(size > _SHORT for size in (length, expected) if isinstance(size, int)),
        races=not (lone or whole or settings.needs_every_placement),
    )
    found: dict[str, Any] = {}
    for applies, row in reversed(RULE):
        found |= row if applies(case) else {}
    search = found.pop("search", None)
    if settings.steps and not automatic and isinstance(length, int):  # at least a step a block
        found = {
            n: x for n, x in found.items() if n != "block_length" or settings.steps * x >= length
        }
    return replace(
        settings,
        fast=False,
        gen_length="auto" if automatic else length,
        sampler=Sampler(**found | given),
        search=settings.search or search,
    )
