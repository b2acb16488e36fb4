"""Run benchmarks, and print one table with each figure beside its baseline.

With no flags this runs the headline set, on a GPU if there is one. docs/benchmarks.md has the
figures that we measured, and their methods. The exit status counts the benchmarks that failed. A
missed target is a finding, and no failure.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import toy_data
from benchmarks.catalog import BENCHMARKS, GROUPS, SETS, Benchmark
from benchmarks.runner import Job, ResultsFile, run, table
from dllm_fast.formats.tables import show

NAMES = (
    {name: [name] for name in BENCHMARKS}
    | {name: [benchmark.name for benchmark in group] for name, group in GROUPS.items()}
    | SETS
)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


_FLAGS: dict[str, dict[str, Any]] = {
    "model": dict(help="a hub id or a folder, for real weights"),
    "shape": dict(choices=["llada-8b", "dream-7b", "qwen3-0.6b"], help="for random weights"),
    "task": dict(help="a task of `dllm-fast eval`; with random weights, gsm8k or sudoku"),
    "task_file": dict(type=Path, metavar="FILE", help="the task's queries and examples"),
    "gen_length": dict(type=_positive, metavar="N", help="in place of the task's length"),
    "queries": dict(type=_positive, metavar="N", help="how many queries"),
    "data": dict(type=_folder, metavar="FOLDER", help="public data, laid out as the manual says"),
    "runs": dict(type=Path, metavar="FOLDER", help="keep the answers here, and resume from them"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="name every benchmark, group and set")
    add("--only", nargs="+", action="extend", metavar="NAME", help="benchmarks, groups or sets")
    add("--toy", action="store_true", help="run tiny sizes on the CPU; by default, of all")
    add("--out", type=Path, metavar="FILE", help="store the figures as JSON; it may be a folder")
    add("--device", choices=["cpu", "cuda"], help="by default a GPU, if there is one")
    some = parser.add_argument_group("flags that some benchmarks take, as --list shows")
    for name, keywords in _FLAGS.items():
        some.add_argument(_spelled(name), **keywords)
    return parser


def _spelled(flag: str) -> str:
    return "--" + flag.replace("_", "-")


def listing() -> str:
    lines = []
    for name, group in GROUPS.items():
        lines.append(f"{name}:")
        for benchmark in group:
            notes = [*map(_spelled, benchmark.flags)]
            notes += {"cpu": ["on the CPU"], "cuda": ["needs a GPU"], None: []}[benchmark.device]
            about = benchmark.about + (f" ({', '.join(notes)})" if notes else "")
            lines.append(f"  {benchmark.name:16} {about}")
    return "\n".join([*lines, *(f"{name}: {', '.join(some)}" for name, some in SETS.items())])


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        root = Path(__file__).parent
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):  # a copy of the source, or no git
        return "unknown"


def _obstacle(benchmark: Benchmark, device: str, toy: bool, given: Mapping[str, Any]) -> str | None:
    """Return why the benchmark can't run here, or None if it can."""
    if benchmark.toy is None if toy else benchmark.device == "cuda" and device != "cuda":
        return "it needs a GPU"
    if missing := [name for name in benchmark.needs if importlib.util.find_spec(name) is None]:
        return f"{' and '.join(missing)} can't be imported"
    if "data" in benchmark.flags and "data" not in given:
        return "it needs --data"
    return None


def plan(
    benchmarks: Sequence[Benchmark], device: str, toy: bool, given: Mapping[str, Any], scratch: Path
) -> tuple[str, list[Job]]:
    """Return a description of this machine, and a job for each benchmark."""
    from dllm_fast import environment  # it imports torch, which --list and --help can do without

    commit, versions = _commit(), environment.versions()
    given = {"data": toy_data.write(scratch / "data"), **given} if toy else dict(given)
    # Answers are kept by commit, so that no figure comes from other code than the table names.
    given["runs"] = given.get("runs", scratch) / (f"{commit}-toy" if toy else commit)
    jobs = []
    for benchmark in benchmarks:
        own_device = "cpu" if benchmark.device == "cpu" else device
        sizes = (benchmark.toy or {}) if toy else benchmark.gpu if own_device == "cuda" else {}
        options = {**sizes, **{name: given[name] for name in benchmark.flags if name in given}}
        machine = environment.device_name(own_device)
        jobs.append(
            Job(
                benchmark.name,
                partial(benchmark.measure, own_device, **options),
                dict(machine=machine, commit=commit, versions=versions, options=options),
                benchmark.gpu_seconds if own_device == "cuda" else None,
                _obstacle(benchmark, device, toy, given),
            )
        )
    title = f"{environment.device_name(device)}; torch {versions['torch']}; commit {commit}"
    if on_the_cpu := [x.name for x in benchmarks if device == "cuda" and x.device == "cpu"]:
        title += f"; {', '.join(on_the_cpu)} on {environment.device_name('cpu')}"
    return title + "; toy sizes, so the figures mean nothing" * toy, jobs


def _chosen(names: Sequence[str], given: Mapping[str, Any]) -> list[Benchmark]:
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"there is no benchmark named {unknown[0]!r}; --list names them")
    if "model" in given and "shape" in given:
        raise ValueError("--model has real weights and --shape has random ones; give only one")
    chosen = [BENCHMARKS[x] for x in dict.fromkeys(x for name in names for x in NAMES[name])]
    for flag in given:
        if not any(flag in benchmark.flags for benchmark in chosen):
            takers = ", ".join(name for name, x in BENCHMARKS.items() if flag in x.flags)
            raise ValueError(f"{_spelled(flag)} is only for {takers}; pick one with --only")
    return chosen


def _device(asked: str | None, toy: bool) -> str:
    from dllm_fast import environment

    if toy and asked == "cuda":
        raise ValueError("--toy runs on the CPU; drop --device cuda")
    return environment.usable_device("cpu" if toy else asked).type


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.list:
        print(listing())
        return 0
    given = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    try:
        chosen = _chosen(options.only or (list(GROUPS) if options.toy else ["headline"]), given)
        device = _device(options.device, options.toy)
        out = ResultsFile(options.out) if options.out else None
    except (ValueError, OSError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as scratch:
        title, jobs = plan(chosen, device, options.toy, given, Path(scratch))
        results = run(jobs, out)
    show(table(title, results))
    return sum(result.failure is not None for result in results)


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(main())
