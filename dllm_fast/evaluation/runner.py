"""Route an experiment's queries into a stored run: resumable, and shared among ranks."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from dllm_fast import environment
from dllm_fast.declare import function_name
from dllm_fast.decoding.sampler import SHORTCUTS, given_values
from dllm_fast.evaluation import schema, store
from dllm_fast.evaluation.experiment import Experiment, warn_of_unreachable_golds
from dllm_fast.evaluation.recording import records
from dllm_fast.evaluation.schema import Entry, Json, Manifest, is_scored, winner
from dllm_fast.evaluation.selection import Query
from dllm_fast.models.identity import differing_part
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import PromptTooLong
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.resolve import check_forward
from dllm_fast.routing.settings import from_flat
from dllm_fast.search import read_search

T = TypeVar("T")
Progress = Callable[[int, int, int, int], object]  # done, in all, scored, right


class Resumed(NamedTuple):
    manifest: Manifest  # the one in the folder
    done: dict[int, bool | None]  # by query: whether it was right, or None if it failed


def evaluate(
    experiment: Experiment,
    load: Callable[[], Model],
    progress: Progress | None = None,
) -> None:
    """Do what `experiment.folder` lacks. With a default process group, every rank calls this.

    `load` returns the same model each time, and is first called once the folder is ours.
    `progress` hears of rank 0's share of the queries, and of what was already there.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def everywhere(work: Callable[[], T]) -> list[T]:
        return gather(None, work) if ranks > 1 else [work()]

    with ExitStack() as stack:
        everywhere(
            lambda: None if rank else stack.enter_context(store.sole_writer(experiment.folder))
        )
        if (asked := experiment).options.fast:
            shortcuts = everywhere(lambda: {} if rank else _shortcuts_of_run(asked, load))[0]
            experiment = _with_shortcuts(asked, shortcuts)
        manifests = everywhere(lambda: _manifest(experiment, load(), ranks))
        if len({(m["data"]["digest"], m["settings"]["own_examples"]) for m in manifests}) > 1:
            raise ValueError("the ranks read different data; give them one file, and no pipe")

        def resume() -> Resumed | None:
            return None if rank else _start_or_resume(experiment, load(), manifests[0])

        stored, done = next(filter(None, everywhere(resume)))
        todo = [item for item in enumerate(experiment.selection.queries) if item[1].id not in done]
        mine, grades = todo[rank::ranks], list(done.values())

        def report() -> None:
            if progress is not None and rank == 0:
                scored = len(grades) - grades.count(None)
                progress(len(grades), len(done) + len(mine), scored, grades.count(True))

        def work() -> None:
            if mine and rank == 0 and experiment.options.choices is None:
                warn_of_unreachable_golds(experiment, load())
            report()
            with store.appender(experiment.folder, rank) as append:
                for record in records(experiment, load(), mine) if mine else ():
                    record["run"] = stored["run"]
                    append(record)
                    grades.append(_is_right(record))
                    report()

        def work_aloud() -> None:
            try:
                work()
            except Exception as error:  # it is raised only once every rank is done, maybe in hours
                if ranks > 1:
                    warnings.warn(f"rank {rank} has stopped: {error}", stacklevel=1)
                raise

        everywhere(work_aloud)


def _shortcuts_of_run(experiment: Experiment, load: Callable[[], Model]) -> Json:
    """Return what `fast` picks for the whole run, which is what it picks for the first query.

    A run that has begun keeps its own, since a larger sample may start with another query.
    """
    options, stored = experiment.options, _begun_run(experiment.folder)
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
    """Give the shortcuts as if the user had, so that `fast` can't pick others for another query."""
    given = from_flat(given_values(experiment.options.sampler) | shortcuts)
    return dataclasses.replace(experiment, options=dataclasses.replace(experiment.options, **given))


def _begun_run(folder: Path) -> Manifest | None:
    """Return the manifest of the run in `folder`, if it has at least one record."""
    if not ((folder / store.MANIFEST).exists() or store.record_files(folder)):
        return None
    stored = store.read_manifest(folder)
    return stored if next(store.read_entries(folder, stored), None) else None


