"""The benchmarks, by name."""

from dllm_fast.tasks.arithmetic import ARITHMETIC
from dllm_fast.tasks.cipher import CIPHER
from dllm_fast.tasks.countdown import COUNTDOWN
from dllm_fast.tasks.gsm8k import GSM8K
from dllm_fast.tasks.math import MATH, MATH500
from dllm_fast.tasks.mbpp import MBPP
from dllm_fast.tasks.sudoku import SUDOKU
from dllm_fast.tasks.task import CUSTOM, Row, Task

__all__ = ["TASKS", "Row", "Task", "get_task", "grade"]

TASKS: dict[str, Task] = {
    task.name: task
    for task in (GSM8K, MATH, MATH500, MBPP, SUDOKU, COUNTDOWN, ARITHMETIC, CIPHER, CUSTOM)
}


def get_task(name: str) -> Task:
    """Return the task of this name, or raise a ValueError that lists the tasks."""
    if name not in TASKS:
        raise ValueError(f"unknown task {name!r}; choose one of {', '.join(TASKS)}")
    return TASKS[name]


def grade(task: str, text: str, row: Row, *, allow_code_execution: bool = False) -> bool:
    """Return whether `text` is a right answer to `row`, which has the data set's own columns.

    No `text` makes this raise or hang; a row without a usable gold is a ValueError.
    "mbpp" runs `text` as a program, under limits that are no security boundary, so it needs
    `allow_code_execution=True`.

    >>> grade("gsm8k", "She makes $1,200.", {"answer": "12 * 100 = 1200 #### 1200"})
    True
    >>> grade("countdown", "44-15=29,79-29=50", {"input": "15,44,79,50"})
    True
    """
    benchmark = get_task(task)
    benchmark.check_consent(allow_code_execution)
    return benchmark.grade(text, row)
