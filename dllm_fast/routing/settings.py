"""Every setting of `route`, checked as far as it can be without a model."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypedDict, TypeVar

from dllm_fast.checks import check_bool, check_choice, check_int
from dllm_fast.declare import is_function, setting, with_section
from dllm_fast.decoding.sampler import Decoding, Length, Sampler, as_stored
from dllm_fast.decoding.scores import SCORES
from dllm_fast.decoding.shapes import AnswerShape, SchemaLike, regex_shape, schema_shape
from dllm_fast.prompts.wording import Wording, checked_blanks
from dllm_fast.search import SearchLike, describe, get_search
from dllm_fast.search.searches import Exhaustive

if TYPE_CHECKING:
    from dllm_fast.routing.placement import Placement

P = ParamSpec("P")
T = TypeVar("T")
Scoring: TypeAlias = "str | Callable[[Placement], float] | None"
Extract = Callable[[str], Hashable | None]
METHODS = ("bound", "chain", "confident")  # of estimating a likelihood


@dataclass(frozen=True, kw_only=True)
class Settings(Wording, Decoding):
    """A field here, or in `Wording`, `Decoding` or `Sampler`, is a setting everywhere."""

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
        "the last. In Python, also a function from the text to the final answer, or to None for "
        "no answer.",
    )
    choices: Sequence[str] | None = setting(
        None, "The answer is one of these, and each gets a probability. They set the length."
    )
    weigh: str | None = setting(
        None,
        "How choices are weighed: by their likelihood, as bound, chain or confident estimates it, "
        "or by contrast, which sets choices of unequal lengths against an empty query. By default "
        "by contrast.",
    )
    schema: SchemaLike | None = setting(
        None,
        "The answer is JSON that matches this JSON schema, and is committed from the left. In "
        "Python, a dict or a pydantic model; the result's `parsed` has the value.",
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

    def __post_init__(self) -> None:
        # These bring torch, which the command's --help must not wait for.
        from dllm_fast.decoding.schedule import resolve_length, resolve_steps
        from dllm_fast.ops.backends import BACKENDS

        if not isinstance(self.sampler, Sampler):
            raise ValueError(f"sampler must be a dllm_fast.Sampler, got {self.sampler!r:.80}")
        if is_function(order := self.sampler.order):
            raise ValueError(f"order {order!r} is only the name of a function; give the function")
        check_bool("chat", self.chat)
        check_bool("fast", self.fast)
        gen_length = resolve_length(self.gen_length)
        if blanks := checked_blanks(self.template, self.blanks):
            if self.chat or self.choices is not None:
                other = "chat=True replaces the template" if self.chat else "choices fill one"
                raise ValueError(f"blanks can't apply, since {other}; drop one of the two")
            gen_length = length_of_blanks(gen_length, blanks.values())
        # What `fast` may choose stays unset, until a request does.
        steps = resolve_steps(gen_length, self.steps, self.sampler)
        steps = None if self.fast and self.steps is None else steps
        search = None if self.fast and self.search is None else get_search(self.search)
        if self.score is not None and not callable(self.score):
            check_choice("score", self.score, SCORES)
        if self.weigh is not None:
            check_choice("weigh", self.weigh, ("contrast", *METHODS))
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)
        if self.max_rows is not None:
            name = "with guidance, max_rows" if self.sampler.guidance else "max_rows"
            check_int(name, self.max_rows, self.twins)
        if self.vote is not None:
            extractor(self.vote)
        if (cause := self.needs_every_placement) and not isinstance(search, Exhaustive | None):
            raise ValueError(f"{cause} needs every placement, so search must be 'exhaustive'")
        resolved: dict[str, Any] = {"gen_length": gen_length, "steps": steps, "search": search}
        resolved["blanks"] = blanks
        if self.choices is not None:
            resolved["choices"] = self._checked_choices(self.choices)
        if self.schema is not None:
            resolved["schema"] = schema_shape(self.schema)
        for name, value in resolved.items():
            object.__setattr__(self, name, value)
        if self.shape is not None:
            self._check_constrained(self.shape.setting)

    @functools.cached_property
    def shape(self) -> AnswerShape | None:
        """What an answer must match."""
        if self.schema is not None:
            return schema_shape(self.schema)
        return None if self.regex is None else regex_shape(self.regex)

    def _check_constrained(self, name: str) -> None:
        sampler = as_stored(self.sampler)
        reasons = {
            "regex": (name == "schema" and self.regex is not None, "says what the answer is"),
            "choices": (self.choices is not None, "says what the answer is"),
            "blanks": (self.blanks, "is for an answer in one piece"),
            f"order {sampler.order!r}": (
                sampler.order not in (Sampler.order, "left"),
                "commits tokens from the left",
            ),
            "ban_eos": (sampler.ban_eos, "decides where the answer may end"),
            "defer_eos": (sampler.defer_eos, "decides where the answer may end"),
        }
        for other, (given, reason) in reasons.items():
            if given:
                raise ValueError(f"{name} {reason}, so {other} can't apply; drop one of the two")

    def _checked_choices(self, choices: Sequence[str]) -> tuple[str, ...]:
        texts = not isinstance(choices, str) and isinstance(choices, Sequence)
        if not (
            texts and len(choices) > 1 and all(isinstance(c, str) and c.strip() for c in choices)
        ):
            raise ValueError(f"choices must be a list of two or more texts, got {choices!r:.80}")
        plain = Sampler(share_examples=self.sampler.share_examples)
        for field in dataclasses.fields(Sampler):
            changed = getattr(self.sampler, field.name) != getattr(plain, field.name)
            if changed and field.name not in ("seed", "guidance"):
                raise ValueError(
                    f"choices are weighed and not decoded, so {field.name} can't apply"
                )
        return tuple(choices)

    @property
    def needs_every_placement(self) -> str | None:
        """The setting that does, if any."""
        own_score = callable(self.score) or None
        wholes = {"vote": self.vote, "choices": self.choices, "a score function": own_score}
        return next((name for name, value in wholes.items() if value is not None), None)

    @property
    def twins(self) -> int:
        """Rows that one placement takes in a pass."""
        return 2 if self.sampler.guidance else 1

    def static(self, position: int = -1, score: str | None = None) -> "Settings":
        """The same for one placement."""
        return dataclasses.replace(
            self, positions=[position], score=score, search="exhaustive", vote=None
        )

    def stored(self) -> dict[str, Any]:
        """What a run keeps."""
        return _stored(vars(self))


class DecodingKeywords(TypedDict, total=False):
    """For type checkers: the settings that a calibration takes."""

    gen_length: Length
    steps: int | None
    template: str
    blanks: Mapping[str, int] | None
    separator: str
    instruction: str
    stop: str | Sequence[str] | None
    chat: bool
    schema: SchemaLike | None
    regex: str | None
    sampler: Sampler
    score: Scoring
    positions: Sequence[int] | None
    max_rows: int | None
    backend: str | None
    fast: bool


class Keywords(DecodingKeywords, total=False):
    """And all of them. A test holds these, and each public call's keywords, to `Settings`."""

    search: SearchLike | None
    vote: str | Extract | None
    choices: Sequence[str] | None
    weigh: str | None


