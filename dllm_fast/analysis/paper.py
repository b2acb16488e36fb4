"""Plans the grid of runs that reproduces the paper (arXiv 2606.19349).

This module also estimates the grid's cost, and sets our results beside the paper's.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from dllm_fast.analysis.flops import Size, count_flops, read_size
from dllm_fast.analysis.sweeps import sensitivities
from dllm_fast.checks import check_choice, check_int
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.evaluation.experiment import Experiment, plan_experiment
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.recording import STATIC_TIMINGS
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.schema import Json
from dllm_fast.evaluation.selection import select
from dllm_fast.formats.tables import Table
from dllm_fast.tasks import get_task

SHOTS, OTHER_SHOTS = 4, (0, 3, 6, 8)
MAIN, EXAMPLE_SETS, LENGTH_SWEEP, SHOTS_SWEEP = PARTS = (
    "Main runs",
    "Example sets",
    "Length sweep",
    "Shots sweep",
)
TFLOPS = 500  # assumed of one H100 in bfloat16: half of its peak


class _Typical(NamedTuple):
    """The sizes that an estimate assumes for a task, so that it needs no data or tokenizer."""

    queries: int  # in the task's own test split
    example_tokens: int
    query_tokens: int


_TASKS = {
    "gsm8k": _Typical(1319, 160, 60),
    "math": _Typical(5000, 300, 80),
    "mbpp": _Typical(500, 180, 115),
    "sudoku": _Typical(500, 45, 25),
    "countdown": _Typical(500, 50, 20),
}


@dataclass(frozen=True)
class _Scale:
    """How large the grid is: in full, or for a quick trial."""

    queries: int | None  # of a main run
    sample: int  # queries of any other run: a subset of the main run's
    example_sets: int
    attention: int  # queries of a main run whose attention flow is recorded
    gen_length: int | None  # replaces the task's own length
    lengths: tuple[int, ...]  # of the length sweep, which only GSM8K has


_FULL = _Scale(None, 500, 5, attention=20, gen_length=None, lengths=(64, 128, 256, 512))
_QUICK = _Scale(2, 2, 2, attention=1, gen_length=4, lengths=(1, 2, 4, 8))


@dataclass(frozen=True)
class Cell:
    """One run of the grid."""

    part: str
    task: str
    data: Path | None
    limit: int | None
    gen_length: int
    shots: int = SHOTS
    example_set: int = 0
    attention: int = 0

    @property
    def name(self) -> str:
        return f"{self.task}-{self.shots}shot-len{self.gen_length}-set{self.example_set}"

    def experiment(self, out: Path, options: Json, seed: int, **how: Any) -> Experiment:
        """Plan this cell's run in a folder under `out`. `how` is passed to `plan_experiment`."""
        sampler = Sampler(seed=seed, block_length=None)  # whatever the model's own defaults are
        return plan_experiment(
            self.task,
            out / self.name,
            options | {"gen_length": self.gen_length, "chat": False, "sampler": sampler},
            attention=self.attention,
            limit=self.limit,
            seed=seed,
            example_seed=seed + self.example_set,
            shots=self.shots,
            data=self.data,
            **how,
        )


def plan(
    tasks: Sequence[str], files: Mapping[str, Path], limit: int | None = None, quick: bool = False
) -> list[Cell]:
    """Return the grid's runs for these tasks.

    The main runs come first, so that a grid that is cut short still has the headline figures.
    """
    for task in tasks:
        check_choice("task of the paper", task, tuple(_TASKS))
    if strays := [task for task in files if task not in tasks]:
        raise ValueError(f"--data names {strays[0]!r}, which is not among {', '.join(tasks)}")
    if limit is not None:
        check_int("--limit", limit, 1)
    scale = _QUICK if quick else _FULL
    cells = [
        c for task in dict.fromkeys(tasks) for c in _cells(task, files.get(task), limit, scale)
    ]
    return sorted(cells, key=lambda cell: (PARTS.index(cell.part), cell.shots))


def _cells(task: str, data: Path | None, limit: int | None, scale: _Scale) -> Iterator[Cell]:
    length = scale.gen_length or get_task(task).gen_length
    yield Cell(MAIN, task, data, limit or scale.queries, length, attention=scale.attention)

    sample = Cell(EXAMPLE_SETS, task, data, min(limit or scale.sample, _FULL.sample), length)
    for example_set in range(1, scale.example_sets):
        yield dataclasses.replace(sample, example_set=example_set)
    for shots in OTHER_SHOTS:
        yield dataclasses.replace(sample, part=SHOTS_SWEEP, shots=shots)
    for other in scale.lengths:
        if task == "gsm8k" and other != length:
            yield dataclasses.replace(sample, part=LENGTH_SWEEP, gen_length=other)


