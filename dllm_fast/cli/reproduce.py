"""`dllm-fast reproduce`: runs the paper's grid of experiments, and writes one page about it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dllm_fast.cli.evaluate import run_experiments
from dllm_fast.cli.flags import MachineOptions, route_arguments
from dllm_fast.cli.options import AllowCode, ModelOptions, TokenBudget
from dllm_fast.formats.tables import Table, show


def command(
    *,
    model: ModelOptions,
    machine: MachineOptions,
    out: Annotated[Path, Option(help="A folder for the runs and the page. Resumable.")],
    tasks: Annotated[
        str, Option(metavar="LIST", help="Which of the paper's tasks.")
    ] = "gsm8k,math,mbpp,sudoku,countdown",
    data: Annotated[
        list[str] | None, Option(metavar="TASK=FILE", help="Read a task from a file. Repeatable.")
    ] = None,
    limit: Annotated[int | None, Option(help="At most this many queries a run.")] = None,
    seed: Annotated[int, Option(help="Fixes the examples and samples.")] = 0,
    table_2: Annotated[
        bool, Option("--table-2", help="Only the main runs, which give the paper's Table 2.")
    ] = False,
    fast: Annotated[
        bool,
        Option("--fast", help="Decode every placement as route --fast would. Answers may change."),
    ] = False,
    math500: Annotated[
        bool, Option("--math500", help="Run MATH-500 in place of MATH's 5,000 problems.")
    ] = False,
    quick: Annotated[bool, Option("--quick", help="The whole grid at toy sizes.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the estimated GPU-hours of each choice.")
    ] = False,
    token_budget: TokenBudget = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Run the paper's experiments, and write a page about them. Runs under torchrun too."""
    from dllm_fast.analysis import estimate, paper
    from dllm_fast.analysis.flops import read_size
    from dllm_fast.analysis.grid import MAIN, Grid

    files = {}
    for entry in data or ():
        task, equals, path = entry.partition("=")
        if not (equals and path):
            raise ValueError(f"--data takes TASK=FILE, got {entry!r}")
        files[task] = Path(path)
    names = [task.strip() for task in tasks.split(",")]
    grid = Grid(names, files, limit, quick=quick, table_2=table_2, fast=fast, math500=math500)
    if dry_run:
        size = read_size(model.name, model.revision)
        show(estimate.parts_table(grid, model.name, size))
        print()
        show(estimate.choices_table(grid, size))
        return

    # A missing extra, or a file in the page's place, must fail before the runs.
    from dllm_fast.analysis.page import check_destinations, publish
    from dllm_fast.evaluation.runs import read_run
    from dllm_fast.evaluation.store import MANIFEST

    page, figures = out / "report.html", out / "figures"
    check_destinations(page, figures)
    cells = grid.cells()
    how = {"allow_code_execution": allow_code_execution, "token_budget": token_budget}
    experiments = [cell.experiment(out, route_arguments(machine), seed, **how) for cell in cells]
    if run_experiments(experiments, model):
        unfit = [cell.name for cell in cells if not (out / cell.name / MANIFEST).exists()]
        cells = [cell for cell in cells if cell.name not in unfit]
        if not cells:
            raise ValueError("no run of the grid fits the model's context")
        runs = [read_run(out / cell.name) for cell in cells]
        main = [run for run, cell in zip(runs, cells, strict=True) if cell.part == MAIN]
        beside = [paper.accuracy_beside_paper(main)]
        if not table_2:
            beside.append(paper.ratio_beside_paper(runs))
        cause = "the examples and the answer's masks exceed the model's context"
        if unfit:
            rows = [(name,) for name in unfit]
            beside.append(Table(f"Runs that failed, since {cause}", ("Run",), rows))
        publish(runs, page, figures, "pdf", beside)
        print(f"Wrote {page}")
        if unfit:
            raise ValueError(
                f"the page lacks {', '.join(unfit)}, in which {cause}; those runs need a model "
                "with a longer context, or shorter rows from --data"
            )
