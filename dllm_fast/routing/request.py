"""One query to route, checked once. Nothing is allocated until the engine admits it."""

import dataclasses
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
import torch

from dllm_fast.checks import check_choice, check_int
from dllm_fast.declare import values_of
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.grammar import Grammar, compiled
from dllm_fast.decoding.sampler import Decoding, steps_within
from dllm_fast.decoding.schedule import Pass, plan_constrained, plan_passes
from dllm_fast.decoding.scores import SCORES
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.decoding.state import Course
from dllm_fast.decoding.unmasking import Unmasking
from dllm_fast.engine.budget import check_memory
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model, check_model
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.choices import Choices, with_choices
from dllm_fast.prompts.prompt import Example, Prompt, PromptTooLong, read_examples
from dllm_fast.prompts.sharing import shared
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.fast import chosen
from dllm_fast.routing.length import LONGEST, can_end, expected_length, first_length
from dllm_fast.routing.results import Placement
from dllm_fast.routing.settings import Settings, length_of_blanks, name_of
from dllm_fast.search import Conditions, Search, get_search

_RECENT = 2  # replies that size the next, so that one long reply doesn't slow a whole conversation


@dataclass(frozen=True)
class Request:
    model: Model
    prompt: Prompt
    settings: Settings
    choices: Choices | None = None
    # For an automatic length:
    outputs: Sequence[str] = ()  # of the examples, where they are known
    longest: int | None = None  # by default `LONGEST`
    gen_length: int = 0  # the one to try now; set here unless it is automatic and given
    replies: Sequence[str] = ()  # of a conversation so far; they only hint at a length
    # For `fast`, whose choices replace it in `settings`:
    whole: bool = False  # it may neither grow the length nor drop a placement
    was_fast: bool = False
    # Compiled here, by whoever asks. The copies that an engine makes bring it along.
    grammar: Grammar | None = field(default=None, repr=False)
    positions: tuple[int, ...] = field(init=False)
    plan: Sequence[Pass] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        model, prompt, settings = self.model, self.prompt, self.settings
        check_model(model)
        if not isinstance(prompt, Prompt):
            raise ValueError(f"prompt must be a dllm_fast.Prompt, got {prompt!r:.80}")
        if settings.fast:
            settings = self._choose()
        length, steps, sampler = settings.gen_length, settings.steps, settings.sampler
        if length == "auto":
            self._check_can_end()
            known = (*self.outputs, *self.replies[-_RECENT:])
            length = min(self.gen_length or first_length(model, known), self.limit)
            steps = steps_within(steps, length, sampler.block_length)
        plan = plan_passes(model.family, length, steps or length, sampler)
        object.__setattr__(self, "gen_length", length)
        object.__setattr__(self, "plan", plan)
        _check_length(model, prompt, length)
        _check_ids(model, prompt)
        if settings.weigh is not None and settings.choices is None:
            raise ValueError("weigh says how choices are weighed, so it needs choices")
        get_backend(settings.backend, torch.device(model.device))
        object.__setattr__(self, "positions", _shortlist(settings.positions, self.shots))
        check_memory(len(self.positions), len(plan), plan[-1].step, length, prompt.length + length)
        if len(self.positions) > 1 and not callable(settings.score):
            check_choice("score", settings.score, SCORES)
        self.search.check(self.conditions)
        if (sampler.ban_eos or sampler.defer_eos) and not self.ending.end_ids:
            raise ValueError("ban_eos and defer_eos need a model with eos_ids")
        if settings.shape is not None and self.grammar is None:
            object.__setattr__(self, "grammar", self._compiled(settings.shape))

    def _compiled(self, shape: AnswerShape) -> Grammar:
        if self.prompt.blanks:
            raise ValueError(
                f"{shape.setting} is for an answer in one piece, so blanks can't apply"
            )
        ending = Ending.of(self.model, self.prompt)  # with its stop strings
        grammar = compiled(shape, self.model.tokenizer, ending, self.prompt.query)
        grammar.warn_of_mismatches(self.outputs)
        return grammar

    def _choose(self) -> Settings:
        expected = expected_length(self.model, self.prompt, self.outputs)
        lone = len(_shortlist(self.settings.positions, self.shots)) == 1
        settings = chosen(self.model, self.prompt, self.settings, expected, self.whole, lone)
        if self.settings.gen_length != "auto":
            cap = min(self.longest or MAX_LENGTH, self.settings.gen_length)
            object.__setattr__(self, "longest", cap)
        object.__setattr__(self, "gen_length", 0)
        object.__setattr__(self, "settings", settings)
        object.__setattr__(self, "was_fast", True)
        return settings

    @cached_property
    def choices_of_fast(self) -> dict[str, Any]:
        """Arguments of `route` that give the same answer without `fast`. Empty with no `fast`."""
        settings = self.settings
        found: dict[str, Any] = {"sampler": settings.sampler}
        if settings.choices is None:
            found |= {"gen_length": self.gen_length, "steps": self.plan[-1].step}
        if len(self.positions) > 1:
            found["search"] = self.search
        return found if self.was_fast else {}

    def _check_can_end(self) -> None:
        if self.settings.sampler.ban_eos:
            raise ValueError('gen_length="auto" looks for the EOS that ban_eos bans; drop one')
        if not can_end(self.model, self.prompt):
            raise ValueError(
                'gen_length="auto" must see where an answer ends; give the model eos_ids, or a '
                "tokenizer and a stop string"
            )

    @classmethod
    def of(
        cls,
        model: Model,
        query: str | Prompt,
        examples: Iterable[Example],
        settings: Settings,
        longest: int | None = None,
        whole: bool = False,
    ) -> Self:
        """For a query as `route` takes it. `longest` bounds an automatic length."""
        wording = values_of(settings, Wording)
        if settings.choices is not None:
            if isinstance(query, Prompt):
                raise ValueError("choices need the query as text, through route() or decode()")
            pairs = read_examples(examples, settings.template)
            prompt, choices = with_choices(model, query, pairs, settings.choices, wording)
            settings = dataclasses.replace(settings, gen_length=choices.lengths[-1], steps=1)
            return cls(model, prompt, settings, choices)
        if not isinstance(query, Prompt):
            shown = read_examples(examples, settings.template, settings.blanks)
            prompt = Prompt.from_text(model, query, shown, **wording)
            outputs = [example[-1] for example in shown]
            return cls(model, prompt, settings, None, outputs, longest, whole=whole)
        if list(examples) or Wording(**wording) != Wording():
            raise ValueError(f"a Prompt is complete, so it takes no examples, {', '.join(wording)}")
        if query.blanks:
            length = length_of_blanks(settings.gen_length, [b.length for b in query.blanks])
            steps = None if settings.steps == settings.gen_length else settings.steps
            settings = dataclasses.replace(settings, gen_length=length, steps=steps)
        return cls(model, query, settings, longest=longest, whole=whole)

    def under(self, settings: Settings) -> Self:
        return dataclasses.replace(self, settings=settings)

    def at(self, gen_length: int) -> Self:
        """With an automatic length moved to this one, or as near as the limit allows."""
        return dataclasses.replace(self, gen_length=gen_length)

    @property
    def limit(self) -> int:
        """The most that the length may grow to."""
        if self.settings.gen_length != "auto":
            return self.settings.gen_length
        room = (self.model.max_length or sys.maxsize) - self.prompt.length
        return max(1, min(self.longest or LONGEST, MAX_LENGTH, room))

    def unstarted(self, position: int) -> Placement:
        """A placement that got no pass."""
        length, mask_id = self.gen_length, self.model.mask_id
        return Placement(
            position=position,
            text="",
            finished=False,
            average_confidence=None,
            decoded_confidence=None,
            input_ids=cast(list[int], partial(_row_ids, self.prompt, position, length, mask_id)),
            tokens=[mask_id] * length,
            unmask_step=[-1] * length,
            answer_length=0,
            forward_passes=0,
            trace=np.empty((0, length), np.float32),
            _settings=self.choices_of_fast,
        )

    @property
    def shots(self) -> int:
        return len(self.prompt.examples)

    @property
    def search(self) -> Search:
        return get_search(self.settings.search)

    @property
    def conditions(self) -> Conditions:
        model, decoding = self.model, values_of(self.settings, Decoding)
        decoding.update(positions=self.positions, score=name_of(self.settings.score))
        return Conditions(
            model=model.name,
            fingerprint=model.fingerprint,
            dtype=model.dtype,
            shots=self.shots,
            constraint=shape.setting if (shape := self.settings.shape) else None,
            **decoding,
        )

    @cached_property
    def ending(self) -> Ending:
        ending = Ending.of(self.model, self.prompt)
        if (shape := self.settings.shape) is None or shape.or_text:
            return ending
        return dataclasses.replace(ending, stop=())  # the grammar knows where they may end it

    @property
    def course(self) -> Course:
        settings, ending = self.settings, self.ending
        unmasking = Unmasking.of(
            settings.sampler,
            self.model.family,
            self.gen_length,
            ending.end_ids,
            settings.backend,
        )
        provisional = self.gen_length < self.limit
        share = (
            partial(shared, self.model, self.prompt) if settings.sampler.share_examples else None
        )
        plan = self.plan if self.grammar is None else plan_constrained(self.plan, self.gen_length)
        return Course(plan, settings.sampler, unmasking, ending, provisional, share, self.grammar)


