"""Sets up `route` and `serve`, either from their flags or from the run that `--like` names."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from typer import Context

import dllm_fast
from dllm_fast.cli.flags import MACHINE_SETTINGS, DecodeOptions, route_arguments
from dllm_fast.cli.options import ExampleOptions, ModelOptions, SearchOptions, given, typed_options
from dllm_fast.declare import is_function
from dllm_fast.extras import load_function
from dllm_fast.models.identity import differing_part


class RouteSetup(NamedTuple):
    """Everything that a command needs in order to route its queries."""

    arguments: dict[str, Any]  # the keyword arguments of `route`
    keys: ExampleOptions  # names the files' columns
    examples: list[tuple[str, ...]]
    load_model: Callable[[], "dllm_fast.Model"]


def route_setup(
    like: Path | None,
    context: Context,
    model: ModelOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
    queries: Path | None = None,
    lone_query: bool = False,
) -> RouteSetup:
    """Return what the flags say or, with `like`, what that run was made with.

    With `like`, flags may still change the model, the machine's settings and the column names.
    A `lone_query` is typed on the command line, so it can't bring examples of its own.
    """
    if like is None:
        arguments = route_arguments(decoding, search)
        pairs, arguments = examples.draw(decoding.seed or 0, arguments)
        return RouteSetup(arguments, examples, pairs, model.load)

    run = dllm_fast.evaluation.read_run(like)
    machine = {name: getattr(decoding, name) for name in MACHINE_SETTINGS}
    order = None
    if decoding.order and is_function(run.settings["sampler"]["order"]):  # a run has just its name
        order = load_function("--order", decoding.order)[1]
        decoding = dataclasses.replace(decoding, order=None)
    has_settings = decoding != type(decoding)(**machine) or search != SearchOptions()
    has_examples = (examples.examples, examples.shots) != (None, None)
    if has_settings or (has_examples and not run.settings["own_examples"]):
        raise ValueError("--like brings its own examples and settings; drop those options")
    if (
        lone_query
        and run.settings["own_examples"]
        and not (has_examples or run.manifest["examples"])
    ):
        raise ValueError(
            f"each query of {like} brought its own examples, so the run has none to repeat; give "
            f"this query {run.settings['shots']} with --examples"
        )
    arguments = run.like(order=order) | given(**machine)
    if queries is None or ".txt" not in Path(queries.name.lower()).suffixes:  # text has no columns
        typed = typed_options(context)
        keys: dict[str, Any] = {n: x for n, x in run.manifest["columns"].items() if n not in typed}
        examples = dataclasses.replace(examples, **keys)
    stored = arguments.pop("examples")
    pairs, arguments = examples.draw(run.settings["seed"], arguments)
    return RouteSetup(
        arguments, examples, pairs or stored, functools.partial(same_model, run, model)
    )


def same_model(run: "dllm_fast.evaluation.Run", flags: ModelOptions) -> "dllm_fast.Model":
    """Load the run's model. Another `--model` keeps only the run's dtype and quantisation."""
    stored = run.manifest["loading"]
    kept = ["dtype", "quantize"]
    if flags.model in (None, stored.get("name")):
        kept += ["revision", "base"]
    repeated: dict[str, Any] = {name: getattr(flags, name) or stored.get(name) for name in kept}
    name = flags.model or stored.get("name")
    if not name:
        raise ValueError(f"the model of {run.folder} was built in Python; name one with --model")
    try:
        model = dataclasses.replace(flags, model=name, **repeated).load()
    except ValueError as error:
        if flags.model is not None:
            raise
        cause = f"the model of {run.folder} can't be loaded: {error}"
        raise ValueError(f"{cause}; say where it is with --model") from None

    then = run.settings
    part = differing_part(then["model"], then["fingerprint"], model.name, model.fingerprint)
    if part or then["dtype"] not in ("", model.dtype):
        change = (
            f"the run measured {then['model']}, and this model differs in its {part or 'dtype'}"
        )
        if not any(getattr(flags, name) for name in ("model", *kept)):  # nobody asked for another
            raise ValueError(f"{change}; run eval again, or name it with --model to use it anyway")
        warnings.warn(f"{change}; its verdict may not hold", stacklevel=1)
    return model
