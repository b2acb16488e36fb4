"""`resolve`: the only code that decides a setting's final value.

It applies the model's defaults, the rule of `fast`, the length and the limits, in that order. It
runs no forward pass, allocates nothing on the device, and changes none of its arguments.
"""

import dataclasses
import math
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dllm_fast.checks import SettingError, blaming, check_choice, check_int
from dllm_fast.declare import values_of
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.grammar import Grammar, compiled
from dllm_fast.decoding.sampler import Length, Sampler, complete_sampler, given_values, steps_within
from dllm_fast.decoding.schedule import make_schedule
from dllm_fast.decoding.scores import SCORES
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.engine.budget import check_memory
from dllm_fast.formats.rows import Input
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model, check_model
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.prompt import Example, Prompt
from dllm_fast.prompts.room import (
    DROP_EXAMPLES,
    SHORTEN_ANSWER,
    SHORTEN_INSTRUCTION,
    SHORTEN_QUERY,
    NoRoomForAnswer,
)
from dllm_fast.routing.fast import Shortcuts, pick_shortcuts
from dllm_fast.routing.length import LONGEST, can_end, first_length
from dllm_fast.routing.options import Options, length_of_blanks
from dllm_fast.routing.plan import AutomaticLength, Plan
from dllm_fast.routing.query import TokenizedQuery, tokenize, with_own
from dllm_fast.routing.settings import Settings
from dllm_fast.search import get_search

_RECENT = 2  # replies that size the next, so that one long reply doesn't slow a whole conversation


def resolve(
    model: Model,
    query: Input | Prompt | TokenizedQuery,
    examples: Iterable[Example],
    options: Options,
    *,
    cap: int | None = None,
    in_full: bool = False,
    check_examples: bool = True,
) -> Plan:
    """Return the plan for one query, or raise if it can't be run.

    Args:
        model: The model that will run the plan.
        query: Text, a mapping as for `route`, or token ids that already include the examples.
        examples: For a query that is text.
        options: What the user asked for.
        cap: The most that an automatic length may grow to.
        in_full: Keeps `fast` from making the length automatic and from dropping placements. Ranks
            and calibrations need that, since they compare whole decodes of one length.
        check_examples: Whether to warn of examples that don't match the schema or the pattern.
    """
    check_model(model)
    if not isinstance(query, TokenizedQuery):
        examples, options = with_own(query, examples, options)
        query = tokenize(model, query, examples, options)
    prompt = query.prompt
    positions = checked_positions(options.positions, len(prompt.examples))
    length = _asked_length(query, options)

    shortcuts = Shortcuts({})
    if options.fast:
        shortcuts = pick_shortcuts(model, query, options, length, cap, len(positions), in_full)
    sampler = complete_sampler(shortcuts.sampler | given_values(options.sampler))
    if sampler.share_examples and sampler.cache is None:
        sampler = dataclasses.replace(sampler, cache="examples")
    steps = _steps(query, options, sampler, length)

    automatic, ending = None, Ending.of(model, prompt)
    if length == "auto" or shortcuts.automatic_length:
        _check_can_end(model, prompt, sampler)
        if length != "auto":  # under `fast`, the length that was asked for is a cap too
            cap = min(cap or length, length)
        length, automatic = _automatic_length(model, query, ending, cap or LONGEST, steps)

    if not (query.choices or prompt.blanks or options.shape):
        sampler = _with_model_blocks(model, options, sampler, length, steps, automatic)

    grammar = None
    if (shape := options.shape) is not None:
        grammar = _grammar(model, query, shape, ending)
        if check_examples:
            grammar.warn_of_mismatches(query.outputs)
        if not shape.or_text:  # the grammar knows where a stop string may end the answer
            ending = dataclasses.replace(ending, stop=())

    resolved: dict[str, Any] = {
        "chat": options.for_model(model).chat,
        "sampler": sampler,
        "search": get_search(options.search or shortcuts.search),
        "positions": positions,
        "steps": steps or length,
        "choices": options.choices and tuple(options.choices),
        "weigh": options.weigh or (options.choices and "contrast"),
    }
    plan = Plan(
        **values_of(options, Settings) | resolved,
        model=model,
        prompt=prompt,
        choice_tokens=query.choices,
        ending=ending,
        grammar=grammar,
        automatic=automatic,
        schedule=(),
    )
    plan = with_length(plan, length)  # which fills in `gen_length` and `schedule`
    _check_plan(plan)
    return plan


