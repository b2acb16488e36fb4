"""The rule by which `fast=True` picks shortcuts. docs/speed.md has the same table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dllm_fast.decoding.sampler import Length, given_values
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model
from dllm_fast.routing.length import can_end, expected_length
from dllm_fast.routing.options import Options
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.search import Beam, Calibration, Search

SHORT, BLOCK_LENGTH = 64, 32  # answer positions
_LONG_OPENING = 64  # tokens


class Case(NamedTuple):
    """The facts about a model and a query that the rule reads."""

    caches: bool  # the forward can keep keys and values
    repeats: bool  # there are examples or a long instruction, and the user's cache can share them
    decodes: bool  # the answer is decoded, and not picked among choices
    unscheduled: bool  # the user gave no `steps`
    long: bool  # the answer is one run of text that may pass `SHORT` positions
    races: bool  # there are several placements, and nothing needs them all to finish


# Of the rows that apply, the first to name a setting decides it.
RULE: list[tuple[Callable[[Case], bool], dict[str, Any]]] = [
    # The examples are most of a row, and the same for every placement and query.
    (lambda c: c.caches and c.repeats, dict(share_examples=True)),
    # Fast-dLLM's published setting for LLaDA and Dream. Blocks fill from the left, so a decode can
    # stop where its text ends.
    (lambda c: c.long, dict(block_length=BLOCK_LENGTH, stop_early=True)),
    (lambda c: c.long and c.unscheduled, dict(threshold=0.9)),
    (lambda c: c.long and c.caches, dict(cache="nested")),
    # A short answer stays whole, with its query in the window: blocks, a narrower window and a
    # threshold of 0.9 each cost the pocket model's Sudoku 12 points or more.
    (lambda c: c.decodes and c.caches, dict(cache="examples")),
    (lambda c: c.decodes and c.unscheduled, dict(threshold=0.99)),
    # The search cuts as late as it can while routing stays near the cost of one placement.
    (lambda c: c.races and c.long, dict(search=Beam(keep=1, after=1 / 16))),
    (lambda c: c.races, dict(search=Beam(keep=1, after=1 / 2))),
]


class Shortcuts(NamedTuple):
    """What `fast` proposes. A setting that the user gave still wins."""

    sampler: dict[str, Any]
    search: Search | None = None
    automatic_length: bool = False


def pick_shortcuts(
    model: Model,
    query: TokenizedQuery,
    options: Options,
    length: Length,
    cap: int | None,
    placements: int,
    in_full: bool,
) -> Shortcuts:
    """Apply the rule to a query whose answer has at most `length` positions.

    An automatic length stays within `cap` too. With `in_full`, the length stays fixed and every
    placement finishes.
    """
    prompt, sampler = query.prompt, options.sampler
    decodes = query.choices is None
    free_text = decodes and not (prompt.blanks or model._is_masked_lm)
    in_full = in_full or isinstance(options.search, Calibration)
    automatic = free_text and not (in_full or sampler.ban_eos) and can_end(model, prompt)
    cap = cap if automatic or length == "auto" else None
    sizes = length, cap, expected_length(model, prompt, query.outputs)
    cache_can_share = given_values(sampler).get("cache", "examples") in ("examples", "nested")
    case = Case(
        caches=isinstance(model.forward, CachingForward),
        repeats=cache_can_share and bool(prompt.examples or len(prompt.opening) >= _LONG_OPENING),
        decodes=decodes,
        unscheduled=options.steps is None,
        long=free_text and all(size > SHORT for size in sizes if isinstance(size, int)),
        races=placements > 1 and not (in_full or options.needs_every_placement),
    )
    picked: dict[str, Any] = {}
    for applies, settings in RULE:
        if applies(case):
            picked = settings | picked

    fixed_steps = options.steps and sampler.threshold is None and not automatic and length != "auto"
    if fixed_steps and "block_length" in picked and options.steps * picked["block_length"] < length:
        del picked["block_length"]  # each block needs a step
    search = picked.pop("search", None)
    return Shortcuts(picked, search, automatic)
