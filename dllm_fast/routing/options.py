"""`Options`: the settings as a user gave them, checked as far as they can be without a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dllm_fast.checks import SettingError, blaming, check_bool, check_choice, check_int
from dllm_fast.declare import check_switches, is_function
from dllm_fast.decoding.sampler import Length, Sampler, given_values, stored_values
from dllm_fast.decoding.scores import SCORES
from dllm_fast.decoding.shapes import AnswerShape, regex_shape, schema_shape
from dllm_fast.prompts.wording import checked_blanks
from dllm_fast.routing.settings import METHODS, Settings, extractor
from dllm_fast.search import get_search
from dllm_fast.search.searches import Exhaustive

# The settings of a sampler that apply to choices and likelihoods, which decode nothing.
SCORING_SETTINGS = ("seed", "guidance", "share_examples")


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """What the user said, and nothing else. `resolve` turns it into a `Plan`.

    None means that `chat`, `steps`, `search` or `positions` was not given, and `Sampler.given`
    tells the same of the sampler's shortcuts. Options that compare equal give the same plan.
    """

    @classmethod
    def read(cls, **arguments: Any) -> Self:
        """Build options from a public call's arguments.

        A search's name or file and a schema are parsed here, so that each query needn't do it.
        """
        if arguments.get("search") is not None:
            arguments["search"] = get_search(arguments["search"])
        if arguments.get("schema") is not None:
            arguments["schema"] = schema_shape(arguments["schema"])
        for name in ("choices", "positions", "stop"):  # the caller may change a list afterwards
            if isinstance(arguments.get(name), list):
                arguments[name] = list(arguments[name])
        template = arguments.get("template", cls.template)
        arguments["blanks"] = checked_blanks(template, arguments.get("blanks"))
        options = cls(**arguments)
        # A given template may equal the default, and then only `chat` tells the options apart.
        if options.chat is None and options.has_own_format:
            return replace(options, chat=False)
        return options

    def __post_init__(self) -> None:
        from dllm_fast.ops.backends import BACKENDS  # it imports torch, which `--help` must not

        if not isinstance(self.sampler, Sampler):
            message = f"sampler must be a dllm_fast.Sampler, got {self.sampler!r:.80}"
            raise SettingError("sampler", message)
        if is_function(order := self.sampler.order):
            message = f"order {order!r} is only the name of a function; give the function"
            raise SettingError("order", message)
        check_switches(self)
        if self.chat is not None:
            check_bool("chat", self.chat)
        self._check_length()
        if self.score is not None and not callable(self.score):
            check_choice("score", self.score, SCORES)
        if self.weigh is not None:
            check_choice("weigh", self.weigh, ("contrast", *METHODS))
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)
        if self.max_rows is not None:
            name, least = (
                ("with guidance, max_rows", 2) if self.sampler.guidance else ("max_rows", 1)
            )
            with blaming("max_rows"):
                check_int(name, self.max_rows, least)
        if self.vote is not None:
            extractor(self.vote)
        if (cause := self.needs_every_placement) and get_search(self.search) != Exhaustive():
            message = f"{cause} needs every placement, so search must be 'exhaustive'"
            raise SettingError("search", message)
        if self.choices is not None:
            self._check_choices(self.choices)
        if (shape := self.shape) is not None:
            self._check_constrained(shape.setting)

    @property
    def shape(self) -> AnswerShape | None:
        """The schema or the pattern that an answer must match, if there is one."""
        if self.schema is not None:
            return schema_shape(self.schema)
        return None if self.regex is None else regex_shape(self.regex)

    @property
    def needs_every_placement(self) -> str | None:
        """The setting, if there is one, that needs every placement to finish."""
        if self.vote is not None:
            return "vote"
        if self.choices is not None:
            return "choices"
        return "a score function" if callable(self.score) else None

    def static(self) -> Self:
        """Return these options for one unscored decode with the query last."""
        return replace(self, positions=[-1], score=None, search=Exhaustive(), vote=None)

    def _check_length(self) -> None:
        from dllm_fast.decoding.schedule import MAX_LENGTH, MAX_STEPS

        if not isinstance(self.gen_length, str):
            check_int("gen_length", self.gen_length, 1, MAX_LENGTH)
        elif self.gen_length != "auto":
            message = f'gen_length must be an integer or "auto", got {self.gen_length!r:.80}'
            raise SettingError("gen_length", message)
        if self.steps is not None:
            check_int("steps", self.steps, 1, MAX_STEPS)
        if self.blanks:
            if self.chat or self.choices is not None:
                other = "chat=True replaces the template" if self.chat else "choices fill one"
                message = f"blanks can't apply, since {other}; drop one of the two"
                raise SettingError("blanks", message)
            length_of_blanks(self.gen_length, self.blanks.values())

    def _check_constrained(self, name: str) -> None:
        order = stored_values(self.sampler)["order"]
        conflicts = {
            "regex": (name == "schema" and self.regex is not None, "says what the answer is"),
            "choices": (self.choices is not None, "says what the answer is"),
            "blanks": (self.blanks, "is for an answer in one piece"),
            f"order {order!r}": (
                order not in (Sampler.order, "left"),
                "commits tokens from the left",
            ),
            "ban_eos": (self.sampler.ban_eos, "decides where the answer may end"),
            "defer_eos": (self.sampler.defer_eos, "decides where the answer may end"),
        }
        for other, (given, reason) in conflicts.items():
            if given:
                message = f"{name} {reason}, so {other} can't apply; drop one of the two"
                raise SettingError(name, message)

    def _check_choices(self, choices: Sequence[str]) -> None:
        is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
        if not is_list or not choices or not all(map(_is_text, choices)):
            message = f"choices must be a list of one or more texts, got {choices!r:.80}"
            raise SettingError("choices", message)
        for name, value in given_values(self.sampler).items():
            implied = name == "cache" and value == "examples" and self.sampler.share_examples
            if name not in SCORING_SETTINGS and value != getattr(Sampler, name) and not implied:
                message = f"choices are weighed and not decoded, so {name} can't apply"
                raise SettingError("choices", message)


def _is_text(choice: object) -> bool:
    return isinstance(choice, str) and bool(choice.strip())


def length_of_blanks(gen_length: Length, lengths: Iterable[int]) -> int:
    """Return the total length of some blanks, and refuse a `gen_length` that contradicts it."""
    from dllm_fast.ops.step import MAX_LENGTH

    total = sum(lengths)
    with blaming("blanks"):
        check_int("the length of all blanks", total, 1, MAX_LENGTH)
    if gen_length not in (Settings.gen_length, total):
        message = f"the blanks set the length, at {total}; drop gen_length={gen_length!r}"
        raise SettingError("gen_length", message)
    return total