def with_length(plan: Plan, length: int) -> Plan:
    """Return the plan for this many answer positions, or as many as an automatic length allows."""
    sampler, steps = plan.sampler, plan.steps
    if plan.automatic:
        length = min(length, plan.automatic.limit)
        steps = steps_within(plan.automatic.max_steps, length, sampler.block_length)
    schedule = make_schedule(plan.model.family, length, steps, sampler)
    check_context(plan.model, plan.prompt, length, not (plan.choices or plan.prompt.blanks))
    check_memory(len(plan.positions), len(schedule), steps, length, plan.prompt.length + length)
    return dataclasses.replace(plan, gen_length=length, steps=steps, schedule=schedule)


def checked_positions(positions: Sequence[int] | None, shots: int) -> tuple[int, ...]:
    """Return the positions in rising order, with negative ones counted from the end."""
    if positions is None:
        return tuple(range(shots + 1))
    with blaming("positions"):
        if not isinstance(positions, Sequence) or not positions:
            raise ValueError(f"positions must be a non-empty list, got {positions!r}")
        for position in positions:
            check_int(f"with {shots} examples, a position", position, -shots - 1, shots)
    return tuple(sorted({int(position) % (shots + 1) for position in positions}))


def _asked_length(query: TokenizedQuery, options: Options) -> Length:
    if query.choices is not None:
        return max(query.choices.lengths)
    if blanks := query.prompt.blanks:
        return length_of_blanks(options.gen_length, [blank.length for blank in blanks])
    return "auto" if options.gen_length == "auto" else int(options.gen_length)


def _automatic_length(
    model: Model, query: TokenizedQuery, ending: Ending, cap: int, max_steps: int | None
) -> tuple[int, AutomaticLength]:
    """Return the first length to try, and how it may grow."""
    room = (model.max_length or sys.maxsize) - query.prompt.length
    limit = max(1, min(cap, MAX_LENGTH, room))
    first = min(first_length(model, [*query.outputs, *query.replies[-_RECENT:]]), limit)
    probes = bool(ending.end_ids) and not query.outputs
    return first, AutomaticLength(cap, limit, max_steps, probes, first if query.replies else None)


def _steps(query: TokenizedQuery, options: Options, sampler: Sampler, length: Length) -> int | None:
    """Return the number of steps, or None for one step for each position."""
    if query.choices is not None:
        return 1
    if options.steps is None:
        return None
    if sampler.threshold is None:
        return int(options.steps)
    if options.steps != length:
        warnings.warn(f"steps={options.steps} has no effect under a threshold", stacklevel=1)
    return None


def _with_model_blocks(
    model: Model,
    options: Options,
    sampler: Sampler,
    length: int,
    steps: int | None,
    automatic: AutomaticLength | None,
) -> Sampler:
    """Return the sampler with the model's own blocks, if the answer is longer than one of them.

    LLaDA's chat models were tuned on answers padded with EOS, and in one block they fill in that
    padding first, which leaves the answer little room. `ban_eos` and `defer_eos` prevent that too.
    """
    size = model.block_length
    decided = sampler.block_length or "block_length" in options.sampler.given
    if size is None or decided or sampler.ban_eos or sampler.defer_eos:
        return sampler
    if steps and not automatic:  # each block needs a step, so few steps make longer blocks
        size *= math.ceil(length / (steps * size))
    longest = automatic.cap if automatic else length
    return dataclasses.replace(sampler, block_length=size) if longest > size else sampler


