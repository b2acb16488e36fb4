"""Runs each benchmark in a process of its own, so that none can spoil another.

A CUDA error poisons its process for good, and GPU time is scarce. So each figure is printed and
saved as it comes, and whatever a benchmark measured before it failed is kept.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.figures import Figure
from dllm_fast.formats.files import check_replaceable, write_whole
from dllm_fast.formats.tables import Table


class Job(NamedTuple):
    """One benchmark, with everything about it decided."""

    name: str
    measure: Callable[[], Iterable[Figure]]  # it must pickle, so it can't be a lambda
    setup: Mapping[str, Any]  # the machine, the commit and the options, to store with the figures
    seconds: float | None = None  # its time limit, plus what earlier jobs left of theirs
    skipped: str | None = None  # why it can't run here


@dataclasses.dataclass
class Result:
    job: Job
    figures: list[Figure] = dataclasses.field(default_factory=list)
    failure: str | None = None
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        ending = dict(failure=self.failure, skipped=self.job.skipped, seconds=self.seconds)
        return {**self.job.setup, "figures": [x.to_dict() for x in self.figures], **ending}


class ResultsFile:
    """The JSON file of `--out`. A result replaces only an earlier one of the same benchmark."""

    def __init__(self, path: Path) -> None:
        self._path = path / "benchmarks.json" if path.is_dir() else path
        check_replaceable(self._path, rb'\{\s*"benchmarks":', "file of benchmark results")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        earlier = self._path.read_text() if self._path.is_file() else ""
        self._stored = json.loads(earlier)["benchmarks"] if earlier else {}

    def save(self, result: Result) -> None:
        if result.job.skipped and result.job.name in self._stored:
            return
        self._stored[result.job.name] = result.to_dict()
        write_whole(self._path, json.dumps({"benchmarks": self._stored}, indent=1, default=str))


class _Failure(Exception):
    """Raised in the main process when a job's own process fails."""


def _work(job: Job, pipe: Connection) -> None:
    os.setpgrp()  # so that whatever it starts ends with it
    try:
        for figure in job.measure():
            pipe.send(figure)
        pipe.send(None)
    except (ValueError, OSError) as error:  # a bad flag or file, which needs no traceback
        pipe.send(" ".join(str(error).split()))
    except Exception:
        pipe.send(traceback.format_exc())


def _figures(job: Job, limit: float | None) -> Iterator[Figure]:
    """Yield the job's figures as its process sends them."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, theirs))
    start = time.monotonic()
    process.start()
    theirs.close()
    try:
        while ours.poll(None if limit is None else max(0, start + limit - time.monotonic())):
            if (message := ours.recv()) is None:
                process.join(10)  # so that it can clean up after itself
                return
            if not isinstance(message, Figure):
                raise _Failure(message)
            yield message
        raise _Failure(f"it ran past its limit of {limit:.0f} s")
    except EOFError:
        process.join(5)
        raise _Failure(f"its process died with exit code {process.exitcode}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have had its own group yet
        process.join()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _run_job(job: Job, limit: float | None, save: Callable[[Result], None]) -> Result:
    _say(job.name if limit is None else f"{job.name} (at most {limit:.0f} s)")
    result, start = Result(job, failure="it was interrupted"), time.monotonic()
    try:
        with contextlib.closing(_figures(job, limit)) as figures:
            for figure in figures:
                _say("  " + " | ".join(filter(None, figure.cells())))
                result.figures.append(figure)
                save(result)
        result.failure = None
    except _Failure as failure:
        result.failure = str(failure)
        _say(f"  FAILED: {failure}")
    result.seconds = time.monotonic() - start
    return result


def run(jobs: Sequence[Job], out: ResultsFile | None = None) -> list[Result]:
    """Run the jobs in turn, and report their progress on standard error."""
    save = out.save if out else lambda result: None
    results, spare = [], 0.0
    for job in jobs:
        limit = None if job.seconds is None else job.seconds + spare
        result = Result(job) if job.skipped else _run_job(job, limit, save)
        spare = spare if limit is None else max(0, limit - result.seconds)
        save(result)
        results.append(result)
    return results


def table(title: str, results: Sequence[Result]) -> Table:
    """Return one row for each figure, and one for each job that failed or was skipped."""
    rows = []
    for result in results:
        name = result.job.name
        rows += [(name, *figure.cells()) for figure in result.figures]
        if result.failure:
            rows.append((name, result.failure.splitlines()[-1], "FAILED", "", ""))
        if result.job.skipped:
            rows.append((name, result.job.skipped, "skipped", "", ""))
    return Table(title, ("Benchmark", "Figure", "Result", "Baseline", "Target"), rows)
