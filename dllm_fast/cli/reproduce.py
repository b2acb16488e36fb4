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
    quick: Annotated[bool, Option("--quick", help="The whole grid at toy sizes.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the passes and estimated GPU-hours.")
    ] = False,
    token_budget: TokenBudget = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Run the paper's whole grid, and write the page. Runs under torchrun too."""
    from dllm_fast.analysis import paper

    files = {}
    for entry in data or ():
        task, equals, path = entry.partition("=")
        if not (equals and path):
            raise ValueError(f"--data takes TASK=FILE, got {entry!r}")
        files[task] = Path(path)
    cells = paper.plan([task.strip() for task in tasks.split(",")], files, limit, quick)
    if dry_run:
        show(paper.estimate(cells, model.name, model.revision))
        return

    # A missing extra, or a file in the page's place, must fail before the runs.
    from dllm_fast.analysis.page import check_destinations, publish
    from dllm_fast.evaluation.runs import read_run
    from dllm_fast.evaluation.store import MANIFEST

    page, figures = out / "report.html", out / "figures"
    check_destinations(page, figures)
    how = {"allow_code_execution": allow_code_execution, "token_budget": token_budget}
    experiments = [cell.experiment(out, route_arguments(machine), seed, **how) for cell in cells]
    if run_experiments(experiments, model):
        unfit = [cell.name for cell in cells if not (out / cell.name / MANIFEST).exists()]
        cells = [cell for cell in cells if cell.name not in unfit]
        if not cells:
            raise ValueError("no run of the grid fits the model's context")
        runs = [read_run(out / cell.name) for cell in cells]
        main = [run for run, cell in zip(runs, cells, strict=True) if cell.part == paper.MAIN]
        beside = [paper.accuracy_beside_paper(main), paper.ratio_beside_paper(runs)]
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
