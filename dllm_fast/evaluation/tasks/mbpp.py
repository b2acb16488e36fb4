"""MBPP (Austin et al. 2021): short Python functions, graded by running their tests."""

import json
import re

from dllm_fast.evaluation.sandbox import runs_to_end
from dllm_fast.evaluation.tasks.base import Row, Task, column, has
from dllm_fast.evaluation.tasks.sources import Hub

_END = "[DONE]"
_FENCED = re.compile(r"^```[^`\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Mbpp(Task):
    def pair(self, row: Row) -> tuple[str, str]:
        description, code = super().pair(row)
        # The tests are all that tells the model the function's name and signature.
        return "\n".join([description, "Tests:", *_tests(row)]), code

    def check(self, row: Row) -> None:
        self.pair(row)
        _setup(row)

    def grade(self, text: str, row: Row) -> bool:
        # The setup comes second because it may use classes that the solution defines.
        return runs_to_end(_code(text), _setup(row), *_tests(row))

    def extract(self, text: str) -> str | None:
        return "\n".join(line.rstrip() for line in _code(text).splitlines() if line.strip()) or None


def _code(text: str) -> str:
    text = text.partition(_END)[0]
    fenced = _FENCED.search(text)
    return (fenced[1] if fenced else text).strip()


def _setup(row: Row) -> str:
    return column(row, "test_setup_code") if has(row, "test_setup_code") else ""


def _tests(row: Row) -> list[str]:
    tests = row.get("test_list")
    if tests is None or isinstance(tests, str):  # a CSV cell holds the list as JSON
        try:
            tests = json.loads(column(row, "test_list"))
        except json.JSONDecodeError as error:
            raise ValueError(f"'test_list' is not a JSON list ({error})") from None
    if not (isinstance(tests, list | tuple) and tests and all(isinstance(t, str) for t in tests)):
        raise ValueError("'test_list' must be a list of one or more assert statements")
    return list(tests)


MBPP = Mbpp(
    name="mbpp",
    template="Task: {input}\n[BEGIN]\n{output}\n" + _END,
    instruction="For each task, write Python code that passes its tests.",
    stop=(_END,),
    gen_length=256,
    columns=("text", "code"),
    test=Hub("google-research-datasets/mbpp", "test", ("full",)),  # task_id 11 to 510
    train=Hub("google-research-datasets/mbpp", "train", ("full",)),  # task_id 601 to 974
    runs_code=True,
)