def _manifest(experiment: Experiment, model: Model, ranks: int) -> Manifest:
    plan = experiment.plan(model, None)  # this checks every setting before any is stored
    options, selection = experiment.options, experiment.selection
    check_forward(model, plan.sampler)
    longest = plan.automatic.cap if plan.automatic else options.gen_length
    own = {"score": options.score, "vote": options.vote, "grader": experiment.grader}
    manifest = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "settings": {
            "task": experiment.task.name,
            "shots": plan.shots,
            **plan.stored(),
            **plan.conditions.to_dict(),
            **{name: function_name(value) for name, value in own.items() if callable(value)},
            **experiment.draw,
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
    return json.loads(json.dumps(manifest, default=schema.plain))  # as it will be read


def _start_or_resume(experiment: Experiment, model: Model, manifest: Manifest) -> Resumed:
    """What the folder already holds. Other settings are refused once it holds a record."""
    folder = experiment.folder
    if stored := _begun_run(folder):
        _refuse_other_run(folder, stored, manifest)
        done = _done(experiment, model, stored)
        if manifest["queries"] > stored["queries"]:
            stored["queries"] = manifest["queries"]
            stored["settings"]["limit"] = manifest["settings"]["limit"]
        stored["columns"] = manifest["columns"]
        stored["loading"] = manifest["loading"] or stored["loading"]
        if stored != store.read_manifest(folder):
            store.write_manifest(folder, stored)
        return Resumed(stored, done)
    # The same command on the same weights names its run alike, so its records may be pooled.
    whose = json.dumps([_identity(manifest), manifest["settings"]["fingerprint"]], sort_keys=True)
    manifest["run"] = hashlib.sha256(whose.encode()).hexdigest()[:12]
    store.write_manifest(folder, manifest)
    return Resumed(manifest, {})


def _is_right(record: Entry) -> bool | None:
    return winner(record)["correct"] if is_scored(record) else None


def _done(experiment: Experiment, model: Model, stored: Manifest) -> dict[int, bool | None]:
    queries = {query.id: query for query in experiment.selection.queries}
    # An experiment may be a part of its run.
    ids = queries if len(queries) >= stored["queries"] else None

    def entries() -> Iterator[Entry]:
        return (r for r in store.read_entries(experiment.folder, stored, ids) if r["id"] in queries)

    done = {record["id"]: _is_right(record) for record in entries()}
    if experiment.grader is not None or callable(experiment.options.vote):
        # A user's function has no version, and may have been edited.
        for record in entries():
            _refuse_other_grades(experiment, model, queries[record["id"]], record)
    return done


def _refuse_other_grades(experiment: Experiment, model: Model, query: Query, record: Entry) -> None:
    """Refuse to resume if a user's function now judges a stored answer otherwise."""
    placements = record["placements"] if is_scored(record) else []
    judged = {
        experiment.said(p["text"], p.get("fields")): (p["answer"], p["correct"])
        for p in placements
        if p["finished"]
    }
    for said, then in judged.items():
        if then != experiment.judge(model, said, query):
            raise ValueError(
                f"{experiment.folder} can't be resumed: {experiment.task.name}'s grader has "
                f"changed since, and reads an answer to query {query.id} differently; report "
                "still opens it, and a new run needs another folder"
            )


def _refuse_other_run(folder: Path, stored: Manifest, manifest: Manifest) -> None:
    same_task = stored["settings"]["task"] == manifest["settings"]["task"]
    other_grader = same_task and stored.get("grader") != manifest["grader"]
    if stored["version"] != schema.VERSION or other_grader:
        release = stored["versions"].get("dllm-fast")
        raise ValueError(
            f"{folder} was made by another release, dllm-fast {release}, whose answers or grades "
            "may differ; report still opens it. Finish it with that release, or choose another "
            "folder"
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
    """What a resumed run must share besides its model. Data counts by content, not by name."""
    settings = {k: v for k, v in manifest["settings"].items() if k not in ("model", "fingerprint")}
    return settings | {"data": manifest["data"]["digest"], "examples": manifest["examples"]}


def _refuse_changes(folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for key in {**stored, **given}:
        then, now = stored.get(key), given.get(key)
        if isinstance(then, dict) and isinstance(now, dict):
            _refuse_changes(folder, then, now)
        elif then != now:
            raise ValueError(
                f"{folder} holds a run with {key} {then!r:.60}, not {now!r:.60}; "
                "resume it with its own settings, or choose another folder"
            )
