import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import DecodeOptions, MachineOptions, route_options
from dllm_fast.cli.options import (
    ExampleOptions,
    ModelOptions,
    SearchOptions,
    TokenBudget,
)
from dllm_fast.cli.progress import live_answer
from dllm_fast.cli.queries import QueryFile
from dllm_fast.formats.answers import AnswerFile
from dllm_fast.formats.tables import Table, printable, show
from dllm_fast.routing.settings import Settings

if TYPE_CHECKING:
    from dllm_fast.models.model import Model
    from dllm_fast.routing.results import RouteResult

_BAR_WIDTH = 16


def command(
    *,
    context: Context,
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
    out: Annotated[
        Path | None,
        Option(
            help="With --queries, write plain answers to this .csv, .jsonl, .xlsx or .parquet. "
            "If it is cut short, the same command resumes."
        ),
    ] = None,
    token_budget: TokenBudget = None,
    like: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="Use this run's model, examples, prompt, sampler and best method."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole result as JSON.")] = False,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Answer a query from its most confident placement."""
    if decoding.blanks and "{input}" not in (decoding.template or "") and queries is None:
        query = query or ""  # plain infilling
    if (query is None) == (queries is None):
        raise ValueError("give either a query or --queries FILE")
    if queries is None and (out or token_budget):
        raise ValueError("--out and --token-budget go with --queries FILE")
    if out is not None and as_json:
        raise ValueError("choose --out for plain answers, or --json for whole results")
    file = None if out is None else AnswerFile(out)
    load_model: Callable[[], Model] = model.load
    if like is None:
        options = route_options(machine, decoding, search)
        pairs = examples.draw(decoding.seed, options)
    else:
        from dllm_fast.cli.like import read_like

        options, examples, pairs, load_model = read_like(
            like, context, model, machine, examples, decoding, search, queries
        )
    score = str(options.get("score") or Settings.score)

    def load() -> "Model":
        loaded = load_model()
        unplaced = like is not None and not pairs  # its places are among each row's own examples
        check_examples_fit(loaded, pairs, options | {"positions": None} if unplaced else options)
        return loaded

    if queries is not None:
        rows = QueryFile(queries, examples, load, pairs, options, token_budget)
        failures = rows.print_lines(as_json) if file is None else rows.write_rows(file)
        if failures:
            raise ValueError(f"{failures} of the queries failed; their lines hold an error")
    elif query is not None:
        loaded = load()
        with live_answer("Decoding") as (progress, on_pass):
            result = dllm_fast.route(
                loaded, query, pairs, progress=progress, on_pass=on_pass, **options
            )
        if as_json:
            print(json.dumps({"query": query, **result.to_dict()}))
        else:
            fields = "\n".join(f"{name}: {text}" for name, text in result.fields.items())
            print(printable(fields or result.text, keep="\n\t"), end="\n\n")
            show(_placements(result, score, options.get("gen_length") == "auto"))


def _placements(result: "RouteResult", score: str, automatic: bool) -> Table:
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
    notes = [f"* chosen; {result.forward_passes} forward passes"]
    if automatic or "gen_length" in result.settings:
        notes[0] += f"; length {result.gen_length}"
    if shares := result.winner.probabilities:
        notes.append(", ".join(f"{choice} {p:.1%}" for choice, p in shares.items()))
    return Table("", ("Position", f"{score.capitalize()} confidence", "Answer"), rows, notes)
