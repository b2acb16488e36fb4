"""What routing, each score, each search and each shortcut do to the small models' accuracy.

The constructed model was built so that the placement matters. It shows what a method does in that
case, and not that LLaDA behaves so.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy.beds import Bed, searches
from benchmarks.accuracy.grades import accuracy
from benchmarks.figures import Figure
from dllm_fast import Sampler
from dllm_fast.evaluation.metrics import outcomes

TASKS = "sudoku", "arithmetic", "cipher", "constructed"
_SENSITIVE = "sudoku", "constructed"  # the tasks on which each shortcut is tried alone
_SUDOKU = r"[1-4]{4}(\n[1-4]{4}){3}"


def shortcuts(task: str, gen_length: int) -> dict[str, dict[str, Any]]:
    """Return the settings of `route` to try on a task. An answer has three blocks."""
    blocks = dict(block_length=gen_length // 3)
    samplers: dict[str, dict[str, Any]] = {"shared examples": dict(share_examples=True)}
    if task in _SENSITIVE:
        samplers |= {
            "threshold 0.99": dict(threshold=0.99),
            "threshold 0.9": dict(threshold=0.9),
            "examples cache": dict(cache="examples"),
            "blocks": blocks,
            "blocks and the block cache": blocks | dict(cache="block"),
            "blocks and the nested cache": blocks | dict(cache="nested"),
        }
    each = {name: dict(sampler=Sampler(**settings)) for name, settings in samplers.items()}
    return {"fast": dict(fast=True), **each}


def figures(task: str, bed: Bed, coverage: float) -> Iterator[Figure]:
    run = bed.exact_run()
    methods = outcomes(run)
    last, routed = methods["Vanilla"], methods["Auto-ICL"]
    for name, grades in methods.items():
        if name not in ("Vanilla", "Random") and not name.startswith("Position"):
            yield accuracy(f"{task}, {name}", grades, "the query last", last)
    yield accuracy(f"{task}, Auto-ICL", routed, "the best fixed place", methods["Best static"])
    for name, (grades, decodes) in searches(run, coverage).items():
        label = f"{task}, {name}, at {decodes:.2f} decodes"
        yield accuracy(label, grades, "exact routing", routed)
    for name, settings in shortcuts(task, bed.task.gen_length).items():
        yield accuracy(f"{task}, {name}", bed.grades(name, **settings), "exact routing", routed)
    if task == "sudoku":  # a pattern forces the order from the left, which is what costs accuracy
        left = dict(sampler=Sampler(order="left", stop_early=True))
        for name, settings in {
            "from the left": left,
            "with a pattern": dict(regex=_SUDOKU),
        }.items():
            grades = bed.grades(name, positions=[-1], score=None, **settings)
            yield accuracy(f"{task}, the query last, {name}", grades, "the query last", last)


def measure(
    device: str, runs: Path, tasks: Sequence[str] = TASKS, queries: int = 500, coverage: float = 0.9
) -> Iterator[Figure]:
    for task in tasks:
        yield from figures(task, Bed.of(task, queries, device, runs), coverage)
