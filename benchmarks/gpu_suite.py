"""Conformance, graph capture and the benchmarks on a GPU, into one JSON file. No network."""

import argparse
import json
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import overhead, passes, step, workload
from dllm_fast.evaluation import environment
from dllm_fast.ops.backends import get_backend

GPU_TESTS = ["tests/ops", "tests/decoding/test_parity.py", "tests/decoding/test_pitfalls.py"]
GPU_TESTS += ["tests/models/test_lean_forward.py"]
STEP_SHAPES = [(5, 256, 126464), (9, 512, 152064), (5, 24, 126464)]
WORKLOADS = [("llada-8b", "gsm8k"), ("llada-8b", "sudoku"), ("dream-7b", "sudoku")]


def conformance(toy: bool) -> str:
    selection = ["-k", "ties and torch-cpu"] if toy else ["-m", "gpu"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *selection, *GPU_TESTS]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout[-8000:] + done.stderr[-2000:])
    return done.stdout.splitlines()[-1]


def routing(model: str, task: str, device: str) -> dict:
    options = ["--model", model, "--task", task, "--device", device]
    work = workload.load(workload.parser(None).parse_args(options))
    return {"pass": passes.measure(work), "overhead": overhead.measure(work)}


def usable(backends: list[str], device: str) -> Iterator[str]:
    for name in backends:
        try:
            get_backend(name, torch.device(device))
            yield name
        except ValueError as error:
            print(error, file=sys.stderr)


def stages(toy: bool, device: str) -> Iterator[tuple[str, Callable[[], object]]]:
    backends = list(usable(["cpu"] if toy else ["triton", "cuda"], device))
    yield "conformance", partial(conformance, toy)
    for shape in [(2, 4, 512)] if toy else STEP_SHAPES:
        yield f"step {list(shape)}", partial(step.measure, shape, device, backends, 30)
    for model, task in [("toy", "toy")] if toy else WORKLOADS:
        yield f"routing {model} {task}", partial(routing, model, task, device)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--toy", action="store_true", help="the same code, tiny and on the CPU")
    options = parser.parse_args(arguments)
    if not options.toy and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --toy runs the same code on the CPU")

    device = "cpu" if options.toy else "cuda"
    report: dict = {"device": environment.device_name(device), "versions": environment.versions()}
    report |= {"results": {}, "failures": {}}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, stage in stages(options.toy, device):
        torch.compiler.reset()  # or earlier stages would use up the limit on recompilations
        try:
            report["results"][name] = stage()
            print(name, json.dumps(report["results"][name], indent=1), flush=True)
        except Exception:  # GPU time is scarce, so one failure must not cost the other stages
            report["failures"][name] = traceback.format_exc()
            print(name, report["failures"][name], flush=True)
        options.out.write_text(json.dumps(report, indent=1) + "\n")
    return len(report["failures"])


if __name__ == "__main__":
    sys.exit(main())
