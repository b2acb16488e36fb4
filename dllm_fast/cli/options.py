"""Declares the flags that several commands share. A dataclass is a group of flags."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Context, Option

import dllm_fast
from dllm_fast.checks import check_int
from dllm_fast.formats.records import (
    common_system,
    example_keys,
    example_of,
    read_records,
    system_of,
)
from dllm_fast.formats.rows import Pairs
from dllm_fast.prompts.wording import (
    TEMPLATE,
    check_columns,
    checked_blanks,
    other_names,
    with_system,
)
from dllm_fast.search import SEARCHES, get_search

T = TypeVar("T")
MOST_UNASKED_SHOTS = 32  # each example adds a placement, and makes every placement longer
AllowCode = Annotated[
    bool, Option("--allow-code-execution", help="Let MBPP run the model's code on this machine.")
]
TokenBudget = Annotated[
    int | None,
    Option(min=1, help="Queries share a pass up to this many tokens. [default: by device]"),
]
Checkpoints = Annotated[
    str | None, Option(metavar="LIST", help="race: fractions of the steps. [default: every 1/16]")
]
LikeRun = Annotated[
    Path | None,
    Option(metavar="RUN", help="Use this run's model, examples, prompt, sampler and best method."),
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that typer sees each dataclass parameter as that dataclass's fields."""
    groups: dict[str, Any] = {}
    flat = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            fields = inspect.signature(groups[name]).parameters.values()
            flat += [field.replace(kind=field.KEYWORD_ONLY) for field in fields]
        else:
            flat.append(parameter)

    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    run.__doc__ = command.__doc__
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def typed_options(context: Context) -> set[str]:
    """Return the names of the flags on the command line, even those typed at their defaults."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def given(**values: Any) -> dict[str, Any]:
    """Return the values that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def listed(option: str, text: str | None, parse: Callable[[str], T]) -> list[T] | None:
    """Parse a flag's comma-separated numbers, or return None if the flag wasn't given."""
    try:
        return None if text is None else [parse(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers with commas between, got {text!r}") from None


def fraction(text: str) -> float:
    """Parse a number that is written as 0.25 or as 1/4."""
    try:
        return float(Fraction(text))
    except ArithmeticError as error:
        raise ValueError(text) from error


@dataclass(frozen=True)
class ModelOptions:
    """The flags that say which model to load, and how."""

    model: Annotated[
        str | None, Option(help="A hub id or a folder, of a model or a LoRA adapter; or pocket.")
    ] = None
    device: Annotated[str | None, Option(help="[default: cuda if there is one, else cpu]")] = None
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16, float16 or auto. [default: the checkpoint's]")
    ] = None
    quantize: Annotated[
        str | None,
        Option(help="w8a8, fp8 or int8, for a diffusion LM or ModernBERT. It can change answers."),
    ] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub id.")] = None
    base: Annotated[
        str | None, Option(help="An adapter's base model, in place of the one that it names.")
    ] = None
    no_compile: Annotated[
        bool, Option("--no-compile", help="On a GPU, use neither the compiler nor CUDA graphs.")
    ] = False

    @property
    def name(self) -> str:
        if self.model is None:
            raise ValueError("--model is needed: a hub id or a folder")
        return self.model

    @functools.cache  # noqa: B019 (a command has one model, and keeps it to the end)
    def load(self) -> "dllm_fast.Model":
        return dllm_fast.load(
            self.name,
            self.device,
            self.dtype,
            quantize=self.quantize,
            revision=self.revision,
            base=self.base,
            compile=False if self.no_compile else None,
        )


@dataclass(frozen=True)
class KeyOptions:
    input_key: Annotated[str, Option(help="The files' column of inputs.")] = "input"
    output_key: Annotated[str, Option(help="The files' column of outputs.")] = "output"


@dataclass(frozen=True)
class ExampleOptions(KeyOptions):
    """The flags that say which examples to use."""

    examples: Annotated[
        Path | None,
        Option(help="Examples, as JSONL, JSON, CSV, TSV, Parquet or xlsx; - is standard input."),
    ] = None
    shots: Annotated[
        int | None,
        Option(
            help="Draw this many of the examples, by --seed, so that they cover the classes. "
            f"[default: all, up to {MOST_UNASKED_SHOTS}]"
        ),
    ] = None

    def draw(self, seed: int, arguments: Mapping[str, Any]) -> tuple[Pairs, dict[str, Any]]:
        """Read the examples in the shape that `route`'s `arguments` need, and draw `--shots`.

        The arguments are returned too, with the examples' system message in the instruction.
        """
        from dllm_fast.evaluation.selection import warn_of_missing_classes
        from dllm_fast.tasks.classes import classes_among, covering
        from dllm_fast.tasks.task import permutation

        pairs, systems = self._read(arguments)
        order, choices = list(range(len(pairs))), arguments.get("choices")
        if self.shots is None:
            refuse_unasked_placements(len(pairs), arguments, "--shots N")
        else:
            check_int(
                f"with {len(pairs)} examples to draw from, --shots", self.shots, 0, len(pairs)
            )
            order = permutation(len(pairs), f"examples/{seed}")
            outputs = [pairs[i][-1] for i in order]
            classes = classes_among(outputs, choices)
            order = [order[i] for i in covering(outputs, classes, self.shots)]
            warn_of_missing_classes([pairs[i] for i in order], pairs, choices)
        return [pairs[i] for i in order], self._with_system(arguments, (systems[i] for i in order))

    def pool(self, arguments: Mapping[str, Any]) -> tuple[Pairs, dict[str, Any]]:
        """Return what `draw` does, but with all the examples, however many they are."""
        pairs, systems = self._read(arguments)
        return pairs, self._with_system(arguments, systems)

    def _read(self, arguments: Mapping[str, Any]) -> tuple[Pairs, list[str]]:
        """Return every example, and the system message of each."""
        template = arguments.get("template", TEMPLATE)
        blanks = checked_blanks(template, arguments.get("blanks"))
        names = other_names(template, blanks)
        _, *outputs = keys = example_keys(self.input_key, self.output_key, blanks)
        key = self.input_key if "{input}" in template else None  # blanks alone need no inputs
        records = (
            list(read_records(self.examples, keys if key else outputs)) if self.examples else []
        )
        pairs = [example_of(record, key, outputs, names) for record in records]
        check_columns({record.where: pair[0] for record, pair in zip(records, pairs, strict=True)})
        return pairs, [system_of(record, names) for record in records]

    def _with_system(self, arguments: Mapping[str, Any], systems: Iterable[str]) -> dict[str, Any]:
        arguments = dict(arguments)
        if system := common_system(self.examples, systems):
            arguments["instruction"] = with_system(arguments.get("instruction", ""), system)
        return arguments


def refuse_unasked_placements(shots: int, arguments: Mapping[str, Any], draw: str) -> None:
    """Refuse to route among all the rows of a large file. `draw` has the flags that pick a few."""
    if shots > MOST_UNASKED_SHOTS and arguments.get("positions") is None:
        raise ValueError(
            f"{shots:,} examples would make {shots + 1:,} long placements of each query, and more "
            f"than {MOST_UNASKED_SHOTS + 1} must be asked for; give {draw} to draw N of them, or "
            "use route --fit to learn labels from them all"
        )


@dataclass(frozen=True)
class SearchOptions:
    """The flags that name a search and change its settings."""

    search: Annotated[
        str | None,
        Option(
            help="exhaustive, best_first, beam, race, or a calibration file. [default: exhaustive]"
        ),
    ] = None
    width: Annotated[int | None, Option(help="best_first: rows at once. [default: 1]")] = None
    keep: Annotated[int | None, Option(help="beam: placements kept. [default: 2]")] = None
    after: Annotated[
        float | None,
        Option(parser=fraction, metavar="FRACTION", help="beam: when to cut. [default: 1/4]"),
    ] = None
    margin: Annotated[float | None, Option(help="race: how far one may trail. [default: 0.02]")] = (
        None
    )
    checkpoints: Checkpoints = None

    def arguments(self) -> dict[str, Any]:
        """Return `route`'s argument `search`, or no argument if `--search` wasn't given."""
        search: Any = get_search(self.search)
        checkpoints = listed("--checkpoints", self.checkpoints, fraction)
        changes = given(width=self.width, keep=self.keep, after=self.after, margin=self.margin)
        changes |= given(checkpoints=checkpoints)
        for name in changes:
            if self.search not in SEARCHES or not hasattr(search, name):
                chosen = self.search or "exhaustive"
                raise ValueError(f"--{name} does not apply to --search {chosen}")
        return {"search": dataclasses.replace(search, **changes)} if self.search else {}
