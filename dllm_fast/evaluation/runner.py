"""Route a task's queries into a stored run: resumable, and shared among ranks."""

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from dllm_fast.checks import check_int
from dllm_fast.evaluation import environment, writing
from dllm_fast.evaluation.classes import warn_of_missing_classes
from dllm_fast.evaluation.job import Job
from dllm_fast.evaluation.recording import Watch, records
from dllm_fast.evaluation.resuming import Resumed, is_right, start_or_resume
from dllm_fast.evaluation.selection import select
from dllm_fast.evaluation.shapes import Json, function_name
from dllm_fast.formats.rows import listing
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import keeps_space
from dllm_fast.prompts.template import split_template, warn_of_unfilled
from dllm_fast.prompts.wording import SEPARATOR
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.run import check_forward
from dllm_fast.routing.settings import Settings
from dllm_fast.tasks import Row, Task, get_task
from dllm_fast.tasks.sudoku import with_clues

T = TypeVar("T")
Progress = Callable[[int, int, int, int], object]  # done, in all, scored, right


def task_settings(task: Task, options: Json) -> Settings:
    """The task's own settings, under the `options` of `route` that were given."""
    own: Json = {n: getattr(task, n) for n in ("template", "instruction", "stop", "gen_length")}
    frame = {"template": task.template, "separator": SEPARATOR}
    if any(options.get(name, value) != value for name, value in frame.items()):
        own["stop"] = None  # the task's stop strings belong to its own frame
    if options.get("chat"):
        del own["template"]
    return Settings(**own | options)


def plan_job(
    name: str,
    folder: Path,
    options: Json,
    *,
    attention: int = 0,
    allow_code_execution: bool = False,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    clues: int | None = None,
    grader: Callable[[str, Row], bool] | None = None,
    traces: bool = False,
    token_budget: int | None = None,
    **source: Any,
) -> Job:
    """Read and check the data, before any model is loaded. `source` goes to `select`."""
    task = get_task(name)
    if clues is not None:
        if name != "sudoku" or source.get("data") is not None:
            raise ValueError("--clues is for generated Sudokus: task sudoku, with no --data")
        task = with_clues(clues)
    if task.runs_code and grader is None and not allow_code_execution:
        raise ValueError(
            f"{name} grades by running the model's code on this machine; "
            "pass --allow-code-execution to agree"
        )
    if grader is not None and not callable(grader):
        raise ValueError(f"grader must be a function of a text and a row, got {grader!r:.80}")
    if token_budget is not None:
        check_int("token_budget", token_budget, 1)
    draw: Json = {"limit": limit, "seed": seed}
    draw["example_seed"] = seed if example_seed is None else example_seed
    settings = task_settings(task, options)
    if settings.score is None:
        raise ValueError("a run stores every score, so score can't be None")
    source |= {"limit": limit, "seed": seed, "example_seed": example_seed}
    selection = select(task, whole_rows=grader is not None, **source)
    warn_of_unfilled(settings.template, selection.columns)
    warn_of_missing_classes(selection.examples, selection.pool, settings.choices)
    job = Job(task, selection, folder, draw, settings, attention, grader, traces, token_budget)
    _warn_of_unlisted_golds(job)
    return job


def _warn_of_unlisted_golds(job: Job) -> None:
    choices, queries = job.settings.choices, job.selection.queries
    if choices is None or job.grader is not None or job.task.name != "custom":
        return
    if unlisted := [query.gold for query in queries if query.gold not in choices]:
        warnings.warn(
            f"{len(unlisted):,} of {len(queries):,} gold answers are none of the choices, so those "
            f"queries can't be right: {listing(dict.fromkeys(unlisted))}",
            stacklevel=1,
        )


def evaluate(
    job: Job,
    load: Callable[[], Model],
    watch: Watch | None = None,
    progress: Progress | None = None,
) -> None:
    """Do what `job.folder` lacks. With a default process group, every rank calls this.

    `load` returns the same model each time, and is first called once the folder is ours.
    `progress` hears of rank 0's share of the queries, and of what was already there.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def everywhere(work: Callable[[], T]) -> list[T]:
        return gather(None, work) if ranks > 1 else [work()]

    with ExitStack() as stack:
        everywhere(lambda: None if rank else stack.enter_context(writing.sole_writer(job.folder)))
        manifests = everywhere(lambda: _manifest(job, load(), ranks))
        if len({manifest["data"]["digest"] for manifest in manifests}) > 1:
            raise ValueError("the ranks read different data; give them one file, and no pipe")

        def resume() -> Resumed:
            if rank:
                return Resumed({}, {})
            return start_or_resume(job, manifests[0])

        stored, done = everywhere(resume)[0]
        job = dataclasses.replace(job, trims_space=stored["version"] == 1)
        stamp = {"run": stored["run"]} if "run" in stored else {}
        todo = [item for item in enumerate(job.selection.queries) if item[1].id not in done]
        mine, grades = todo[rank::ranks], list(done.values())

        def report() -> None:
            if progress is not None and rank == 0:
                scored = len(grades) - grades.count(None)
                progress(len(grades), len(done) + len(mine), scored, grades.count(True))

        def work() -> None:
            if mine and rank == 0 and job.settings.choices is None:
                _warn_of_long_golds(job, load())
            report()
            with writing.appender(job.folder, rank) as append:
                for record in records(job, load(), mine, watch) if mine else ():
                    append(stamp | record)
                    grades.append(is_right(record))
                    report()

        def work_aloud() -> None:
            try:
                work()
            except Exception as error:  # it is raised only once every rank is done, maybe in hours
                if ranks > 1:
                    warnings.warn(f"rank {rank} has stopped: {error}", stacklevel=1)
                raise

        everywhere(work_aloud)


def _warn_of_long_golds(job: Job, model: Model) -> None:
    settings, queries = job.settings, job.selection.queries
    before, examples = split_template(settings.template)[0], job.selection.examples
    kept = not job.trims_space and keeps_space(model.tokenizer, before, examples, queries[0].input)
    space = " " if before.endswith(" ") and not (kept or settings.chat) else ""
    lengths = [len(encode(model.tokenizer, space + query.gold)) for query in queries]
    if long := sum(length > settings.gen_length for length in lengths):
        warnings.warn(
            f"{long:,} of {len(queries):,} gold answers don't fit gen_length "
            f"{settings.gen_length}; the longest needs --gen-length {max(lengths)}",
            stacklevel=1,
        )


def _manifest(job: Job, model: Model, ranks: int) -> Json:
    request = job.request(model, "")  # an empty query checks every setting before any is stored
    check_forward(model, job.settings)
    own = {"score": job.settings.score, "vote": job.settings.vote, "grader": job.grader}
    return {
        "settings": {
            "task": job.task.name,
            "shots": request.shots,
            **job.settings.stored(),
            **dataclasses.asdict(request.conditions),
            **{name: function_name(value) for name, value in own.items() if callable(value)},
            **job.draw,
            "attention": job.attention,
            **({"traces": True} if job.traces else {}),
        },
        "queries": len(job.selection.queries),
        "examples": job.selection.examples,
        "data": job.selection.identity,
        "versions": environment.versions(),
        "hardware": {"device": environment.device_name(model.device), "ranks": ranks},
    }
