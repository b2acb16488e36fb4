"""A run on disk: manifest.json, and a records-RANK.jsonl for each rank with a line a query.

Lines are only ever appended, so a crash can damage nothing but the end of the last one.
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dllm_fast.decoding.history import Floats, History
from dllm_fast.models.identity import differing_part
from dllm_fast.routing.settings import defaults
from dllm_fast.search import Conditions

FORMAT, VERSION = "dllm-fast run", 2
MANIFEST = "manifest.json"
_TRACES_KEY, _TRACES_END = b',"traces":', b"]}]"

Json = dict[str, Any]


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Json
    records: list[Json]  # by id, the failed ones included; read traces through `histories`

    @property
    def settings(self) -> Json:
        return self.manifest["settings"]

    @property
    def scored(self) -> list[Json]:
        return [record for record in self.records if "error" not in record]

    @property
    def exhaustive(self) -> bool:
        """Whether every placement of every query was decoded."""
        settings = self.settings
        every = len(settings["positions"]) == settings["shots"] + 1
        return every and settings["search"]["name"] == "exhaustive"

    @property
    def conditions(self) -> Conditions:
        return Conditions.read(self.settings)

    def histories(self, record: Json) -> dict[int, History]:
        """Of a record's finished placements, by position."""
        traces = record["traces"]
        traces = json.loads(traces) if isinstance(traces, bytes) else traces
        return {
            placement["position"]: History(
                np.array(trace["step_confidence"], float),
                np.array(trace["unmask_step"]),
                np.array(trace["token_confidence"], float),
                total=self.settings["steps"] + 1,
                by_tokens=self.settings["sampler"]["threshold"] is not None,
                masked_confidence=_array(trace.get("masked_confidence")),
                answer_confidence=placement.get("answer_confidence"),
                stopped=-1 in trace["unmask_step"],
            )
            for placement, trace in zip(record["placements"], traces, strict=True)
            if placement["finished"]
        }


def _array(values: list[float] | None) -> Floats | None:
    return None if values is None else np.array(values, float)


def trace_record(history: History | None) -> Json:
    """An unfinished placement has no history, and keeps nothing."""
    if history is None:
        return {"unmask_step": []}
    masked = history.masked_confidence
    return {
        "masked_confidence": None if masked is None else masked.round(8).tolist(),
        "step_confidence": history.step_confidence.round(8).tolist(),
        "token_confidence": history.token_confidence.round(8).tolist(),
        "unmask_step": history.unmask_step.tolist(),
    }


def read_run(folder: str | os.PathLike[str]) -> Run:
    folder = Path(folder)
    manifest = _read_manifest(folder)
    records: dict[int, Json] = {}
    for path in _record_files(folder):
        for record in _read_records(path):
            records.setdefault(record["id"], record)
    return Run(folder, manifest, [records[key] for key in sorted(records)])


def _record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("records-*.jsonl"))


def _read_manifest(folder: Path) -> Json:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} has no {MANIFEST}, so it is not a run; make one with eval")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by dllm-fast eval")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {manifest.get('version')!r}, and this release reads up to "
            f"{VERSION}; upgrade dllm-fast"
        )
    # A setting that is newer than the run was at its default.
    settings = manifest["settings"]
    settings |= {name: value for name, value in defaults().items() if name not in settings}
    settings["sampler"] = defaults()["sampler"] | settings["sampler"]
    return manifest | {"settings": settings}


def _split_off_traces(line: bytes) -> tuple[bytes, bytes | None]:
    """A record's JSON without its traces, and the traces' own JSON.

    They are the last key and most of the line, and tables don't need them, so they are parsed
    only on demand. A line that isn't laid out as we write it is left whole.
    """
    others, key, rest = line.rstrip().partition(_TRACES_KEY)
    traces, closing_brace = rest[:-1], rest[-1:]
    if key and closing_brace == b"}" and traces.endswith(_TRACES_END) and key not in traces:
        return others + closing_brace, traces
    return line, None


def _parse(line: bytes) -> Json:
    others, traces = _split_off_traces(line)
    record = json.loads(others)
    if traces is not None:
        record["traces"] = traces
    if (
        not isinstance(record, dict)
        or "id" not in record
        or not record.keys() & {"error", "traces"}
    ):
        raise ValueError("it is no record")
    return record


def _read_records(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _parse(line)
            except ValueError as error:
                if line.endswith(b"\n"):  # else it is a torn last line, and its query is redone
                    raise ValueError(
                        f"{path}, line {number} is damaged ({error}); delete that line, and the "
                        "same eval command will redo its query"
                    ) from error


def _lock(file: BinaryIO, folder: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it, even on kill -9
    except BlockingIOError:
        raise ValueError(
            f"another process is writing to {folder}; wait for it, or choose another folder"
        ) from None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("ab") as file:
        _lock(file, folder)
        yield


def start_or_resume(folder: Path, manifest: Json) -> Run:
    """What `folder` already holds. Other settings are refused once it holds a record."""
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **manifest}))
    if (folder / MANIFEST).exists() or _record_files(folder):
        run = read_run(folder)
        if run.records:
            _refuse_other_model(folder, run.settings, manifest["settings"])
            _refuse_changes(folder, _identity(run.manifest), _identity(manifest))
            return run
    scratch = folder / f"{MANIFEST}.partial"
    with scratch.open("w", encoding="utf-8") as file:
        file.write(json.dumps(manifest, indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(folder / MANIFEST)
    return Run(folder, manifest, [])


def _refuse_other_model(folder: Path, then: Json, now: Json) -> None:
    part = differing_part(then["model"], then["fingerprint"], now["model"], now["fingerprint"])
    if part is not None:
        raise ValueError(
            f"{folder} holds a run of {then['model']}, and this model differs in its "
            f"{part}; resume it with its own model, or choose another folder"
        )


def _identity(manifest: Json) -> Json:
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


@contextmanager
def appender(folder: Path, rank: int) -> Iterator[Callable[[Json], None]]:
    """A function that adds a record to this rank's file, and returns once it is on the disk."""
    if not (folder / MANIFEST).exists():
        raise ValueError(f"rank {rank} can't see {folder}; every node needs the same file system")
    path = folder / f"records-{rank}.jsonl"
    with path.open("a+b", buffering=0) as file:
        _lock(file, folder)
        _mend_end(file, path.read_bytes().rpartition(b"\n")[2])

        def append(record: Json) -> None:
            line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
            try:
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError as error:
                raise OSError(
                    f"can't write to {path}: {error.strerror}; finished queries are kept, "
                    "and the same command resumes"
                ) from error

        yield append


def _mend_end(file: BinaryIO, unterminated: bytes) -> None:
    try:
        _parse(unterminated)
    except ValueError:
        file.truncate(file.seek(0, os.SEEK_END) - len(unterminated))
    else:
        file.write(b"\n")
