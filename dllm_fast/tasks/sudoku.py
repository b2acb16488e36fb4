"""4x4 Sudoku in the format of Dream (Ye et al. 2025): four lines of digits, 0 for a blank."""

import re
from dataclasses import replace
from functools import cache, partial
from itertools import permutations

from dllm_fast.checks import check_int
from dllm_fast.tasks.task import Generated, Row, Task, choice, column, permutation

CLUES = range(4, 16)  # with fewer, no puzzle has just one solution
_CLUES = 10


class Sudoku(Task):
    def grade(self, text: str, row: Row) -> bool:
        puzzle = _cells(column(row, "input"))
        if puzzle is None:
            raise ValueError("'input' must be a 4x4 grid of the digits 0 to 4")
        grid = _cells(text)
        return grid is not None and grid in _solved_grids() and _keeps_clues(grid, puzzle)

    def extract(self, text: str) -> str | None:
        grid = _cells(text)
        return _lines(grid) if grid and "0" not in grid else None


def _cells(text: str) -> str | None:
    cells = "".join(text.split())
    return cells if re.fullmatch("[0-4]{16}", cells) else None


def _lines(cells: str) -> str:
    return "\n".join(cells[start : start + 4] for start in range(0, 16, 4))


def _keeps_clues(grid: str, puzzle: str) -> bool:
    return all(clue in ("0", cell) for cell, clue in zip(grid, puzzle, strict=True))


@cache
def _solved_grids() -> list[str]:
    """Return all 288 solved grids.

    A grid is built from two bands. A band is a pair of rows whose left box holds every digit, so
    that its right box does too.
    """
    rows = ["".join(row) for row in permutations("1234")]
    bands = [a + b for a in rows for b in rows if len(set(a[:2] + b[:2])) == 4]
    grids = (top + bottom for top in bands for bottom in bands)
    return [grid for grid in grids if all(len(set(grid[i::4])) == 4 for i in range(4))]


@cache
def _grids_with(cell: int, digit: str) -> frozenset[str]:
    return frozenset(grid for grid in _solved_grids() if grid[cell] == digit)


def puzzle(seed: str, clues: int = _CLUES) -> tuple[str, str] | None:
    """Return a puzzle and its solution, or None if this seed's puzzle has several solutions."""
    grid = choice(_solved_grids(), seed)
    shown = permutation(16, seed)[:clues]
    if len(frozenset.intersection(*(_grids_with(i, grid[i]) for i in shown))) > 1:
        return None
    return _lines("".join(cell if i in shown else "0" for i, cell in enumerate(grid))), _lines(grid)


def puzzles(split: str, size: int, clues: int = _CLUES) -> Generated:
    name = "sudoku-generator" if clues == _CLUES else f"sudoku-generator-{clues}-clues"
    return Generated(name, split, size, partial(puzzle, clues=clues))


def with_clues(clues: int) -> Task:
    """Return the Sudoku task on generated puzzles with this many clues."""
    check_int("clues", clues, CLUES[0], CLUES[-1])
    return replace(SUDOKU, test=puzzles("test", 500, clues), train=puzzles("train", 100, clues))


SUDOKU = Sudoku(
    name="sudoku",
    template="Input:\n{input}\nOutput:\n{output}",
    instruction=(
        "Solve each 4x4 Sudoku. Replace every 0 so that each row, each column and each 2x2 box "
        "holds the digits 1 to 4."
    ),
    stop=("\n\n",),
    gen_length=24,
    test=puzzles("test", 500),
    train=puzzles("train", 100),
)
