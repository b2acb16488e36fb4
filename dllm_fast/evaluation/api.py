"""`dllm-fast eval`, from Python."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.evaluation.reading import Rows
from dllm_fast.evaluation.store import Run, read_run
from dllm_fast.tasks import Row

if TYPE_CHECKING:
    from dllm_fast.models.model import Model


def evaluate(
    model: "Model",
    task: str = "custom",
    *,
    out: str | os.PathLike[str],
    data: Rows | None = None,
    examples: Rows | None = None,
    pool: Rows | None = None,
    shots: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    input_key: str = "input",
    output_key: str = "output",
    clues: int | None = None,
    grader: Callable[[str, Row], bool] | None = None,
    allow_code_execution: bool = False,
    traces: bool = False,
    token_budget: int | None = None,
    **settings: Any,
) -> Run:
    """Decode and grade every placement of a task's queries, store them in `out`, and read the run.

    The same call resumes it, and a higher `limit` grows it. With a default process group, every
    rank makes this call, and they share the queries.

    Args:
        model: From `load`, `adapt` or `Model`.
        task: A benchmark's name. "custom" is any `data`, graded by exact match or by `grader`.
        out: The run's folder.
        data: The queries: a file, or a list of (input, output) pairs or of mappings. By default
            the task's own.
        examples: These examples in this order, in any form that `data` takes.
        pool: Draw the examples from here. By default from `data`, or the task's train split.
        shots: How many examples to draw, by default 4.
        limit: Score a seeded sample of this size.
        seed: Fixes the sample, the examples, and the draws of a sampler with no seed of its own.
        example_seed: Draws other examples for the same queries.
        input_key: The column of inputs.
        output_key: The column of outputs.
        clues: Of generated Sudokus.
        grader: Says whether a text answers a row, in place of the task's grader. The row is a dict
            of all the data's columns.
        allow_code_execution: Lets MBPP run the model's code on this machine.
        traces: Store each placement's whole trace and tokens, for the `scores` of `read_run`.
        token_budget: As for `route_many`.
        settings: Those of `route`. The task supplies the wording and the length that you don't.

    >>> import tempfile, dllm_fast
    >>> model = dllm_fast.load("tests/fixtures/tiny-llada", "cpu")
    >>> sums = [(f"{n} + {n}", 2 * n) for n in range(6)]
    >>> with tempfile.TemporaryDirectory() as out:
    ...     run = evaluate(model, data=sums, shots=2, gen_length=3, out=out)
    >>> run.summary()["scored"]
    4
    >>> result = dllm_fast.route(model, "7 + 7", **run.like())
    """
    from dllm_fast.evaluation import runner  # it brings torch, which reading a run doesn't need
    from dllm_fast.models.model import check_model

    check_model(model)
    sampler = settings.get("sampler", Sampler())
    if isinstance(sampler, Sampler) and sampler.seed is None:
        settings["sampler"] = dataclasses.replace(sampler, seed=seed)
    job = runner.plan_job(
        task,
        Path(out),
        settings,
        data=data,
        examples=examples,
        pool=pool,
        shots=shots,
        limit=limit,
        seed=seed,
        example_seed=example_seed,
        input_key=input_key,
        output_key=output_key,
        clues=clues,
        grader=grader,
        allow_code_execution=allow_code_execution,
        traces=traces,
        token_budget=token_budget,
    )
    runner.evaluate(job, lambda: model)
    functions = {name: settings[name] for name in ("score", "vote") if callable(settings.get(name))}
    return dataclasses.replace(read_run(out), functions=functions)
