"""A run on disk: manifest.json, and a file of records for each rank."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dllm_fast.decoding.history import History
from dllm_fast.evaluation.record_files import Line, mend_end, read_records
from dllm_fast.evaluation.shapes import Json, check_manifest
from dllm_fast.routing.settings import defaults
from dllm_fast.search import Conditions

FORMAT, VERSION = "dllm-fast run", 2
MANIFEST = "manifest.json"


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
        line = record["traces"]
        if not isinstance(line, Line):
            return self._histories(record)
        try:
            return self._histories(record | {"traces": line.read()["traces"]})
        except KeyError as error:
            raise line.damaged(f"a trace has no {error}") from None
        except (TypeError, ValueError) as error:
            raise line.damaged(f"{error!s:.100}") from None

    def _histories(self, record: Json) -> dict[int, History]:
        return {
            placement["position"]: _history(placement, trace, self.settings)
            for placement, trace in zip(record["placements"], record["traces"], strict=True)
            if placement["finished"]
        }


class StoredHistories:
    """Those of each scored query, read as they are reached and as often as they are asked for."""

    def __init__(self, run: Run) -> None:
        self.run, self.records = run, run.scored

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[dict[int, History]]:
        return map(self.run.histories, self.records)


def _history(placement: Json, trace: Json, settings: Json) -> History:
    by_step = np.array(trace["step_confidence"], float)
    by_token = np.array(trace["token_confidence"], float)
    unmask_step = np.array(trace["unmask_step"], np.int64)
    stored_masked = trace.get("masked_confidence")
    masked = None if stored_masked is None else np.array(stored_masked, float)
    if (
        not unmask_step.shape == by_token.shape == (settings["gen_length"],)
        or by_step.ndim != 1
        or not 0 <= unmask_step.max() < len(by_step) - 1 <= settings["steps"]
        or (masked is not None and masked.shape != by_step.shape)
        or not np.isfinite(by_step.sum() + by_token.sum())
    ):
        raise ValueError(f"the trace of placement {placement['position']} doesn't fit the run")
    return History(
        by_step,
        unmask_step,
        by_token,
        total=settings["steps"] + 1,
        by_tokens=settings["sampler"]["threshold"] is not None,
        masked_confidence=masked,
        answer_confidence=placement.get("answer_confidence"),
        stopped=bool(unmask_step.min() < 0),
    )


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
    manifest = read_manifest(folder)
    records = sorted(read_records(folder, manifest), key=lambda record: record["id"])
    return Run(folder, manifest, records)


def read_manifest(folder: Path) -> Json:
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
    try:
        if isinstance(settings := manifest.get("settings"), dict):
            _add_defaults(settings)
        check_manifest(manifest)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return manifest


def _add_defaults(settings: Json) -> None:
    """A setting that is newer than the run was at its default."""
    settings |= {name: value for name, value in defaults().items() if name not in settings}
    if isinstance(settings["sampler"], dict):
        settings["sampler"] = defaults()["sampler"] | settings["sampler"]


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


@contextmanager
def appender(folder: Path, rank: int) -> Iterator[Callable[[Json], None]]:
    """A function that adds a record to this rank's file, and returns once it is on the disk."""
    if not (folder / MANIFEST).exists():
        raise ValueError(f"rank {rank} can't see {folder}; every node needs the same file system")
    path = folder / f"records-{rank}.jsonl"
    with path.open("a+b", buffering=0) as file:
        _lock(file, folder)
        mend_end(file)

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
