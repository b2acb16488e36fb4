"""`dllm-fast route`: answers one query, or each query of a file."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.fit import Fitting, LabelledFile
from dllm_fast.cli.flags import DecodeOptions
from dllm_fast.cli.like import RouteSetup, route_setup
from dllm_fast.cli.options import ExampleOptions, LikeRun, ModelOptions, SearchOptions, TokenBudget
from dllm_fast.cli.progress import live_answer
from dllm_fast.cli.queries import QueryFile
from dllm_fast.formats.answers import AnswerFile
from dllm_fast.formats.tables import Table, printable, show
from dllm_fast.routing.settings import Settings

_BAR_WIDTH = 16


def command(
    *,
    context: Context,
    query: Annotated[str | None, Argument(help="The query's text.")] = None,
    model: ModelOptions,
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
    fit: Annotated[
        bool,
        Option(
            "--fit",
            help="Learn labels from all of --examples, and give each query one of those labels.",
        ),
    ] = False,
    token_budget: TokenBudget = None,
    like: LikeRun = None,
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
    fitting = None
    if fit:
        if like is not None:
            raise ValueError("--like repeats a run's method, so --fit can't apply; drop one")
        fitting = Fitting.read(examples, decoding, search, token_budget)
        setup = RouteSetup(fitting.as_choices, examples, [], model.load)
    else:
        is_lone = query is not None
        setup = route_setup(like, context, model, examples, decoding, search, queries, is_lone)

    if queries is not None:
        arguments, keys, pairs, load_model = setup
        common = queries, keys, load_model, pairs, arguments, token_budget
        rows = QueryFile(*common) if fitting is None else LabelledFile(*common, fitting)
        failures = rows.print_lines(as_json) if file is None else rows.write_rows(file)
        if failures:
            raise ValueError(f"{failures} of the queries failed; their lines hold an error")
    elif query is not None:
        result = _routed(query, setup) if fitting is None else fitting.label(model.load(), query)
        if as_json:
            print(json.dumps({"query": query, **result.to_dict()}))
        else:
            _print_answer(result, setup.arguments, adjustable=like is None)


def _routed(query: str, setup: RouteSetup) -> "dllm_fast.RouteResult":
    arguments, _, pairs, load_model = setup
    model = load_model()
    check_examples_fit(model, pairs, arguments)
    with live_answer("Decoding") as (progress, on_pass):
        return dllm_fast.route(model, query, pairs, progress=progress, on_pass=on_pass, **arguments)


def _print_answer(
    result: "dllm_fast.RouteResult", arguments: Mapping[str, Any], adjustable: bool
) -> None:
    """Print the answer and its placements. The length is `adjustable` if a flag may set it."""
    fields = "\n".join(f"{name}: {text}" for name, text in result.fields.items())
    print(printable(fields or result.text, keep="\n\t"), end="\n\n")
    automatic = arguments.get("gen_length") == "auto"
    show(_placements(result, str(arguments.get("score") or Settings.score), automatic))
    if result.winner.finish_reason == "length":
        cure = "; lengthen the --blank" if result.fields else "; raise --gen-length"
        cure = cure if adjustable and not automatic else ""
        print(f"The answer ran out of masks, so it may be cut short{cure}.")
    elif mismatch := result.winner._mismatch:
        print(printable(f"The answer doesn't match the schema: {mismatch}"))


def _placements(result: "dllm_fast.RouteResult", score: str, automatic: bool) -> Table:
    """Return a table of each placement's score and answer, with the winner marked."""
    full, empty = "█░" if (sys.stdout.encoding or "utf").lower().startswith("utf") else "#."
    rows = []
    for placement in result.placements:
        label = str(placement.position) + (" *" if placement.position == result.position else "")
        if placement.finished:
            value = placement.scores[score]
            bar = (full * round(value * _BAR_WIDTH)).ljust(_BAR_WIDTH, empty)
            text = placement.text if len(placement.text) <= 80 else placement.text[:77] + "..."
            if placement.finish_reason == "length":
                text += " [out of masks]"
            elif placement._mismatch:
                text += " [invalid]"
            rows.append((label, f"{value:.4f} {bar}", text))
        elif placement.forward_passes or result.winner.probabilities is None:
            rows.append((label, "unfinished" if placement.forward_passes else "not tried", ""))
    notes = [f"* chosen; {result.forward_passes} forward passes"]
    if automatic or "gen_length" in result.settings:
        notes[0] += f"; length {result.gen_length}"
    if shares := result.winner.probabilities:
        notes.append(", ".join(f"{choice} {p:.1%}" for choice, p in shares.items()))
    return Table("", ("Position", f"{score.capitalize()} confidence", "Answer"), rows, notes)
