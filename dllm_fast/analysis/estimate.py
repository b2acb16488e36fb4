"""Estimates the passes and the GPU-hours of the paper's grid, without weights or downloads."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.analysis.grid import Cell, Grid
from dllm_fast.evaluation.recording import STATIC_TIMINGS
from dllm_fast.evaluation.selection import select
from dllm_fast.formats.tables import Table
from dllm_fast.routing.fast import BLOCK_LENGTH, SHORT
from dllm_fast.tasks import get_task

TFLOPS = 500  # assumed of one H100 in bfloat16: half of its peak
TOKENS_A_PASS = 3  # assumed of a long answer under `fast`, after Fast-dLLM's figures for LLaDA


class _Typical(NamedTuple):
    """The sizes that an estimate assumes for a task, so that it needs no data or tokenizer."""

    queries: int  # in the task's own test split
    example_tokens: int
    query_tokens: int


_TASKS = {
    "gsm8k": _Typical(1319, 160, 60),
    "math": _Typical(5000, 300, 80),
    "math500": _Typical(500, 300, 80),
    "mbpp": _Typical(500, 180, 115),
    "sudoku": _Typical(500, 45, 25),
    "countdown": _Typical(500, 50, 20),
}


class _Cost(NamedTuple):
    queries: int
    passes: int
    hours: float


def _decode(cell: Cell, size: Size) -> tuple[int, float]:
    """Return the steps of one placement's decode, and the mean FLOPs of its passes."""
    typical, length = _TASKS[cell.task], cell.gen_length
    window = typical.query_tokens + length
    tokens = cell.shots * typical.example_tokens + window

    def flops(wanted: int, computed: int) -> int:
        # Not every forward trims its last layer, so the estimate doesn't count on that saving.
        return count_flops(size, tokens, wanted, computed, trimmed=False).total

    if not cell.fast:
        return length, flops(length, tokens)
    if length <= SHORT:
        return length, flops(length, window)
    # A block's first pass computes the query and the whole answer, and its others only the block.
    steps, blocks = math.ceil(length / TOKENS_A_PASS), math.ceil(length / BLOCK_LENGTH)
    work = blocks * flops(length, window) + (steps - blocks) * flops(BLOCK_LENGTH, BLOCK_LENGTH)
    return steps, work / steps


def _cost(cell: Cell, size: Size) -> _Cost:
    usual, placements = _TASKS[cell.task].queries, cell.shots + 1
    if cell.data is None:
        queries = min(cell.limit or usual, usual)
    else:
        chosen = select(get_task(cell.task), data=cell.data, shots=cell.shots, limit=cell.limit)
        queries = len(chosen.queries)
    steps, flops = _decode(cell, size)
    passes = queries * placements * (steps + 1)
    passes += (min(queries, STATIC_TIMINGS) + min(queries, cell.attention) * placements) * steps
    return _Cost(queries, passes, passes * flops / (TFLOPS * 1e12) / 3600)


def _hours(costs: Sequence[_Cost]) -> str:
    hours = sum(cost.hours for cost in costs)
    return f"{hours:,.1f}" if hours >= 0.1 else "under 0.1"


def parts_table(grid: Grid, model: str, size: Size) -> Table:
    """Return the passes and the GPU-hours of each part of a grid. This reads the grid's files."""
    costs = {cell: _cost(cell, size) for cell in grid.cells()}
    groups: dict[tuple[str, str], list[_Cost]] = {}
    for cell, cost in costs.items():
        groups.setdefault((cell.part, cell.task), []).append(cost)
    groups["Total", ""] = list(costs.values())

    rows = []
    for names, group in groups.items():
        queries, passes, _ = map(sum, zip(*group, strict=True))
        rows.append((*names, str(len(group)), f"{queries:,}", f"{passes:,}", _hours(group)))
    tasks = dict.fromkeys(cell.task for cell in costs)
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


def choices_table(grid: Grid, size: Size) -> Table:
    """Return the GPU-hours of a grid's tasks under each choice of the flags that save time."""
    has_choice = "math" in grid.tasks and not {"math", "math500"} & grid.files.keys()
    rows = []
    for table_2 in (False, True):
        for math500 in (False, True) if has_choice else (grid.math500,):
            flags = " ".join(["--table-2"] * table_2 + ["--math500"] * math500)
            ways = (
                dataclasses.replace(grid, table_2=table_2, math500=math500, fast=fast)
                for fast in (False, True)
            )
            hours = (_hours([_cost(cell, size) for cell in way.cells()]) for way in ways)
            rows.append((flags or "The whole grid", *hours))
    note = (
        f"--fast can change answers. Its hours assume that a long answer commits {TOKENS_A_PASS} "
        "tokens a pass and a short one 1, and that every answer takes its task's whole length."
    )
    return Table("Estimated GPU-hours of each choice", ("Runs", "Exact", "--fast"), rows, [note])
