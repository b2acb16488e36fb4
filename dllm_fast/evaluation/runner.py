"""Route a task's queries into a stored run: resumable, and shared among ranks."""

import dataclasses
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from dllm_fast.decoding.ledger import NoSoftmax
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import environment, store
from dllm_fast.evaluation.resuming import Resumed, is_right, start_or_resume
from dllm_fast.evaluation.selection import Query, Selection, select
from dllm_fast.evaluation.store import Json
from dllm_fast.evaluation.tasks import Task, get_task
from dllm_fast.evaluation.tasks.sudoku import with_clues
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import Prompt, PromptTooLong, keeps_space
from dllm_fast.prompts.template import split_template, warn_of_unfilled
from dllm_fast.prompts.wording import SEPARATOR
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Placement, RouteResult, choose
from dllm_fast.routing.run import check_forward, run
from dllm_fast.routing.settings import Settings

T = TypeVar("T")
STATIC_TIMINGS = 3  # queries on which a static decode is timed too

Watch = Callable[[Model, Prompt, RouteResult], Json]
Progress = Callable[[int, int, int, int], object]  # done, in all, scored, right


@dataclass(frozen=True)
class Job:
    task: Task
    selection: Selection
    folder: Path
    draw: Json  # the limit and seeds of `selection`, for the manifest
    settings: Settings
    attention: int  # queries whose attention flow is recorded
    trims_space: bool = False  # a run of version 1 ends no query with a space, and goes on so

    def request(self, model: Model, text: str) -> Request:
        request = Request.of(model, text, self.selection.examples, self.settings)
        if not self.trims_space or self.settings.chat:
            return request
        lead = split_template(self.settings.template)[0].rstrip(" ").replace("{input}", text)
        prompt = dataclasses.replace(request.prompt, query=encode(model.tokenizer, lead))
        return dataclasses.replace(request, prompt=prompt)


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
    **source: Any,
) -> Job:
    """Read and check the data, before any model is loaded. `source` goes to `select`."""
    task = get_task(name)
    if clues is not None:
        if name != "sudoku" or source.get("data") is not None:
            raise ValueError("--clues is for generated Sudokus: task sudoku, with no --data")
        task = with_clues(clues)
    if task.runs_code and not allow_code_execution:
        raise ValueError(
            f"{name} grades by running the model's code on this machine; "
            "pass --allow-code-execution to agree"
        )
    draw: Json = {"limit": limit, "seed": seed}
    draw["example_seed"] = seed if example_seed is None else example_seed
    settings = task_settings(task, options)
    selection = select(task, **draw, **source)
    warn_of_unfilled(settings.template, selection.columns)
    return Job(task, selection, folder, draw, settings, attention)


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
        everywhere(lambda: None if rank else stack.enter_context(store.sole_writer(job.folder)))
        manifests = everywhere(lambda: _manifest(job, load(), ranks))
        if len({manifest["data"]["digest"] for manifest in manifests}) > 1:
            raise ValueError("the ranks read different data; give them one file, and no pipe")

        def resume() -> Resumed:
            if rank:
                return Resumed({}, {})
            return start_or_resume(job.folder, manifests[0], job.task, job.selection)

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
            if mine and rank == 0:
                _warn_of_long_golds(job, load())
            if mine:
                _warm_up(job, load())
            report()
            with store.appender(job.folder, rank) as append:
                for index, query in mine:
                    record = _record(job, load(), index, query, watch)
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
    conditions = dataclasses.asdict(request.conditions)
    return {
        "settings": {
            "task": job.task.name,
            "shots": request.shots,
            **job.settings.stored(),
            **conditions,
            **job.draw,
            "attention": job.attention,
        },
        "queries": len(job.selection.queries),
        "examples": job.selection.examples,
        "data": job.selection.identity,
        "versions": environment.versions(),
        "hardware": {"device": environment.device_name(model.device), "ranks": ranks},
    }


def _warm_up(job: Job, model: Model) -> None:
    """One step as a batch and one as a single row, so that no record's time holds a compiler's."""
    settings = job.settings
    sampler = dataclasses.replace(settings.sampler, block_length=None, threshold=None)
    brief = dataclasses.replace(settings, steps=1, sampler=sampler, search="exhaustive")
    request = job.request(model, "")
    run(request.under(brief))
    run(request.under(brief.static()))


def _timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, float]:
    start = time.perf_counter()
    result = work(*arguments, **options)  # results are on the host, so the device has finished
    return result, time.perf_counter() - start


def _record(job: Job, model: Model, index: int, query: Query, watch: Watch | None) -> Json:
    record: Json = {"id": query.id, "input": query.input, "gold": query.gold}
    try:
        request = job.request(model, query.input)
        decodes, record["seconds"] = _timed(run, request)
    except (PromptTooLong, NoSoftmax) as error:
        return record | {"error": str(error)}

    result = choose(decodes, job.settings)
    if index < STATIC_TIMINGS:
        _, record["static_seconds"] = _timed(run, request.under(job.settings.static()))
    if index < job.attention and watch is not None:
        record["attention"] = watch(model, request.prompt, result)

    texts = {placement.text for placement in result.placements if placement.finished}
    verdicts = {text: (job.task.extract(text), job.task.grade(text, query.row)) for text in texts}
    return record | {
        "position": result.position,
        "forward_passes": result.forward_passes,
        "placements": [_placement(placement, verdicts) for placement in result.placements],
        "traces": [store.trace_record(decodes.histories.get(p)) for p in range(request.shots + 1)],
    }


def _placement(placement: Placement, verdicts: dict[str, tuple[str | None, bool]]) -> Json:
    answer, correct = verdicts[placement.text] if placement.finished else (None, None)
    kept = ("position", "finished", "text", "answer_length")
    stored = {name: getattr(placement, name) for name in kept}
    stored |= {f"{name}_confidence": placement.scores.get(name) for name in SCORES}
    return stored | {"answer": answer, "correct": correct}
