"""`dllm-fast eval`: makes or resumes a run, alone or under torchrun, and prints its report."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dllm_fast.cli.examples import no_room
from dllm_fast.cli.flags import DecodeOptions, route_arguments
from dllm_fast.cli.options import (
    AllowCode,
    KeyOptions,
    ModelOptions,
    SearchOptions,
    TokenBudget,
    refuse_unasked_placements,
)
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.report import show_tables
from dllm_fast.extras import FUNCTION, load_function

if TYPE_CHECKING:
    from dllm_fast.evaluation.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class RunOptions(KeyOptions):
    """The flags that `plan_experiment` takes under the same names."""

    data: Annotated[Path | None, Option(help="Queries. [default: the task's own]")] = None
    pool: Annotated[
        Path | None, Option(help="Draw examples from here. [default: --data, or the train split]")
    ] = None
    examples: Annotated[
        Path | None, Option(help="Use these examples in their order, and draw none.")
    ] = None
    field: Annotated[
        str | None, Option(help="With --blank, the one to grade. [default: the last]")
    ] = None
    shots: Annotated[
        int | None, Option(help="Examples to draw, or to keep of a row's own. [default: 4, or all]")
    ] = None
    limit: Annotated[
        int | None, Option(help="Score a seeded sample of this size. Raise it to grow a run.")
    ] = None
    example_seed: Annotated[
        int | None, Option(help="Draw other examples for the same queries. [default: --seed]")
    ] = None
    clues: Annotated[int | None, Option(help="Of generated Sudokus. [default: 10]")] = None
    attention: Annotated[
        int, Option(min=0, help="Record attention flow for this many of the queries.")
    ] = 0
    traces: Annotated[
        bool, Option("--traces", help="Store whole traces and tokens, for report --score.")
    ] = False
    token_budget: TokenBudget = None
    allow_code_execution: AllowCode = False


def command(
    *,
    task: Annotated[
        str,
        Argument(
            help="gsm8k, math, math500, mbpp, sudoku, countdown, arithmetic, cipher or custom."
        ),
    ],
    model: ModelOptions,
    out: Annotated[Path, Option(help="The run's folder. The same command resumes it.")],
    grader: Annotated[
        str | None,
        Option(
            metavar=FUNCTION, help="Your own function of a text and a row: whether it is right."
        ),
    ] = None,
    run: RunOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Score every placement and method on a task. Runs under torchrun too."""
    from dllm_fast.evaluation.experiment import plan_experiment
    from dllm_fast.evaluation.reporting import run_tables
    from dllm_fast.evaluation.runs import read_run

    arguments = route_arguments(decoding, search)
    grade = None if grader is None else load_function("--grader", grader)[1]
    planned = plan_experiment(task, out, arguments, seed=decoding.seed, grader=grade, **vars(run))
    if run.examples is not None:
        shots = len(planned.selection.examples)
        refuse_unasked_placements(shots, arguments, "the file as --pool, with --shots N")
    if run_experiments([planned], model):
        show_tables(run_tables(read_run(out).summary()))


def run_experiments(experiments: Sequence["Experiment"], model: ModelOptions) -> bool:
    """Run the experiments, alone or as one rank of torchrun.

    Returns whether this process should print the results, which only rank 0 does.
    """
    import torch
    import torch.distributed as dist

    from dllm_fast import environment

    if not environment.launched_with_others():
        _run(experiments, model)
        return True
    if model.device in (None, "cuda") and torch.cuda.is_available():
        model = dataclasses.replace(model, device=environment.own_gpu())
    environment.join()
    try:
        _run(experiments, model)
        return dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _run(experiments: Sequence["Experiment"], model: ModelOptions) -> None:
    from dllm_fast.evaluation.runner import evaluate
    from dllm_fast.prompts.room import PromptTooLong

    for number, experiment in enumerate(experiments, 1):
        label = experiment.task.name
        if len(experiments) > 1:
            label = f"{number}/{len(experiments)} {experiment.folder.name}"
        with progress_bar(label) as update:

            def progress(grades: list[bool | None], total: int) -> None:
                scored = len(grades) - grades.count(None)
                accuracy = f", accuracy {grades.count(True) / scored:.1%}" if scored else ""
                update(len(grades) / max(total, 1), f" ({len(grades):,}/{total:,}){accuracy}")

            try:
                evaluate(experiment, model.load, progress)
            except PromptTooLong as error:  # the examples alone don't fit, but another run's may
                if len(experiments) == 1:
                    raise ValueError(no_room(error, len(experiment.selection.examples))) from None
                warnings.warn(f"skipping {experiment.folder.name}: {error}", stacklevel=1)
