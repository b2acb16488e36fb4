"""Routes an experiment's queries into a stored run, which resumes and is shared among ranks."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from dllm_fast import environment
from dllm_fast.declare import function_name
from dllm_fast.decoding.sampler import SHORTCUTS, given_values
from dllm_fast.evaluation import schema, store
from dllm_fast.evaluation.experiment import (
    Experiment,
    chats_by_default,
    fitting_length,
    warn_of_unreachable_golds,
)
from dllm_fast.evaluation.recording import records
from dllm_fast.evaluation.schema import Json, Manifest, QueryRecord, is_scored, winner
from dllm_fast.models.identity import differing_part
from dllm_fast.models.model import Model
from dllm_fast.prompts.room import PromptTooLong
from dllm_fast.prompts.wording import TEMPLATE
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.functions import code_digests
from dllm_fast.routing.resolve import check_forward
from dllm_fast.routing.settings import from_flat
from dllm_fast.search import read_search

T = TypeVar("T")
Grade = bool | None  # whether a query was answered right, or None if it failed
Progress = Callable[[list[Grade], int], object]  # takes the grades so far, and how many are due


def evaluate(
    experiment: Experiment, load: Callable[[], Model], progress: Progress | None = None
) -> None:
    """Run and store the queries that `experiment.folder` lacks.

    With a default process group, every rank makes this call. `load` must return the same model each
    time, and is first called once the folder is locked. `progress` is called on rank 0 only. It
    counts that rank's share of the queries, and the queries that were already stored.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    report = progress if progress is not None and rank == 0 else lambda grades, total: None

    def on_every_rank(work: Callable[[], T]) -> list[T]:
        return gather(None, work) if ranks > 1 else [work()]

    def on_rank_0(work: Callable[[], Any]) -> Any:
        """Give every rank the result, or the error, of work that only rank 0 does."""
        return on_every_rank(lambda: None if rank else work())[0]

    def run_share(run: str, done: dict[int, Grade]) -> None:
        todo = [item for item in enumerate(experiment.selection.queries) if item[1].id not in done]
        share = todo[rank::ranks]
        grades = list(done.values())
        try:
            if share and rank == 0 and experiment.options.choices is None:
                warn_of_unreachable_golds(experiment, load())
            report(grades, len(done) + len(share))
            with store.appender(experiment.folder, rank) as append:
                for record in records(experiment, load(), share) if share else ():
                    record["run"] = run
                    append(record)
                    grades.append(_grade(record))
                    report(grades, len(done) + len(share))
        except Exception as error:
            if ranks > 1:  # the error is raised only once every rank is done, which may take hours
                warnings.warn(f"rank {rank} has stopped: {error}", stacklevel=1)
            raise

    with ExitStack() as stack:
        on_rank_0(lambda: stack.enter_context(store.sole_writer(experiment.folder)))
        if not experiment.chat_given and on_rank_0(lambda: chats_by_default(experiment, load())):
            experiment = _with_options(experiment, chat=True, template=TEMPLATE)
        if not experiment.length_given:
            length = on_rank_0(lambda: fitting_length(experiment, load()))
            experiment = _with_options(experiment, gen_length=length)
        if experiment.options.fast:
            shortcuts = on_rank_0(lambda: _shortcuts_of_run(experiment, load))
            experiment = _with_shortcuts(experiment, shortcuts)
        manifests = on_every_rank(lambda: _manifest(experiment, load(), ranks))
        if len({(m["data"]["digest"], m["settings"]["own_examples"]) for m in manifests}) > 1:
            raise ValueError("the ranks read different data; give them one file, and no pipe")
        run, done = on_rank_0(lambda: _start_or_resume(experiment, load(), manifests[0]))
        on_every_rank(lambda: run_share(run, done))


def _shortcuts_of_run(experiment: Experiment, load: Callable[[], Model]) -> Json:
    """Return what `fast` picks for the whole run, which is what it picks for the first query.

    A run that has begun keeps its shortcuts, since a larger sample may start with another query.
    """
    options = experiment.options
    stored = _begun_run(experiment.folder)
    if stored and stored["settings"]["fast"]:
        settings = stored["settings"]
    else:
        try:
            settings = experiment.plan(load(), experiment.selection.queries[0]).stored()
        except PromptTooLong:
            settings = experiment.plan(load(), None).stored()
    picked = {n: settings["sampler"][n] for n in SHORTCUTS if n not in options.sampler.given}
    return picked | {"search": options.search or read_search(settings["search"])}


def _with_shortcuts(experiment: Experiment, shortcuts: Json) -> Experiment:
    """Return the experiment with its shortcuts given, so that `fast` can't vary them by query."""
    given = from_flat(given_values(experiment.options.sampler) | shortcuts)
    return _with_options(experiment, **given)


def _with_options(experiment: Experiment, **given: Any) -> Experiment:
    return dataclasses.replace(experiment, options=dataclasses.replace(experiment.options, **given))


def _begun_run(folder: Path) -> Manifest | None:
    """Return the manifest of the run in `folder`, if it has at least one record."""
    if not ((folder / store.MANIFEST).exists() or store.record_files(folder)):
        return None
    stored = store.read_manifest(folder)
    return stored if next(store.read_query_records(folder, stored), None) else None