def _grammar(model: Model, query: TokenizedQuery, shape: AnswerShape, ending: Ending) -> Grammar:
    with blaming(shape.setting):
        if query.prompt.blanks:
            raise ValueError(
                f"{shape.setting} is for an answer in one piece, so blanks can't apply"
            )
        outputs = [*query.outputs, *query.replies]
        return compiled(shape, model.tokenizer, ending, query.prompt.query, outputs)


def _check_can_end(model: Model, prompt: Prompt, sampler: Sampler) -> None:
    with blaming("gen_length"):
        if sampler.ban_eos:
            raise ValueError('gen_length="auto" looks for the EOS that ban_eos bans; drop one')
        if not can_end(model, prompt):
            raise ValueError(
                'gen_length="auto" must see where an answer ends; give the model eos_ids, or a '
                "tokenizer and a stop string"
            )


def _check_plan(plan: Plan) -> None:
    model, sampler = plan.model, plan.sampler
    if isinstance(model.forward, CachingForward):  # on a GPU, an id with no embedding is fatal
        vocab = model.forward.shape.vocab
        if (largest := max(plan.prompt.row(0, 1, model.mask_id).ids)) >= vocab:
            raise ValueError(
                f"the prompt has token id {largest}, and the model's ids end at {vocab - 1}"
            )
    if plan.weigh is not None and plan.choices is None:
        raise SettingError("weigh", "weigh says how choices are weighed, so it needs choices")
    with blaming("backend"):
        get_backend(plan.backend, torch.device(model.device))
    if len(plan.positions) > 1 and not callable(plan.score):
        check_choice("score", plan.score, SCORES)
    with blaming("search"):
        plan.search.check(plan.conditions)
    if (sampler.ban_eos or sampler.defer_eos) and not plan.ending.end_ids:
        name = "ban_eos" if sampler.ban_eos else "defer_eos"
        raise SettingError(name, "ban_eos and defer_eos need a model with eos_ids")


def check_context(model: Model, prompt: Prompt, gen_length: int, adjustable: bool) -> None:
    """Refuse a row that exceeds the model's context, and warn of one past its trained length.

    The answer's length is `adjustable` if `gen_length` sets it.
    """
    length = prompt.length + gen_length
    if model.max_length is not None and length > model.max_length:
        shots = len(prompt.examples)
        savings = {
            SHORTEN_QUERY: len(prompt.query) - 1,
            DROP_EXAMPLES: sum(map(len, prompt.examples)) + shots * len(prompt.joint),
            SHORTEN_INSTRUCTION: len(prompt.opening) - len(model.opening_ids),
            SHORTEN_ANSWER: gen_length - 1 if adjustable else 0,
        }
        raise NoRoomForAnswer(gen_length, prompt.length, model.max_length, savings)
    if model.trained_length is not None and length > model.trained_length:
        warnings.warn(
            f"the prompt and answer pass the {model.trained_length:,} tokens that "
            f"{model.name or 'the model'} was trained on; answers may suffer",
            stacklevel=2,
        )


def check_forward(model: Model, sampler: Sampler = Sampler()) -> None:
    """Check that our engine can run the model under `sampler`. A `Router` needs no forward."""
    check_model(model)
    if model.forward is None:
        raise ValueError("this model has no forward; give it one, or drive a Router yourself")
    if (sampler.share_examples or sampler.cache) and not isinstance(model.forward, CachingForward):
        setting = "share_examples" if sampler.share_examples else "cache"
        name = setting if sampler.share_examples else f"cache={sampler.cache!r}"
        raise SettingError(
            setting,
            f"{name} needs a forward that keeps keys and values, and this model's keeps none; "
            "load() a diffusion model or ModernBERT, drive a Router with your own cache, or "
            "drop it",
        )
