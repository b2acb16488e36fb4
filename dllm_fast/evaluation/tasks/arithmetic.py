"""Worked arithmetic, a sequential task: each line needs the result of the line before.

"47+15-08*03" -> "47+15=62", "62-08=54", "54*03=62" and "#### 62", a line each.
"""

import operator
import re

from dllm_fast.evaluation.tasks.base import Row, Task, column
from dllm_fast.evaluation.tasks.draws import choice
from dllm_fast.evaluation.tasks.sources import Generated

STEPS = range(3, 6)
_LARGEST_TERM, _LARGEST_FACTOR = 99, 9
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_EXPRESSION = re.compile(r"\d{1,2}(?:[-+*]\d{1,2})+", re.ASCII)
_FINAL = re.compile(r"#### *(\d{1,2})(?!\d)", re.ASCII)


class Arithmetic(Task):
    def grade(self, text: str, row: Row) -> bool:
        expression = "".join(column(row, "input").split())
        if not _EXPRESSION.fullmatch(expression):
            raise ValueError("'input' must be numbers below 100 joined by +, - or *, as in 47+15*3")
        return self.extract(text) == self.extract(_worked(expression))

    def extract(self, text: str) -> str | None:
        final = _FINAL.search(text)
        return final[1].zfill(2) if final else None


def _worked(expression: str) -> str:
    first, *rest = re.split(r"([-+*])", expression)
    total, lines = int(first), []
    for symbol, operand in zip(rest[::2], map(int, rest[1::2]), strict=True):
        result = _OPERATIONS[symbol](total, operand) % 100
        lines.append(f"{total:02}{symbol}{operand:02}={result:02}")
        total = result
    return "\n".join([*lines, f"#### {total:02}"])


def problem(
    seed: str, steps: int | None = None, term: int = _LARGEST_TERM, factor: int = _LARGEST_FACTOR
) -> tuple[str, str]:
    """An expression and its working. A largest `factor` of 1 leaves out multiplication."""
    expression = f"{choice(range(100), f'{seed}/first'):02}"
    for i in range(steps or choice(STEPS, f"{seed}/steps")):
        symbol = choice("+-*" if factor > 1 else "+-", f"{seed}/symbol/{i}")
        operands = range(2, factor + 1) if symbol == "*" else range(1, term + 1)
        expression += f"{symbol}{choice(operands, f'{seed}/operand/{i}'):02}"
    return expression, _worked(expression)


ARITHMETIC = Arithmetic(
    name="arithmetic",
    template="Problem:\n{input}\nSolution:\n{output}",
    instruction="Work from left to right, modulo 100, one step a line.",
    stop=("\n\n",),
    gen_length=52,
    test=Generated("arithmetic-generator", "test", 500, problem),
    train=Generated("arithmetic-generator", "train", 100, problem),
)
