"""Conformance and the benchmarks on a GPU, into one JSON file. It needs no network or weights."""

import argparse
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import step
from benchmarks.stages import Figure, Stage, run
from dllm_fast import environment
from dllm_fast.ops.selfcheck import find_fault

ROOT = Path(__file__).parents[1]
_ON_A_GPU = re.compile(r"needs_gpu|needs_cuda|gpu_backends|def test_\w+\([^)]*\bbackend\b")


def smoke(device: str) -> Iterator[Figure]:
    for backend in step.backends_on(device):
        if fault := find_fault(backend, torch.device(device)):
            raise RuntimeError(f"backend {backend!r} is wrong: {fault}")
        yield Figure(f"{backend} agrees with the reference", True)


def tests(device: str, selection: Sequence[str]) -> Iterator[Figure]:
    """pytest's own output streams through."""
    step.backends_on(device)  # or a missing CUDA backend would only be skipped
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    subprocess.run([*command, "--continue-on-collection-errors", *selection], cwd=ROOT, check=True)
    yield Figure("passed", True)


def _call(device: str, function: str, **options: Any) -> Iterator[Figure]:
    return pkgutil.resolve_name(function)(device, **options)


def _stage(
    name: str, seconds: float, function: str, needs: Sequence[str] = (), **options: Any
) -> Stage:
    """Its `function` is imported in its own process, so that no stage needs another's packages."""
    return Stage(name, seconds, partial(_call, function=f"benchmarks.{function}", **options), needs)


def _tests(name: str, seconds: float, files: Sequence[str], *needs: str) -> Stage:
    return _stage(
        name,
        seconds,
        "gpu_suite:tests",
        ["pytest", "transformers", *needs],
        selection=["-m", "gpu", *files],
    )


def gpu_test_files() -> list[str]:
    """No others are collected, since they may import packages that the machine lacks."""
    files = sorted(ROOT.glob("tests/*/test_*.py"))
    return [str(x.relative_to(ROOT)) for x in files if _ON_A_GPU.search(x.read_text())]


_POCKET, _FAMILIES = ["tests/models/test_pocket.py"], ["tests/models/test_families.py"]
_OPS = [file for file in gpu_test_files() if file.startswith("tests/ops")]
_DECODING = [file for file in gpu_test_files() if file not in (*_OPS, *_POCKET, *_FAMILIES)]
_LLADA, _DREAM = (dict(model=model, task="gsm8k") for model in ("llada-8b", "dream-7b"))
_DREAM_STEP = 9, 512, 152064

# The most telling first. Their limits leave 80 s of eight minutes to the build.
DEFAULT = [
    _stage("smoke", 50, "gpu_suite:smoke"),
    _stage("replays", 70, "replays:measure", model="llada-8b"),
    _stage("packed", 25, "packed:measure", beyond=2**32, **_LLADA),
    _stage("engine", 135, "engine:at_work", ["transformers"], **_LLADA),
    _stage("fp8", 90, "engine:in_eight_bits", kind="fp8", **_LLADA),
    _stage("bandwidth", 30, "step:against_bandwidth", shape=step.LLADA_STEP),
]
STAGES = [
    *DEFAULT,
    _tests("conformance", 240, _OPS),
    _tests("decoding", 420, _DECODING),
    _tests("pocket", 180, _POCKET, "msgspec"),
    _tests("families", 180, _FAMILIES, "msgspec"),
    _stage("w8a8", 150, "engine:in_eight_bits", kind="w8a8", **_LLADA),
    _stage("int8", 150, "engine:in_eight_bits", ["torchao"], kind="int8", **_LLADA),
    _stage("sample", 30, "step:sample_against_bandwidth", shape=step.LLADA2_STEP),
    _stage(
        "schedulers",
        90,
        "schedulers:measure",
        ["diffusers"],
        shape=step.LLADA2_STEP,
        model="llada-8b",
    ),
    _stage("sampling", 60, "step:against_greedy", shape=step.LLADA_STEP),
    _stage("sweep", 60, "step:sweep", shape=step.LLADA_STEP),
    _stage("rivals", 90, "step:against_rivals", shape=step.LLADA_STEP),
    _stage("latency", 30, "step:latency", shape=(5, 24, 126464)),
    _stage("launch", 30, "launch:measure"),
    _stage("instructions", 60, "instructions:figures"),
    _stage(
        "routing-llada-sudoku",
        180,
        "routing:measure",
        ["transformers"],
        model="llada-8b",
        task="sudoku",
    ),
    _stage("routing-llada-gsm8k", 360, "routing:measure", ["transformers"], **_LLADA),
    _stage(
        "routing-dream-sudoku",
        180,
        "routing:measure",
        ["transformers"],
        model="dream-7b",
        task="sudoku",
    ),
    _stage("replays-dream", 70, "replays:measure", model="dream-7b"),
    _stage("packed-dream", 30, "packed:measure", beyond=2**32, **_DREAM),
    _stage("bandwidth-dream", 60, "step:against_bandwidth", shape=_DREAM_STEP),
    _stage("rivals-dream", 90, "step:against_rivals", shape=_DREAM_STEP),
]

# What --toy puts in place of a stage's keyword arguments.
TOY = dict(
    shape=(2, 4, 512),
    beyond=2**18,
    model="toy",
    task="toy",
    selection=["-k", "ties and torch-cpu", "tests/ops/test_confidence.py"],
)
NEEDS_GPU = {"sweep"}


def toy(stage: Stage) -> Stage:
    smaller = {name: TOY[name] for name in stage.figures.keywords if name in TOY}
    return stage._replace(figures=partial(stage.figures, **smaller))


def main(arguments: list[str] | None = None) -> int:
    names = [stage.name for stage in STAGES]
    epilog = f"Stages, of which the first {len(DEFAULT)} run by default: {', '.join(names)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=ROOT / "benchmarks/results/gpu.json",
        help="the results' file or folder",
    )
    add("--only", nargs="+", action="extend", choices=names, metavar="STAGE", help="run just these")
    add("--toy", action="store_true", help="the same code, tiny and on the CPU")
    options = parser.parse_args(arguments)
    if not options.toy and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --toy runs the same code on the CPU")

    stages = [stage for stage in STAGES if stage.name in options.only] if options.only else DEFAULT
    if options.toy:
        stages = [toy(stage) for stage in stages if stage.name not in NEEDS_GPU]
    device = "cpu" if options.toy else "cuda"
    machine = {"device": environment.device_name(device), **environment.versions()}
    return run(stages, device, options.out, machine)


if __name__ == "__main__":
    sys.exit(main())
