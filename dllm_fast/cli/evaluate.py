import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dllm_fast.cli.examples import no_room
from dllm_fast.cli.flags import DecodeOptions, MachineOptions, route_options
from dllm_fast.cli.options import (
    AllowCode,
    KeyOptions,
    ModelOptions,
    SearchOptions,
    TokenBudget,
)
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.report import show_tables
from dllm_fast.extras import FUNCTION, load_function

if TYPE_CHECKING:
    from dllm_fast.evaluation.experiment import Experiment


def command(
    *,
    task: Annotated[
        str,
        Argument(
            help="gsm8k, math, math500, mbpp, sudoku, countdown, arithmetic, cipher or custom."
        ),
    ],
    model: ModelOptions,
    machine: MachineOptions,
    out: Annotated[Path, Option(help="The run's folder. The same command resumes it.")],
    data: Annotated[Path | None, Option(help="Queries. [default: the task's own]")] = None,
    pool: Annotated[
        Path | None, Option(help="Draw examples from here. [default: --data, or the train split]")
    ] = None,
    examples: Annotated[
        Path | None, Option(help="Use these examples in their order, and draw none.")
    ] = None,
    keys: KeyOptions,
    grader: Annotated[
        str | None,
        Option(
            metavar=FUNCTION, help="Your own function of a text and a row: whether it is right."
        ),
    ] = None,
    field: Annotated[
        str | None, Option(help="With --blank, the one to grade. [default: the last]")
    ] = None,
    shots: Annotated[
        int | None, Option(help="Examples to draw, or to keep of a row's own. [default: 4, or all]")
    ] = None,
    limit: Annotated[
        int | None, Option(help="Score a seeded sample of this size. Raise it to grow a run.")
    ] = None,
    example_seed: Annotated[
        int | None, Option(help="Draw other examples for the same queries. [default: --seed]")
    ] = None,
    clues: Annotated[int | None, Option(help="Of generated Sudokus. [default: 10]")] = None,
    attention: Annotated[
        int, Option(min=0, help="Record attention flow for this many of the queries.")
    ] = 0,
    traces: Annotated[
        bool, Option("--traces", help="Store whole traces and tokens, for report --score.")
    ] = False,
    token_budget: TokenBudget = None,
    allow_code_execution: AllowCode = False,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Score every placement and method on a task. Runs under torchrun too."""
    from dllm_fast.evaluation.experiment import plan_experiment
    from dllm_fast.evaluation.metrics import summarize
    from dllm_fast.evaluation.reporting import run_tables
    from dllm_fast.evaluation.runs import read_run

    experiment = plan_experiment(
        task,
        out,
        route_options(machine, decoding, search),
        attention=attention,
        allow_code_execution=allow_code_execution,
        limit=limit,
        seed=decoding.seed,
        example_seed=example_seed,
        clues=clues,
        field=field,
        shots=shots,
        data=data,
        pool=pool,
        examples=examples,
        grader=None if grader is None else load_function("--grader", grader)[1],
        traces=traces,
        token_budget=token_budget,
        **vars(keys),
    )
    if run_experiments([experiment], model):
        show_tables(run_tables(summarize(read_run(out))))


def run_experiments(experiments: Sequence["Experiment"], model: ModelOptions) -> bool:
    """Alone, or as one rank of `torchrun`. Returns whether this process should report."""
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
    from dllm_fast.prompts.prompt import PromptTooLong

    for number, experiment in enumerate(experiments, 1):
        label = (
            experiment.task.name
            if len(experiments) == 1
            else f"{number}/{len(experiments)} {experiment.folder.name}"
        )
        with progress_bar(label) as update:

            def progress(done: int, total: int, scored: int, right: int) -> None:
                accuracy = f", accuracy {right / scored:.1%}" if scored else ""
                update(done / max(total, 1), f" ({done:,}/{total:,}){accuracy}")

            try:
                evaluate(experiment, model.load, progress)
            except PromptTooLong as error:  # the examples alone are; the other runs may fit
                if len(experiments) == 1:
                    raise ValueError(no_room(error, len(experiment.selection.examples))) from None
                warnings.warn(f"skipping {experiment.folder.name}: {error}", stacklevel=1)
