"""Conformance and the benchmarks on a GPU, into one JSON file. It needs no network or weights."""

import argparse
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import instructions, launch, step
from benchmarks.stages import Figure, Stage, run
from dllm_fast import environment
from dllm_fast.ops.selfcheck import find_fault

ROOT = Path(__file__).parents[1]


def smoke(device: str) -> Iterator[Figure]:
    for backend in step.backends_on(device):
        if fault := find_fault(backend, torch.device(device)):
            raise RuntimeError(f"backend {backend!r} is wrong: {fault}")
        yield Figure(f"{backend} agrees with the reference", True)


def tests(device: str, selection: Sequence[str]) -> Iterator[Figure]:
    """pytest's own output streams through."""
    step.backends_on(device)  # or a missing CUDA backend would only be skipped
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    subprocess.run([*command, *selection], cwd=ROOT, check=True)
    yield Figure("passed", True)


def routing(device: str, model: str, task: str) -> Iterator[Figure]:
    from benchmarks import overhead, passes, workload  # transformers takes seconds to import

    options = ["--model", model, "--task", task, "--device", device]
    work = workload.load(workload.parser(None).parse_args(options))
    targets = {
        "of_matmul_peak": dict(at_least=0.75),
        "exhaustive_to_static": dict(at_most=len(work.prompts[0].examples) + 1),
        "outside_forward": dict(at_most=0.02),
    }
    for name, value in passes.measure(work).items():
        yield Figure(name, value, **targets.get(name, {}))
    for row in overhead.measure(work):
        method = row.pop("method")
        yield Figure(method, row)
        if method == "beam 1 after 1/16":
            yield Figure(f"{method}, over plain static", row["to_plain_static"], at_most=1)


def cached(device: str, toy: bool) -> Iterator[Figure]:
    from benchmarks import caches

    for result in caches.measure(device, toy):
        bound, _, number = result.target.rpartition(" ")
        target = {bound.replace(" ", "_"): float(number)} if bound else {}
        yield Figure(f"{result.work}, over {result.against}", result.ratio, **target)


def eight_bits(device: str, model: str, task: str) -> Iterator[Figure]:
    from benchmarks import quantized, shapes

    for name, row in quantized.measure(shapes.SHAPES[model], *shapes.TASKS[task], device).items():
        yield Figure(name, row)
        if name == "fp8":
            yield Figure("fp8, speed-up over bfloat16", row["speedup"], at_least=1.4)


def eight_bit_windows(device: str, model: str, task: str) -> Iterator[Figure]:
    from benchmarks import quantized, shapes

    seconds = quantized.window_pass(shapes.SHAPES[model], *shapes.TASKS[task], device)
    yield Figure("seconds for a window pass", seconds)
    for kind in ("w8a8", "fp8"):
        yield Figure(f"{kind}, over bfloat16", seconds[kind] / seconds["bfloat16"], at_most=0.75)


def packed(device: str, model: str, task: str) -> Iterator[Figure]:
    from benchmarks import engine

    return engine.packed_attention(device, model, task)


def at_work(device: str, model: str, task: str) -> Iterator[Figure]:
    from benchmarks import engine

    return engine.at_work(device, model, task)


LLADA, DREAM, SHORT = step.LLADA_STEP, (9, 512, 152064), (5, 24, 126464)
OPS_TESTS = ["-m", "gpu", "tests/ops"]
POCKET_TESTS = str(ROOT / "tests/models/test_pocket.py")


def gpu_tests(*, that_evaluate: bool) -> list[str]:
    """By file, since collecting one that evaluates imports packages that the machine may lack."""
    files = (
        x
        for folder in ("decoding", "engine", "models")
        for x in ROOT.glob(f"tests/{folder}/test_*.py")
    )
    texts = {str(file): file.read_text() for file in sorted(files) if str(file) != POCKET_TESTS}
    wanted = (x for x, text in texts.items() if "gpu" in text or "backend" in text)
    return [
        "-m",
        "gpu",
        *(x for x in wanted if ("dllm_fast.evaluation" in texts[x]) == that_evaluate),
    ]


# The most telling first: the first four take five minutes at most.
# A stage is a name, a limit in seconds, and a function of the device.
STAGES = [
    Stage("smoke", 60, smoke),
    Stage("packed", 30, partial(packed, model="llada-8b", task="gsm8k")),
    Stage("bandwidth", 45, partial(step.against_bandwidth, shape=LLADA)),
    Stage("engine", 165, partial(at_work, model="llada-8b", task="gsm8k")),
    Stage("sampling", 60, partial(step.against_greedy, shape=LLADA)),
    Stage("sweep", 60, partial(step.sweep, shape=LLADA)),
    Stage("conformance", 240, partial(tests, selection=OPS_TESTS), ["pytest"]),
    Stage(
        "pocket", 180, partial(tests, selection=["-m", "gpu", POCKET_TESTS]), ["pytest", "msgspec"]
    ),
    Stage("caches", 240, partial(cached, toy=False)),
    Stage("routing-llada-sudoku", 180, partial(routing, model="llada-8b", task="sudoku")),
    Stage("rivals", 90, partial(step.against_rivals, shape=LLADA)),
    Stage("latency", 30, partial(step.latency, shape=SHORT)),
    Stage("launch", 30, launch.measure),
    Stage("decoding", 300, partial(tests, selection=gpu_tests(that_evaluate=False)), ["pytest"]),
    Stage(
        "families",
        180,
        partial(tests, selection=gpu_tests(that_evaluate=True)),
        ["pytest", "msgspec"],
    ),
    Stage("eight-bits", 240, partial(eight_bits, model="llada-8b", task="gsm8k"), ["torchao"]),
    Stage(
        "eight-bit-windows",
        240,
        partial(eight_bit_windows, model="llada-8b", task="gsm8k"),
        ["torchao"],
    ),
    Stage("packed-dream", 30, partial(packed, model="dream-7b", task="gsm8k")),
    Stage("routing-llada-gsm8k", 360, partial(routing, model="llada-8b", task="gsm8k")),
    Stage("routing-dream-sudoku", 180, partial(routing, model="dream-7b", task="sudoku")),
    Stage("bandwidth-dream", 60, partial(step.against_bandwidth, shape=DREAM)),
    Stage("rivals-dream", 90, partial(step.against_rivals, shape=DREAM)),
    Stage("instructions", 60, instructions.figures),
]

# What --toy puts in place of a stage's keyword arguments.
TOY = dict(
    shape=(2, 4, 512),
    toy=True,
    model="toy",
    task="toy",
    selection=["-k", "ties and torch-cpu", "tests/ops/test_confidence.py"],
)
NEEDS_GPU = {"sweep"}


def toy(stage: Stage) -> Stage:
    if not isinstance(stage.figures, partial):
        return stage
    smaller = {name: TOY[name] for name in stage.figures.keywords if name in TOY}
    return stage._replace(figures=partial(stage.figures, **smaller))


def main(arguments: list[str] | None = None) -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Stages: {', '.join(names)}.")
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

    stages = [stage for stage in STAGES if stage.name in (options.only or names)]
    if options.toy:
        stages = [toy(stage) for stage in stages if stage.name not in NEEDS_GPU]
    device = "cpu" if options.toy else "cuda"
    machine = {"device": environment.device_name(device), **environment.versions()}
    return run(stages, device, options.out, machine)


if __name__ == "__main__":
    sys.exit(main())