def _row_ids(prompt: Prompt, position: int, length: int, mask_id: int) -> list[int]:
    return prompt.row(position, length, mask_id).ids


def check_forward(model: Model, settings: Settings | None = None) -> None:
    check_model(model)
    if model.forward is None:
        raise ValueError("this model has no forward; give it one, or drive a Router yourself")
    if settings and settings.sampler.cache and not isinstance(model.forward, CachingForward):
        sampler = settings.sampler
        name = "share_examples" if sampler.share_examples else f"cache={sampler.cache!r}"
        raise ValueError(
            f"{name} needs a forward that keeps keys and values, and this model's keeps none; "
            "load() a diffusion model or ModernBERT, drive a Router with your own cache, or drop it"
        )


def _shortlist(positions: Sequence[int] | None, shots: int) -> tuple[int, ...]:
    """Sorted positions, with negative ones counted from the end."""
    if positions is None:
        return tuple(range(shots + 1))
    if not isinstance(positions, Sequence) or not positions:
        raise ValueError(f"positions must be a non-empty list, got {positions!r}")
    for position in positions:
        check_int(f"with {shots} examples, a position", position, -shots - 1, shots)
    return tuple(sorted({int(position) % (shots + 1) for position in positions}))


def _check_length(model: Model, prompt: Prompt, gen_length: int) -> None:
    length = prompt.length + gen_length
    if model.max_length is not None and length > model.max_length:
        raise PromptTooLong(
            f"gen_length {gen_length} and a {prompt.length:,}-token prompt exceed the model's "
            f"{model.max_length:,} tokens; drop examples or shorten gen_length"
        )
    if model.trained_length is not None and length > model.trained_length:
        warnings.warn(
            f"the prompt and answer pass the {model.trained_length:,} tokens that "
            f"{model.name or 'the model'} was trained on; answers may suffer",
            stacklevel=2,
        )


def _check_ids(model: Model, prompt: Prompt) -> None:
    """On a GPU, an id with no embedding would end the process's use of the device."""
    if isinstance(model.forward, CachingForward):
        vocab, most = model.forward.shape.vocab, max(prompt.row(0, 1, model.mask_id).ids)
        if most >= vocab:
            raise ValueError(f"the prompt has token id {most}, and the model's end at {vocab - 1}")
