"""Describes a text by the model's log-probabilities at one mask, where its label would stand."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from dllm_fast.decoding.history import Floats
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.token_pool import LogitsConsumer, TokenPool
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import stream
from dllm_fast.engine.jobs import Program
from dllm_fast.engine.scoring_work import LogProbabilities, ScoringRow, ScoringWork
from dllm_fast.formats.rows import Pairs
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.models.model import Model
from dllm_fast.prompts.choices import Choice, Choices
from dllm_fast.prompts.prompt import Prompt, read_input
from dllm_fast.prompts.room import DROP_EXAMPLES, PromptTooLong
from dllm_fast.prompts.sharing import shared_layout
from dllm_fast.prompts.wording import check_columns, is_empty
from dllm_fast.routing.estimators import needs_slots
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.routing.resolve import check_forward, resolve

_LEAST = -100.0  # stands for the log of 0, which a model gives to a token that it bans


class Described(NamedTuple):
    """One text's features, and the plan of the row that gave them."""

    plan: Plan
    features: Floats


@dataclass(frozen=True)
class Describer:
    """A prompt with its examples and one placement, which turns texts into features.

    Attributes:
        options: The wording, and the settings that only concern the machine.
        tokens: The ids whose log-probabilities are the features. None takes the whole vocabulary.
        columns: The template's fields that every text must fill.
    """

    model: Model
    options: Options
    examples: Pairs
    position: int
    tokens: Ints | None = None
    columns: tuple[str, ...] = ("input",)

    @property
    def template(self) -> str:
        return self.options.template

    def prompt(self, text: object) -> Prompt:
        given = read_input("the text", text, self.template)
        check_columns({"the pool": dict.fromkeys(self.columns, ""), "the text": given})
        # With no examples, each text would decide for itself whether a space precedes its mask.
        keep_space = None if self.examples else False
        return Prompt._from_wording(self.model, given, self.examples, self.options, keep_space)

    def plan(self, text: object) -> Plan:
        """Return the plan of a row with one mask, or raise if the text can't be described."""
        model = self.model
        check_forward(model)
        shares = bool(self.examples) and isinstance(model.forward, CachingForward)
        sampler = Sampler(share_examples=shares)
        options = replace(self.options, positions=[self.position], sampler=sampler)
        prompt = self.prompt(text)
        mask = Choices((Choice("", (model.mask_id,), prompt, None),), asked=True)
        try:
            return resolve(model, TokenizedQuery(prompt, mask), (), options)
        except PromptTooLong as error:  # a classifier picks its own examples
            raise PromptTooLong(str(error).replace(DROP_EXAMPLES, "fit with fewer shots")) from None

    def describe(
        self, texts: Iterable[object], token_budget: int | None
    ) -> Iterator[Described | Exception]:
        """Run the texts in shared passes. Yield each one's features in order, or its error."""
        jobs = stream(self.model, map(self._describing, texts), Budget.of(self.model, token_budget))
        return (cast(Described | Exception, job.outcome) for job in jobs)

    def _describing(self, text: object) -> Program[Described]:
        plan, model = self.plan(text), self.model
        if is_empty(read_input("the text", text, self.template)):
            raise ValueError("the text is empty, so its label would be a guess; fill or drop it")
        row = plan.prompt.row(self.position, 1, model.mask_id)
        batch_row = BatchRow(np.array(row.ids), np.array(row.answer))
        if shares := plan.sampler.share_examples:
            window, (shared, _) = shared_layout(model, plan.prompt, self.position, row)
            batch_row = batch_row._replace(window=window, shared_prompt=shared)
        cached = shares and needs_slots(model)
        held = len(row.ids if cached or not shares else window)

        consumer: LogitsConsumer = _WholeVocabulary()
        tokens = np.empty(0, np.int64)
        if self.tokens is not None:
            tokens = self.tokens
            consumer = LogProbabilities(len(tokens), guidance=0, best=False, backend=plan.backend)
        found: list[Floats] = []
        scoring_row = ScoringRow((batch_row,), tokens[None], consumer, found.append)
        yield ScoringWork([scoring_row], 1, held, cached=cached)
        return Described(plan, np.maximum(found[0][0], _LEAST))


class _WholeVocabulary(NamedTuple):
    """A `LogitsConsumer` that gives the log-probability of every token."""

    def pack(self, operands: Sequence[Ints]) -> Ints:
        return np.empty(0, np.int64)

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        return logits.float().log_softmax(-1)
