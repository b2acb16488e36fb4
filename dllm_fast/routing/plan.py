"""`Plan`: one query and the final value of every setting. `resolve` makes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dllm_fast.declare import values_of
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.grammar import Grammar
from dllm_fast.decoding.sampler import Decoding, Sampler, stored_values
from dllm_fast.decoding.schedule import ScheduledStep
from dllm_fast.models.forward.shared_prompts import Requester
from dllm_fast.models.model import Model
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.settings import Settings, name_of, stored_settings
from dllm_fast.search import Conditions, Search


class AutomaticLength(NamedTuple):
    """How a plan's length is found. While the winner is cut short, the length doubles."""

    cap: int  # the most that was asked for
    limit: int  # the most that also fits the model's context
    max_steps: int | None  # at any length; None takes a step for each position
    probes: bool  # whether the model is asked for the first length, since no example shows one
    hint: int | None  # a length that such a probe tries too


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """Plain data with no open choice. The engine, results and stored runs read only the plan.

    `fast` only records that its rule was applied. With an `automatic` length, `gen_length`, `steps`
    and `schedule` are those of the length that is being tried.
    """

    model: Model
    prompt: Prompt
    choice_tokens: Choices | None
    ending: Ending = field(compare=False)  # it follows from the model and the prompt
    grammar: Grammar | None = field(repr=False)
    automatic: AutomaticLength | None
    schedule: Sequence[ScheduledStep] = field(repr=False)
    requester: Requester = field(default_factory=Requester, repr=False, compare=False)

    # These settings have narrower types once they are resolved.
    gen_length: int
    steps: int
    positions: tuple[int, ...]
    search: Search

    @property
    def shots(self) -> int:
        return len(self.prompt.examples)

    @property
    def chosen_by_fast(self) -> dict[str, Any]:
        """Arguments of `route` that give the same answer without `fast`. Empty with no `fast`."""
        if not self.fast:
            return {}
        chosen: dict[str, Any] = {"sampler": self.sampler}
        if self.choices is None:
            chosen |= {"gen_length": self.gen_length, "steps": self.steps}
        if len(self.positions) > 1:
            chosen["search"] = self.search
        return chosen

    def _for_any_query(self) -> dict[str, Any]:
        """Return the settings, with an automatic length in place of the one being tried."""
        values = values_of(self, Settings)
        if self.automatic:
            values |= {"gen_length": "auto", "steps": self.automatic.max_steps}
        return values

    def stored(self) -> dict[str, Any]:
        """Return the settings in the form in which a run stores them."""
        return stored_settings(self._for_any_query())

    @property
    def conditions(self) -> Conditions:
        """What a calibration must have been made under in order to serve this plan."""
        values = self._for_any_query()
        values |= {"score": name_of(self.score), "sampler": Sampler(**stored_values(self.sampler))}
        return Conditions(
            model=self.model.name,
            fingerprint=self.model.fingerprint,
            dtype=self.model.dtype,
            shots=self.shots,
            constraint=self.grammar.shape.setting if self.grammar else None,
            **{name: values[name] for name in values_of(self, Decoding)},
        )
