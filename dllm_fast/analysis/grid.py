"""Plans the grid of runs that reproduces the paper (arXiv 2606.19349)."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dllm_fast.checks import check_choice, check_int
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.evaluation.experiment import Experiment, plan_experiment
from dllm_fast.evaluation.schema import Json
from dllm_fast.tasks import get_task

TASKS = ("gsm8k", "math", "math500", "mbpp", "sudoku", "countdown")
SHOTS, OTHER_SHOTS = 4, (0, 3, 6, 8)
MAIN, EXAMPLE_SETS, LENGTH_SWEEP, SHOTS_SWEEP = PARTS = (
    "Main runs",
    "Example sets",
    "Length sweep",
    "Shots sweep",
)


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
    fast: bool = False

    @property
    def name(self) -> str:
        name = f"{self.task}-{self.shots}shot-len{self.gen_length}-set{self.example_set}"
        return f"{name}-fast" if self.fast else name

    def experiment(self, out: Path, options: Json, seed: int, **how: Any) -> Experiment:
        """Plan this cell's run in a folder under `out`. `how` is passed to `plan_experiment`."""
        settings: Json = {"sampler": Sampler(seed=seed, block_length=None)}  # one block, always
        if self.fast:  # the paper's baselines need every placement's answer
            settings = {"sampler": Sampler(seed=seed), "fast": True, "search": "exhaustive"}
        return plan_experiment(
            self.task,
            out / self.name,
            options | settings | {"gen_length": self.gen_length, "chat": False},
            attention=self.attention,
            limit=self.limit,
            seed=seed,
            example_seed=seed + self.example_set,
            shots=self.shots,
            data=self.data,
            **how,
        )


@dataclass(frozen=True)
class Grid:
    """The part of the paper that is to be run, and how.

    Attributes:
        files: The tasks that are read from a file.
        limit: The most queries of any run.
        quick: Whether the runs have toy sizes.
        table_2: Whether to make only the main runs, which give the paper's Table 2.
        fast: Whether to decode with `fast`. That finds each answer's length and skips most of a
            row, so the grid then has no length sweep and no attention flow.
        math500: Whether MATH-500 takes the place of MATH.
    """

    tasks: Sequence[str]
    files: Mapping[str, Path] = field(default_factory=dict)
    limit: int | None = None
    quick: bool = False
    table_2: bool = False
    fast: bool = False
    math500: bool = False

    def __post_init__(self) -> None:
        for task in self.tasks:
            check_choice("task of the paper", task, TASKS)
        named = [*self.tasks, *map(self._task, self.tasks)]
        if strays := [task for task in self.files if task not in named]:
            raise ValueError(
                f"--data names {strays[0]!r}, which is not among {', '.join(self.tasks)}"
            )
        if self.math500 and "math" in self.files:
            raise ValueError("--math500 replaces math, so give its file as --data math500=FILE")
        if self.limit is not None:
            check_int("--limit", self.limit, 1)

    def cells(self) -> list[Cell]:
        """Return the runs. The main ones come first, so a grid that is cut short has Table 2."""
        tasks = dict.fromkeys(map(self._task, self.tasks))
        cells = [cell for task in tasks for cell in self._cells(task)]
        return sorted(cells, key=lambda cell: (PARTS.index(cell.part), cell.shots))

    def _task(self, name: str) -> str:
        return "math500" if self.math500 and name == "math" else name

    def _cells(self, task: str) -> Iterator[Cell]:
        scale = _QUICK if self.quick else _FULL
        length = scale.gen_length or get_task(task).gen_length
        queries = self.limit or scale.queries
        main = Cell(MAIN, task, self.files.get(task), queries, length, fast=self.fast)
        yield dataclasses.replace(main, attention=0 if self.fast else scale.attention)
        if self.table_2:
            return

        queries = min(self.limit or scale.sample, _FULL.sample)
        sample = dataclasses.replace(main, part=EXAMPLE_SETS, limit=queries)
        for example_set in range(1, scale.example_sets):
            yield dataclasses.replace(sample, example_set=example_set)
        for shots in OTHER_SHOTS:
            yield dataclasses.replace(sample, part=SHOTS_SWEEP, shots=shots)
        for other in scale.lengths:
            if task == "gsm8k" and other != length and not self.fast:
                yield dataclasses.replace(sample, part=LENGTH_SWEEP, gen_length=other)
