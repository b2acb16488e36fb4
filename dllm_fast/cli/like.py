"""`--like`: what a stored run was made with, under the options that were given."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from typer import Context

from dllm_fast.cli.flags import DecodeOptions, MachineOptions
from dllm_fast.cli.options import ExampleOptions, ModelOptions, SearchOptions, typed_options
from dllm_fast.declare import is_function
from dllm_fast.evaluation.runs import Run, read_run
from dllm_fast.extras import load_function
from dllm_fast.models.identity import differing_part

if TYPE_CHECKING:
    from dllm_fast.models.model import Model


class Like(NamedTuple):
    options: dict[str, Any]  # of `route`
    keys: ExampleOptions
    pairs: list[tuple[str, ...]]
    load_model: Callable[[], "Model"]


def read_like(
    folder: Path,
    context: Context,
    model: ModelOptions,
    machine: MachineOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
    queries: Path | None = None,
) -> Like:
    run, typed = read_run(folder), typed_options(context)
    shown = (examples.examples, examples.shots) != (None, None)
    order = None
    if decoding.order and is_function(run.settings["sampler"]["order"]):  # it has just the name
        order = load_function("--order", decoding.order)[1]
        decoding = dataclasses.replace(decoding, order=None)
    if any(group != type(group)() for group in (decoding, search)) or (
        shown and not run.settings["own_examples"]
    ):
        raise ValueError("--like brings its own examples and settings; drop those options")
    options = run.like(order=order) | machine.arguments()
    examples = same_columns(run, examples, typed, queries)
    stored = options.pop("examples")
    pairs = examples.draw(run.settings["seed"], options) or stored
    return Like(options, examples, pairs, functools.partial(same_model, run, model))


def same_columns(
    run: Run, keys: ExampleOptions, typed: Collection[str], queries: Path | None
) -> ExampleOptions:
    """`typed` are the names of the options that were given. Plain text has no columns."""
    if queries is not None and ".txt" in Path(queries.name.lower()).suffixes:
        return keys
    stored = run.manifest["columns"]
    repeated: dict[str, Any] = {name: key for name, key in stored.items() if name not in typed}
    return dataclasses.replace(keys, **repeated)


def same_model(run: Run, given: ModelOptions) -> "Model":
    """Load the run's model. Another `--model` keeps only the run's dtype and quantisation."""
    stored = run.manifest["loading"]
    kept = ["dtype", "quantize"]
    if given.model in (None, stored.get("name")):
        kept += ["revision", "base"]
    repeated: dict[str, Any] = {name: getattr(given, name) or stored.get(name) for name in kept}
    if not (name := given.model or stored.get("name")):
        raise ValueError(f"the model of {run.folder} was built in Python; name one with --model")
    try:
        model = dataclasses.replace(given, model=name, **repeated).load()
    except ValueError as error:
        if given.model is not None:
            raise
        cause = f"the model of {run.folder} can't be loaded: {error}"
        raise ValueError(f"{cause}; say where it is with --model") from None

    then = run.settings
    part = differing_part(then["model"], then["fingerprint"], model.name, model.fingerprint)
    if part or then["dtype"] not in ("", model.dtype):
        warnings.warn(
            f"the run measured {then['model']}, and this model differs in its {part or 'dtype'}; "
            "its verdict may not hold",
            stacklevel=1,
        )
    return model
