from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dllm_fast.cli.options import (
    AllowCode,
    KeyOptions,
    ModelOptions,
    SearchOptions,
)
from dllm_fast.cli.settings import DecodeOptions, MachineOptions, route_options
from dllm_fast.formats.tables import show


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
    keys: KeyOptions,
    shots: Annotated[int, Option(help="Examples in the prompt.")] = 4,
    limit: Annotated[int | None, Option(help="Score a seeded sample of this size.")] = None,
    example_seed: Annotated[
        int | None, Option(help="Draw other examples for the same queries. [default: --seed]")
    ] = None,
    clues: Annotated[int | None, Option(help="Of generated Sudokus. [default: 10]")] = None,
    attention: Annotated[
        int, Option(min=0, help="Record attention flow for this many of the queries.")
    ] = 0,
    allow_code_execution: AllowCode = False,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Score every placement and method on a task. Runs under torchrun too."""
    from dllm_fast.cli.launch import run_jobs
    from dllm_fast.evaluation.metrics import summarize
    from dllm_fast.evaluation.report import accuracy_table
    from dllm_fast.evaluation.runner import plan_job
    from dllm_fast.evaluation.store import read_run

    job = plan_job(
        task,
        out,
        route_options(machine, decoding, search),
        attention=attention,
        allow_code_execution=allow_code_execution,
        limit=limit,
        seed=decoding.seed,
        example_seed=example_seed,
        clues=clues,
        shots=shots,
        data=data,
        pool=pool,
        **vars(keys),
    )
    if run_jobs([job], model):
        show(accuracy_table(summarize(read_run(out))))