def _cost(cell: Cell, size: Size) -> tuple[int, int, float]:
    """Return the queries, the passes and the GPU-hours of one run."""
    typical = _TASKS[cell.task]
    steps = cell.gen_length
    placements = cell.shots + 1
    if cell.data is None:
        queries = min(cell.limit or typical.queries, typical.queries)
    else:
        chosen = select(get_task(cell.task), data=cell.data, shots=cell.shots, limit=cell.limit)
        queries = len(chosen.queries)
    passes = queries * placements * (steps + 1)
    passes += (min(queries, STATIC_TIMINGS) + min(queries, cell.attention) * placements) * steps
    tokens = cell.shots * typical.example_tokens + typical.query_tokens + cell.gen_length
    # Not every forward trims its last layer, so the estimate doesn't count on that saving.
    flops = count_flops(size, tokens, cell.gen_length, trimmed=False).total
    seconds = passes * flops / (TFLOPS * 1e12)
    return queries, passes, seconds / 3600


def estimate(cells: Sequence[Cell], model: str, revision: str | None = None) -> Table:
    """Return a table of the grid's passes and GPU-hours.

    This reads the model's config.json and the cells' own files, and downloads no weights.
    """
    size = read_size(model, revision)
    costs = {cell: _cost(cell, size) for cell in cells}
    groups: dict[tuple[str, str], list[tuple[int, int, float]]] = {}
    for cell, cost in costs.items():
        groups.setdefault((cell.part, cell.task), []).append(cost)
    groups["Total", ""] = list(costs.values())

    rows = []
    for names, group in groups.items():
        queries, passes, hours = map(sum, zip(*group, strict=True))
        time = f"{hours:,.1f}" if hours >= 0.1 else "under 0.1"
        rows.append((*names, str(len(group)), f"{queries:,}", f"{passes:,}", time))
    tasks = dict.fromkeys(cell.task for cell in cells)
    lengths = ", ".join(f"{task} {_TASKS[task].example_tokens}" for task in tasks)
    return Table(
        f"An estimate for {model}, from the start; nothing was run",
        ("Part", "Task", "Runs", "Queries", "Passes", "GPU-hours"),
        rows,
        [
            "A pass is one placement through the model. The count includes the timed static "
            "decodes and the replays for attention flow.",
            f"GPU-hours assume a steady {TFLOPS} TFLOP/s (half of an H100's bfloat16 peak), and "
            f"these tokens an example: {lengths}. Loading and grading are left out, and a small "
            "model or a short prompt won't reach that rate.",
        ],
    )


METHODS = ("Vanilla", "Prefix", "Random", "Auto-ICL", "Oracle")
TABLE_2 = {  # 4-shot accuracy in percent, in the order of METHODS
    "gsm8k": {"LLaDA": (70.8, 61.4, 68.0, 71.0, 82.8), "Dream": (74.4, 63.3, 66.0, 71.2, 81.0)},
    "math": {"LLaDA": (23.6, 20.0, 20.4, 27.4, 36.6), "Dream": (30.0, 22.8, 23.1, 32.2, 39.2)},
    "mbpp": {"LLaDA": (48.8, 41.0, 43.3, 46.2, 63.1), "Dream": (65.2, 46.3, 47.2, 57.3, 66.7)},
    "sudoku": {"LLaDA": (79.0, 83.0, 63.1, 84.4, 93.4), "Dream": (30.0, 86.4, 63.1, 89.3, 91.2)},
    "countdown": {"LLaDA": (31.0, 32.0, 17.0, 42.2, 49.6), "Dream": (48.1, 34.7, 21.8, 49.5, 51.3)},
}
TABLE_1 = {"gsm8k": 1.236, "math": 1.132, "mbpp": 1.083, "sudoku": 0.847, "countdown": 0.582}


def accuracy_beside_paper(main_runs: Sequence[Run]) -> Table:
    """Return the accuracies of exhaustive 4-shot runs beside the paper's Table 2."""
    rows = []
    for run in main_runs:
        task = run.settings["task"]
        found = outcomes(run)
        ours = [f"{100 * fmean(found[method]):.1f}" if found else "-" for method in METHODS]
        size = f"{len(run.scored):,}", str(run.settings["gen_length"])
        rows.append((task, f"Measured here: {run.settings['model']}", *ours, *size))
        for model, theirs in TABLE_2[task].items():
            rows.append(("", f"The paper's: {model}", *(f"{v:.1f}" for v in theirs), "", ""))
    return Table(
        "4-shot accuracy in percent, beside the paper's Table 2",
        ("Task", "Source", *METHODS, "Queries", "Length"),
        rows,
        [
            "The paper states neither its prompts nor most of its lengths. Those used here are "
            "ours, so the figures need not match.",
            "In the paper, Auto-ICL loses to Vanilla in three of its ten cells: MBPP with both "
            "models, and GSM8K with Dream.",
        ],
    )


def ratio_beside_paper(runs: Sequence[Run]) -> Table:
    """Return our ratios of example to position sensitivity beside the paper's Table 1."""
    rows = []
    for found in sensitivities(runs):
        task = found.runs[0].settings["task"]
        size = str(len(found.runs)), f"{found.queries:,}"
        rows.append((task, f"{TABLE_1[task]:.3f}", found.ratio_text, *size))
    return Table(
        "r = example sensitivity / position sensitivity, beside the paper's Table 1",
        ("Task", "The paper's r", "Measured here", "Example sets", "Queries"),
        rows,
    )