FIELDS = dataclasses.fields(Settings)
NAMES = frozenset(field.name for field in FIELDS)
SAMPLER_NAMES = frozenset(field.name for field in dataclasses.fields(Sampler))


def length_of_blanks(gen_length: Length, lengths: Iterable[int]) -> int:
    from dllm_fast.ops.step import MAX_LENGTH

    check_int("the length of all blanks", total := sum(lengths), 1, MAX_LENGTH)
    if gen_length not in (Settings.gen_length, total):
        raise ValueError(f"the blanks set the length, at {total}; drop gen_length={gen_length!r}")
    return total


def extractor(vote: str | Extract) -> Extract:
    if callable(vote):
        return vote
    from dllm_fast.tasks import TASKS  # by name alone; tasks know nothing of routing

    by_name = {"text": TASKS["custom"], **TASKS}
    check_choice("vote", vote, by_name)
    return by_name[vote].extract


def name_of(value: Any) -> Any:
    """A function is stored by its name."""
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value


def _stored(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {field.name: name_of(values[field.name]) for field in FIELDS if field.metadata["stored"]}
    return as_json(kept) | {"schema": kept["schema"] and kept["schema"].given}


def as_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `route`, with the sampler and any search spelled out."""
    spelled = {"sampler": dataclasses.asdict(as_stored(arguments["sampler"]))}
    if "search" in arguments:
        spelled["search"] = describe(get_search(arguments["search"]))
    return {**arguments, **spelled}


def defaults() -> dict[str, Any]:
    """Each setting's default, as a run would keep it."""
    return _stored({field.name: field.default for field in FIELDS})


def from_flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `route`, from ones in which the sampler's stand beside the rest."""
    own = SAMPLER_NAMES
    sampler = Sampler(**{name: value for name, value in values.items() if name in own})
    return {name: value for name, value in values.items() if name not in own} | {"sampler": sampler}


def settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in NAMES}


def check_names(call: str, given: Iterable[object], known: Collection[str]) -> None:
    for name in (str(name) for name in given if name not in known):
        if name in SAMPLER_NAMES and "sampler" in known:
            advice = f"; write sampler=Sampler({name}=...)"
        elif name in NAMES:
            advice = "; it is a setting of route()"
        else:
            offered = [*known, *(SAMPLER_NAMES if "sampler" in known else ())]
            nearest = difflib.get_close_matches(name, offered, 1, 0.4)
            spelled = (n if n in known else f"sampler=Sampler({n}=...)" for n in nearest)
            advice = "".join(f"; did you mean {spelling!r}?" for spelling in spelled)
        raise TypeError(f"{call} takes no {name!r}{advice}")


def takes_settings(function: Callable[P, T]) -> Callable[P, T]:
    """List a call's settings in its docstring, and answer a misspelt one with the nearest."""
    parameters = inspect.signature(function).parameters.values()
    known = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):  # `**settings: Unpack[...]`
        known |= NAMES
    call = f"{function.__qualname__.removesuffix('.__init__')}()"

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        check_names(call, keywords, known)
        return function(*arguments, **keywords)

    if function.__name__ == "route":  # the others' docstrings point to it
        checked.__doc__ = with_section(function.__doc__, "Settings", FIELDS)
    return checked
