"""`dllm-fast report`: prints the results of stored runs, and writes their page and figures."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from dllm_fast.extras import FUNCTION, load_function
from dllm_fast.formats import tables


def command(
    *,
    folders: Annotated[list[Path], Argument(metavar="RUN...", help="Folders that eval wrote.")],
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON object a run, a line each.")
    ] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    compare: Annotated[
        bool, Option("--compare", help="Set each later run against the first, query by query.")
    ] = False,
    score: Annotated[
        list[str] | None,
        Option(metavar=FUNCTION, help="Add a row for your own score of a placement. Repeatable."),
    ] = None,
    html: Annotated[
        Path | None, Option(help="Write one page with the tables, figures and disagreements.")
    ] = None,
    figures: Annotated[Path | None, Option(help="Save each figure in this folder.")] = None,
    figure_format: Annotated[Literal["png", "pdf"], Option(help="For --figures.")] = "png",
) -> None:
    """Print the results of stored runs. Needs no model."""
    from dllm_fast.analysis import comparison
    from dllm_fast.analysis.sweeps import sensitivity_tables, sweep_tables
    from dllm_fast.evaluation.reporting import accuracy_rows, run_tables
    from dllm_fast.evaluation.runs import read_run

    if as_json + markdown + csv > 1:
        raise ValueError("choose one of --json, --markdown and --csv")
    if compare and len(folders) < 2:
        raise ValueError("--compare needs two runs: the baseline, and then the one to judge")
    scores = dict(load_function("--score", text) for text in score or ())
    if len(scores) < len(score or ()):
        raise ValueError("each --score needs its own NAME, which names its row")
    runs = [read_run(folder, scores) for folder in folders]
    if compare:
        found = [comparison.compare(runs[0], run) for run in runs[1:]]
        rows = comparison.comparison_rows(found)
        shown = [table for pair in found for table in comparison.comparison_tables(pair)]
    else:
        found = [run.summary() for run in runs]
        rows = accuracy_rows(found)
        shown = [table for summary in found for table in run_tables(summary)]
    if as_json:
        print(*map(json.dumps, found), sep="\n")
    elif csv:
        print(tables.spreadsheet(rows), end="")
    else:
        across = [] if compare else [*sensitivity_tables(runs), *sweep_tables(runs)]
        show_tables([*shown, *across], markdown)
    if html is not None or figures is not None:
        from dllm_fast.analysis.page import publish

        publish(runs, html, figures, figure_format, shown if compare else ())


def show_tables(shown: Sequence[tables.Table], markdown: bool = False) -> None:
    for table in shown:
        if markdown:
            print(tables.markdown(table))
        else:
            tables.show(table)
            print()
