"""Start a run's folder, or check that what it holds can go on under the command at hand."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dllm_fast.evaluation import record_files, store
from dllm_fast.evaluation.job import Job
from dllm_fast.evaluation.reading import Query
from dllm_fast.evaluation.selection import Selection
from dllm_fast.evaluation.shapes import Json
from dllm_fast.formats.files import write_whole
from dllm_fast.models.identity import differing_part

_CHANGED_SINCE_VERSION_1 = {
    "instruction": r"--instruction no longer turns \n, \t and \\ into other characters",
    "data": "that run counted every column, used or not, and read each cell as it was encoded",
}


class Resumed(NamedTuple):
    manifest: Json  # the one in the folder
    done: dict[int, bool | None]  # by query: whether it was right, or None if it failed


def start_or_resume(job: Job, manifest: Json) -> Resumed:
    """What the job's folder already holds. Other settings are refused once it holds a record."""
    folder = job.folder
    manifest = json.loads(json.dumps({"format": store.FORMAT, "version": store.VERSION} | manifest))
    if (folder / store.MANIFEST).exists() or record_files.paths_in(folder):
        stored = store.read_manifest(folder)
        if next(record_files.read_records(folder, stored), None):
            _refuse_other_run(folder, stored, manifest, job.selection)
            done = _done(job, stored)
            if manifest["queries"] > stored["queries"]:
                stored["queries"] = manifest["queries"]
                stored["settings"]["limit"] = manifest["settings"]["limit"]
                _write(folder, stored)
            return Resumed(stored, done)
    # The same command on the same weights names its run alike, so its records may be pooled.
    whose = json.dumps([_identity(manifest), manifest["settings"]["fingerprint"]], sort_keys=True)
    manifest |= {"run": hashlib.sha256(whose.encode()).hexdigest()[:12], "grader": job.task.grader}
    _write(folder, manifest)
    return Resumed(manifest, {})


def _write(folder: Path, manifest: Json) -> None:
    write_whole(folder / store.MANIFEST, json.dumps(manifest, indent=1) + "\n")


def is_right(record: Json) -> bool | None:
    return None if "error" in record else record["placements"][record["position"]]["correct"]


def _done(job: Job, stored: Json) -> dict[int, bool | None]:
    queries = {query.id: query for query in job.selection.queries}
    ids = queries if len(queries) >= stored["queries"] else None  # a job may be a part of its run

    def records() -> Iterator[Json]:
        return (r for r in record_files.read_records(job.folder, stored, ids) if r["id"] in queries)

    done = {record["id"]: is_right(record) for record in records()}
    # A user's function has no version, and may have been edited.
    own = job.grader is not None or callable(job.settings.vote)
    if own or (len(done) < len(queries) and stored.get("grader", 1) != job.task.grader):
        for record in records():
            _refuse_other_grades(job, queries[record["id"]], record)
    return done


def _refuse_other_grades(job: Job, query: Query, record: Json) -> None:
    """A corrected grader may finish a run in which it would have changed nothing."""
    placements = record.get("placements", ())
    judged = {p["text"]: (p["answer"], p["correct"]) for p in placements if p["finished"]}
    for text, then in judged.items():
        if then != job.judge(text, query):
            raise ValueError(
                f"{job.folder} can't be resumed: {job.task.name}'s grader has changed since, and "
                f"reads an answer to query {query.id} differently; report still opens it, and a "
                "new run needs another folder"
            )


def _refuse_other_run(folder: Path, stored: Json, manifest: Json, selection: Selection) -> None:
    then, now = stored["settings"], manifest["settings"]
    part = differing_part(then["model"], then["fingerprint"], now["model"], now["fingerprint"])
    if part is not None:
        raise ValueError(
            f"{folder} holds a run of {then['model']}, and this model differs in its "
            f"{part}; resume it with its own model, or choose another folder"
        )
    given = _identity(manifest)
    if stored["data"]["digest"] == selection.whole_digest:
        given["data"] = selection.whole_digest
    if manifest["queries"] >= stored["queries"]:  # a larger sample holds every smaller one
        given["limit"] = then["limit"]
    notes = _CHANGED_SINCE_VERSION_1 if stored["version"] == 1 else {}
    _refuse_changes(folder, _identity(stored), given, notes)


def _identity(manifest: Json) -> Json:
    """What a resumed run must share besides its model. Data counts by content, not by name."""
    settings = {k: v for k, v in manifest["settings"].items() if k not in ("model", "fingerprint")}
    return settings | {"data": manifest["data"]["digest"], "examples": manifest["examples"]}


def _refuse_changes(
    folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any], notes: Mapping[str, str]
) -> None:
    for key in {**stored, **given}:
        then, now = stored.get(key), given.get(key)
        if isinstance(then, dict) and isinstance(now, dict):
            _refuse_changes(folder, then, now, notes)
        elif then != now:
            note = f" ({notes[key]})" if key in notes else ""
            raise ValueError(
                f"{folder} holds a run with {key} {then!r:.60}, not {now!r:.60}{note}; "
                "resume it with its own settings, or choose another folder"
            )
