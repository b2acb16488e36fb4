"""MBPP (Austin et al. 2021): short Python functions, graded by running their tests."""

import json

from dllm_fast.tasks.base import Row, Task, column, has
from dllm_fast.tasks.fences import python_in
from dllm_fast.tasks.sandbox import runs_to_end
from dllm_fast.tasks.sources import Hub

_END = "[DONE]"


class Mbpp(Task):
    def pair(self, row: Row) -> tuple[str, str]:
        sanitized = "text" not in row and "prompt" in row
        description = column(row, "prompt" if sanitized else "text")
        # The tests are all that tells the model the function's name and signature.
        return "\n".join([description, "Tests:", *_tests(row)]), column(row, "code")

    def check(self, row: Row) -> None:
        self.pair(row)
        _setup(row)
        _imports(row)

    def grade(self, text: str, row: Row) -> bool:
        # The setup follows the solution, because it may use classes that the solution defines.
        return runs_to_end(*_imports(row), _code(text), _setup(row), *_tests(row))

    def extract(self, text: str) -> str | None:
        return "\n".join(line.rstrip() for line in _code(text).splitlines() if line.strip()) or None


def _code(text: str) -> str:
    return python_in(text.partition(_END)[0])


def _setup(row: Row) -> str:
    return column(row, "test_setup_code") if has(row, "test_setup_code") else ""


def _imports(row: Row) -> list[str]:
    return _statements(row, "test_imports") if has(row, "test_imports") else []


def _tests(row: Row) -> list[str]:
    if not (tests := _statements(row, "test_list")):
        raise ValueError("'test_list' must be a list of one or more assert statements")
    return tests


def _statements(row: Row, key: str) -> list[str]:
    statements = row.get(key)
    if statements is None or isinstance(statements, str):  # a CSV cell holds the list as JSON
        try:
            statements = json.loads(column(row, key))
        except json.JSONDecodeError as error:
            raise ValueError(f"{key!r} is not a JSON list ({error})") from None
    if not isinstance(statements, list | tuple) or not all(isinstance(s, str) for s in statements):
        raise ValueError(f"{key!r} must be a list of statements, each as text")
    return list(statements)


MBPP = Mbpp(
    name="mbpp",
    template="Task: {input}\n[BEGIN]\n{output}\n" + _END,
    instruction="For each task, write Python code that passes its tests.",
    stop=(_END,),
    gen_length=256,
    columns=("text", "code"),
    other_columns=("prompt", "test_list", "test_setup_code", "test_imports"),
    grader=2,
    test=Hub("google-research-datasets/mbpp", "test", ("full",)),  # task_id 11 to 510
    train=Hub("google-research-datasets/mbpp", "train", ("full",)),  # task_id 601 to 974
    runs_code=True,
)
