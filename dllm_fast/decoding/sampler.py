"""The settings of a decode: `Sampler`, and the others that shape a trace."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any, Literal

from dllm_fast.checks import SettingError, check_choice, check_int, check_real
from dllm_fast.declare import (
    check_switches,
    documented,
    function_name,
    is_function,
    setting,
    values_of,
)
from dllm_fast.decoding.scores import SCORES

if TYPE_CHECKING:
    from torch import Tensor

Length = int | Literal["auto"]
Order = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]

# The settings that `fast` picks unless they are given. By default each of them is off.
SHORTCUTS = ("block_length", "threshold", "cache", "share_examples", "stop_early")


def steps_within(most: int | None, length: int, block_length: int | None) -> int:
    """Return the steps of an automatic length: at most one a position, and at least one a block."""
    return max(min(most or length, length), math.ceil(length / (block_length or length)))


def _noting_given(kind: Any) -> Any:
    """Make the constructor note which shortcuts it was given, even at their defaults.

    `dataclasses.replace` passes every field, and with them the original's `_given`.
    """
    init = kind.__init__

    @functools.wraps(init)
    def noting(self: Any, *, _given: Sequence[str] | None = None, **keywords: Any) -> None:
        init(self, **keywords)
        named = keywords if _given is None else _given
        changed = [name for name in SHORTCUTS if getattr(self, name) != getattr(kind, name)]
        vars(self)["_given"] = tuple(name for name in SHORTCUTS if name in (*named, *changed))

    kind.__init__ = noting
    return kind


@documented
@_noting_given
@dataclass(frozen=True, kw_only=True, eq=False)
class Sampler:
    """How each pass picks tokens and positions. The default is greedy, exact and KV-free.

    Routing scores always come from the model's own softmax, whatever is set here.

    >>> Sampler(block_length=32, threshold=0.9, cache="examples").order
    'confidence'
    """

    order: str | Order = setting(
        "confidence",
        "Which positions go first: confidence, margin, entropy, random or left.",
        in_python="In Python, also a function of (confidence, tokens, masked), each [B, G], that "
        "returns each position's priority; the highest goes first, and of equals the most "
        "confident.",
    )
    block_length: int | None = setting(
        None, "Fill the answer left to right in blocks of this length; the last may be shorter."
    )
    threshold: float | None = setting(
        None,
        "Instead of a fixed schedule, commit every position whose token has at least this "
        "probability, and always at least one.",
    )
    temperature: float = setting(0.0, "0 takes the best token; above 0, tokens are drawn.")
    top_p: float | None = setting(
        None, "Keep the fewest best tokens whose probabilities add up to more than this."
    )
    top_k: int | None = setting(
        None, "Keep this many best tokens. Both filters change the order even at temperature 0."
    )
    seed: int | None = setting(None, "Fixes every random draw.")
    guidance: float = setting(
        0.0, "Classifier-free guidance w, as cond + w (cond - uncond). It doubles the rows."
    )
    ban_eos: bool = setting(False, "Never commit the end-of-text token.")
    defer_eos: bool = setting(False, "Positions that predict end-of-text or end-of-turn go last.")
    cache: str | None = setting(
        None,
        'Keep keys and values, and compute only the query and its answer ("examples"), the '
        'current block ("block"), or the first when a block starts and the second within it '
        '("nested"). Answers may change.',
    )
    share_examples: bool = setting(
        False,
        "Compute the examples once for all placements and queries that have them, in place of each "
        'row\'s first whole pass. It implies the "examples" cache, or goes with "nested". Answers '
        "may change.",
    )
    refresh_every: int | None = setting(
        None, "With a cache, compute the whole row at least once in this many passes."
    )
    stop_early: bool = setting(
        False, "End a placement once its text, up to the first EOS or stop string, is committed."
    )
    _given: InitVar[tuple[str, ...]] = ()  # not a field, yet `dataclasses.replace` passes it on

    def __post_init__(self, _given: tuple[str, ...]) -> None:
        if not (callable(self.order) or is_function(self.order)):
            check_choice("order", self.order, ("confidence", "margin", "entropy", "random", "left"))
        check_real("temperature", self.temperature, 0)
        check_real("guidance", self.guidance, 0)
        check_switches(self)
        for name, low in (("block_length", 1), ("top_k", 1), ("seed", 0), ("refresh_every", 1)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), low)
        if self.threshold is not None:
            check_real("threshold", self.threshold, 0, 1)
        if self.top_p is not None:
            check_real("top_p", self.top_p, 0, 1, open_low=True)
        if self.share_examples and self.cache == "block":
            raise SettingError(
                "share_examples",
                'share_examples can\'t go with cache="block", which computes the examples again '
                'for every block; use cache="nested"',
            )
        if self.cache is not None:
            check_choice("cache", self.cache, ("examples", "block", "nested"))
        elif self.refresh_every is not None and not self.share_examples:
            message = "refresh_every needs a cache; with none, every pass is whole"
            raise SettingError("refresh_every", message)

    @property
    def given(self) -> tuple[str, ...]:
        """The shortcuts that were passed, even as None or False. `fast` leaves those alone.

        Samplers are equal only if this is too. `dataclasses.replace` keeps it, and adds the
        shortcuts that it switches on.

        >>> Sampler(threshold=None).given, Sampler(threshold=None) == Sampler()
        (('threshold',), False)
        """
        return vars(self)["_given"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sampler) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


def complete_sampler(values: Mapping[str, Any]) -> Sampler:
    """Return a sampler that is given every setting, so that nothing is left for `fast` to pick."""
    return Sampler(**values_of(Sampler(), Sampler) | dict(values))


def given_values(sampler: Sampler) -> dict[str, Any]:
    """Return the sampler's settings, without the shortcuts that were not given."""
    values = values_of(sampler, Sampler).items()
    return {name: x for name, x in values if name in sampler.given or name not in SHORTCUTS}


def stored_values(sampler: Sampler) -> dict[str, Any]:
    """Return the settings as runs and calibrations store them: a user's order is only its name."""
    order = function_name(sampler.order) if callable(sampler.order) else sampler.order
    return values_of(sampler, Sampler) | {"order": order}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The settings that shape a query's traces. A calibration holds only for their values."""

    gen_length: Length = setting(
        256, 'Answer positions, at most 4,096, or "auto" to find a length for each query.'
    )
    steps: int | None = setting(None, "By default the length. It has no effect under a threshold.")
    sampler: Sampler = setting(Sampler(), "How tokens and positions are picked.")
    score: str | Callable[[Any], float] | None = setting(
        "average",
        f"The confidence that picks the winner: {', '.join(SCORES)}.",
        in_python="In Python, also a function of a finished placement; the highest wins.",
    )
    positions: Sequence[int] | None = setting(
        None, "Consider only these placements; -1 is the last."
    )
