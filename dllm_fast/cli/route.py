import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.options import ExampleOptions, ModelOptions, SearchOptions
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.settings import DecodeOptions, MachineOptions, route_options
from dllm_fast.formats.tables import Table, printable, show
from dllm_fast.routing.settings import Settings

if TYPE_CHECKING:
    from dllm_fast.models.model import Model
    from dllm_fast.routing.results import RouteResult

_BAR_WIDTH = 16


def command(
    *,
    query: Annotated[str | None, Argument(help="The query's text.")] = None,
    model: ModelOptions,
    machine: MachineOptions,
    examples: ExampleOptions,
    queries: Annotated[
        Path | None,
        Option(
            help="Route each input of this file, or each line of a .txt, and print a JSON line "
            "each; - is standard input."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole result as JSON.")] = False,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Answer a query from its most confident placement."""
    if (query is None) == (queries is None):
        raise ValueError("give either a query or --queries FILE")
    options = route_options(machine, decoding, search)
    pairs = examples.draw(decoding.seed, options.get("template", Settings.template))

    @functools.cache
    def load() -> "Model":
        check_examples_fit(model.load(), pairs, options)
        return model.load()

    def answer(text: str) -> "RouteResult":
        loaded = load()
        with progress_bar("Decoding") as progress:
            return dllm_fast.route(loaded, text, pairs, progress=progress, **options)

    if queries is not None:
        from dllm_fast.prompts.prompt import PromptTooLong

        failures = 0
        for text in examples.queries(queries):
            try:
                outcome = answer(text).to_dict() if as_json else _without_traces(answer(text))
            except PromptTooLong as error:
                outcome, failures = {"error": str(error)}, failures + 1
            print(json.dumps({"query": text, **outcome}), flush=True)
        if failures:
            raise ValueError(f"{failures} of the queries were too long; their lines hold an error")
    elif query is not None:
        result = answer(query)
        if as_json:
            print(json.dumps({"query": query, **result.to_dict()}))
        else:
            print(printable(result.text, keep="\n\t"), end="\n\n")
            show(_placements(result, str(options.get("score", Settings.score))))


def _without_traces(result: "RouteResult") -> dict[str, Any]:
    """A trace is megabytes as JSON, so it is emptied before that is made of it."""
    emptied = [dataclasses.replace(p, trace=p.trace[:0]) for p in result.placements]
    outcome = dataclasses.replace(result, placements=emptied).to_dict()
    for placement in outcome["placements"]:
        del placement["trace"], placement["input_ids"]
    return outcome


def _placements(result: "RouteResult", score: str) -> Table:
    full, empty = "█░" if (sys.stdout.encoding or "utf").lower().startswith("utf") else "#."
    rows = []
    for placement in result.placements:
        label = f"{placement.position}{' *' * (placement.position == result.position)}"
        if placement.finished:
            value = placement.scores[score]
            bar = (full * round(value * _BAR_WIDTH)).ljust(_BAR_WIDTH, empty)
            text = placement.text if len(placement.text) <= 80 else placement.text[:77] + "..."
            rows.append((label, f"{value:.4f} {bar}", text))
        else:
            rows.append((label, "unfinished", ""))
    note = f"* chosen; {result.forward_passes} forward passes"
    return Table("", ("Position", f"{score.capitalize()} confidence", "Answer"), rows, [note])
