"""Run benchmarks so that none can spoil another: a process and a time limit for each.

A CUDA error poisons its process for good, and GPU time is scarce. So each figure is printed and
saved as it comes, and whatever a stage measured before it failed is kept.
"""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from dllm_fast.formats.tables import Table, markdown


class Figure(NamedTuple):
    name: str
    value: Any  # whatever JSON holds; a number if there is a target
    at_least: float | None = None
    at_most: float | None = None
    seconds: float | None = None  # the time of which it is a ratio

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def shown(self) -> str:
        value = f"{self.value:.4g}" if isinstance(self.value, float) else json.dumps(self.value)
        return value if self.seconds is None else f"{value}, in {1e3 * self.seconds:,.1f} ms"

    @property
    def verdict(self) -> str:
        target = (
            f"most {self.at_most:.3g}" if self.at_least is None else f"least {self.at_least:.3g}"
        )
        return f"at {target}; {'met' if self.met else 'MISSED'}"

    def __str__(self) -> str:
        return f"{self.name}: {self.shown}" + (
            "" if self.met is None else f" (target: {self.verdict})"
        )

    def to_dict(self) -> dict[str, Any]:
        fields = self._asdict() | {"met": self.met}
        return {key: x for key, x in fields.items() if key != "name" and x is not None}


class Stage(NamedTuple):
    name: str
    seconds: float  # its time limit, to which is added what earlier stages left of theirs
    figures: Callable[[str], Iterable[Figure]]  # of a device; it must pickle, so no lambda
    needs: Sequence[str] = ()  # optional packages, without which it is skipped


def _work(stage: Stage, device: str, pipe: Connection) -> None:
    os.setpgrp()  # so that whatever it starts ends with it
    try:
        for figure in stage.figures(device):
            pipe.send(figure)
        pipe.send(None)
    except Exception:
        pipe.send(traceback.format_exc())


def _run_stage(stage: Stage, device: str, keep: Callable[[Figure], None]) -> str | None:
    """Returns why it failed, if it did."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(stage, device, theirs))
    deadline = time.monotonic() + stage.seconds
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            message = ours.recv()
            if not isinstance(message, Figure):
                return message
            keep(message)
        return f"it ran past its limit of {stage.seconds:g} s"
    except EOFError:
        process.join(5)
        return f"its process died with exit code {process.exitcode}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have had its own group yet
        process.join()


def _summary(results: dict[str, Any], machine: dict[str, Any]) -> Table:
    """Each figure that has a target, and each stage that didn't finish."""
    rows = []
    for stage, result in results.items():
        for name, fields in result["figures"].items():
            figure = Figure(name, **{key: x for key, x in fields.items() if key != "met"})
            if figure.met is not None:
                rows.append((stage, name, figure.shown, figure.verdict))
        if result["failure"] or "skipped" in result:
            why = result["failure"] or result["skipped"]
            rows.append(
                (stage, why.splitlines()[-1], "", "FAILED" if result["failure"] else "skipped")
            )
    title = ", ".join(x if key == "device" else f"{key} {x}" for key, x in machine.items() if x)
    return Table(title, ("Stage", "Figure", "Measured", "Target"), rows)


def run(stages: Sequence[Stage], device: str, out: Path, machine: dict[str, Any]) -> int:
    """Returns how many stages failed. A missed target is a finding, and no failure.

    Other stages' results that `out` already holds for the same `machine` are kept.
    """
    out = out / "gpu.json" if out.is_dir() else out
    earlier = json.loads(out.read_text()) if out.exists() else {}
    results = earlier["stages"] if earlier.get("machine") == machine else {}
    out.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        draft = out.with_name(out.name + ".part")
        draft.write_text(json.dumps({"machine": machine, "stages": results}, indent=1) + "\n")
        draft.replace(out)

    def keep(figure: Figure) -> None:
        print(f"  {figure}", flush=True)
        result["figures"][figure.name] = figure.to_dict()
        save()

    deadline = time.monotonic()
    for stage in stages:
        deadline = max(deadline, time.monotonic()) + stage.seconds
        if missing := [name for name in stage.needs if importlib.util.find_spec(name) is None]:
            why = f"{' and '.join(missing)} can't be imported"
            print(f"{stage.name} is skipped: {why}", flush=True)
            results[stage.name] = {"figures": {}, "failure": None, "skipped": why}
            save()
            continue
        stage = stage._replace(seconds=round(deadline - time.monotonic()))
        print(f"{stage.name} (at most {stage.seconds:g} s)", flush=True)
        result = results[stage.name] = {"figures": {}, "failure": "it was interrupted"}
        save()
        start = time.monotonic()
        result |= {"failure": _run_stage(stage, device, keep), "seconds": time.monotonic() - start}
        save()
        if result["failure"]:
            print(f"  FAILED: {result['failure']}", flush=True)

    failed = [stage.name for stage in stages if results[stage.name]["failure"]]
    met = [x.get("met") for stage in stages for x in results[stage.name]["figures"].values()]
    print(f"{met.count(True)} targets met and {met.count(False)} missed; saved in {out}")
    print(f"Failed: {', '.join(failed)}" if failed else "No stage failed")
    print(f"\n{markdown(_summary(results, machine))}")
    return len(failed)