def _manifest(experiment: Experiment, model: Model, ranks: int) -> Manifest:
    """Return the manifest that a new run of this experiment would get."""
    plan = experiment.plan(model, None)  # this checks every setting before any is stored
    options, selection = experiment.options, experiment.selection
    check_forward(model, plan.sampler)
    longest = plan.automatic.cap if plan.automatic else plan.gen_length
    functions = {"score": options.score, "vote": options.vote, "grader": experiment.grader}
    manifest = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "settings": {
            "task": experiment.task.name,
            "shots": plan.shots,
            **plan.stored(),
            **dataclasses.asdict(plan.conditions),
            **{name: function_name(f) for name, f in functions.items() if callable(f)},
            **code_digests(options, "order", "score"),  # a vote and a grader are run again instead
            **selection.draw,
            "own_examples": selection.own_digest,
            "attention": experiment.attention,
            **({"longest": longest} if options.fast else {}),
            **({"traces": True} if experiment.traces else {}),
            **({"field": experiment.field} if experiment.field else {}),
        },
        "grader": experiment.task.grader,
        "queries": len(selection.queries),
        "examples": selection.examples,
        "data": selection.identity,
        "loading": model.loading,
        "columns": dict(zip(("input_key", "output_key"), selection.keys, strict=True)),
        "versions": environment.versions(),
        "hardware": {"device": environment.device_name(model.device), "ranks": ranks},
    }
    return json.loads(json.dumps(manifest, default=schema.plain))  # tuples become lists


def _start_or_resume(
    experiment: Experiment, model: Model, manifest: Manifest
) -> tuple[str, dict[int, Grade]]:
    """Write the folder's manifest, and return the run's name and its stored grades by query.

    Once the folder holds a record, a run with other settings is refused.
    """
    folder = experiment.folder
    if stored := _begun_run(folder):
        _refuse_other_run(folder, stored, manifest)
        done = _stored_grades(experiment, model, stored)
        if manifest["queries"] > stored["queries"]:
            stored["queries"] = manifest["queries"]
            stored["settings"]["limit"] = manifest["settings"]["limit"]
        stored["columns"] = manifest["columns"]
        stored["loading"] = manifest["loading"] or stored["loading"]
        if stored != store.read_manifest(folder):
            store.write_manifest(folder, stored)
        return stored["run"], done
    # The same command on the same weights gives the same name, so such runs' records may be pooled.
    whose = json.dumps([_identity(manifest), manifest["settings"]["fingerprint"]], sort_keys=True)
    manifest["run"] = hashlib.sha256(whose.encode()).hexdigest()[:12]
    store.write_manifest(folder, manifest)
    return manifest["run"], {}


def _grade(record: QueryRecord) -> Grade:
    return winner(record)["correct"] if is_scored(record) else None


def _stored_grades(experiment: Experiment, model: Model, stored: Manifest) -> dict[int, Grade]:
    """Return each stored query's grade, or raise if a user's function now grades it differently.

    A user's grader or vote has no version and may have been edited, so it is run again.
    """
    queries = {query.id: query for query in experiment.selection.queries}
    regrade = experiment.grader is not None or callable(experiment.options.vote)
    grades = {}
    for record in store.read_query_records(experiment.folder, stored, queries):
        query = queries[record["id"]]
        placements = record["placements"] if is_scored(record) else []
        if regrade and placements != experiment.graded(model, query, placements):
            raise ValueError(
                f"{experiment.folder} can't be resumed: {experiment.task.name}'s grader has "
                f"changed since, and reads an answer to query {query.id} differently; report "
                "still opens it, and a new run needs another folder"
            )
        grades[query.id] = _grade(record)
    return grades


def _refuse_other_run(folder: Path, stored: Manifest, manifest: Manifest) -> None:
    """Raise unless the run that `manifest` describes may continue the `stored` run."""
    same_task = stored["settings"]["task"] == manifest["settings"]["task"]
    other_grader = same_task and stored.get("grader") != manifest["grader"]
    if stored["version"] != schema.VERSION or other_grader:
        raise ValueError(
            f"{folder} was made by another release of dllm-fast, whose answers or grades may "
            "differ; report still opens it. Go on with that release, or choose another folder"
        )
    then, now = stored["settings"], manifest["settings"]
    part = differing_part(then["model"], then["fingerprint"], now["model"], now["fingerprint"])
    if part is not None:
        raise ValueError(
            f"{folder} holds a run of {then['model']}, and this model differs in its "
            f"{part}; resume it with its own model, or choose another folder"
        )
    given = _identity(manifest)
    if manifest["queries"] >= stored["queries"]:  # a larger sample holds every smaller one
        given["limit"] = then["limit"]
    _refuse_changes(folder, _identity(stored), given)


def _identity(manifest: Manifest) -> Json:
    """Return what a resumed run must share with the stored run, apart from its model.

    The data is identified by its content, and not by its name. A schema and blanks become text,
    since the order of their keys shapes the answers.
    """
    settings = {k: v for k, v in manifest["settings"].items() if k not in ("model", "fingerprint")}
    settings |= {
        name: json.dumps(settings[name]) for name in ("schema", "blanks") if settings[name]
    }
    return settings | {"data": manifest["data"]["digest"], "examples": manifest["examples"]}


def _refuse_changes(folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise at the first key, at any depth, whose two values differ."""
    for key in {**stored, **given}:
        then, now = stored.get(key), given.get(key)
        if isinstance(then, dict) and isinstance(now, dict):
            _refuse_changes(folder, then, now)
        elif then != now:
            raise ValueError(
                f"{folder} holds a run with {key} {then!r:.60}, not {now!r:.60}; "
                "resume it with its own settings, or choose another folder"
            )
