"""Worked arithmetic, a sequential task: each line needs the result of the line before.

Modulo 10, "7+5-8*3" is "7", "+5=2", "-8=4", "*3=2" and "#### 2", a line each.
"""

import operator
import re

from dllm_fast.tasks.task import Generated, Row, Task, choice, column

STEPS = range(5, 8)
_LARGEST_TERM, _LARGEST_FACTOR = 9, 9
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_EXPRESSION = re.compile(r"\d(?:[-+*]\d)+", re.ASCII)
_FINAL = re.compile(r"#### *(\d+)", re.ASCII)


class Arithmetic(Task):
    def grade(self, text: str, row: Row) -> bool:
        expression = "".join(column(row, "input").split())
        if not _EXPRESSION.fullmatch(expression):
            raise ValueError("'input' must be digits joined by +, - or *, as in 7+5*3")
        return self.extract(text) == self.extract(_worked(expression))

    def extract(self, text: str) -> str | None:
        final = _FINAL.search(text)
        return final[1] if final else None


def _worked(expression: str) -> str:
    total = int(expression[0])
    lines = [expression[0]]
    for symbol, operand in zip(expression[1::2], expression[2::2], strict=True):
        total = _OPERATIONS[symbol](total, int(operand)) % 10
        lines.append(f"{symbol}{operand}={total}")
    return "\n".join([*lines, f"#### {total}"])


def problem(
    seed: str, steps: int | None = None, term: int = _LARGEST_TERM, factor: int = _LARGEST_FACTOR
) -> tuple[str, str]:
    """Return an expression and its working. A largest `factor` of 1 leaves out multiplication."""
    expression = str(choice(range(10), f"{seed}/first"))
    for i in range(steps or choice(STEPS, f"{seed}/steps")):
        symbol = choice("+-*" if factor > 1 else "+-", f"{seed}/symbol/{i}")
        operands = range(2, factor + 1) if symbol == "*" else range(1, term + 1)
        expression += f"{symbol}{choice(operands, f'{seed}/operand/{i}')}"
    return expression, _worked(expression)


ARITHMETIC = Arithmetic(
    name="arithmetic",
    template="Problem:\n{input}\nSolution:\n{output}",
    instruction="Work from left to right, modulo 10, one step a line.",
    stop=("\n\n",),
    gen_length=42,
    test=Generated("arithmetic-generator", "test", 500, problem),
    train=Generated("arithmetic-generator", "train", 100, problem),
)
