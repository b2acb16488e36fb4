"""Countdown in the format of Dream (Ye et al. 2025): "15,44,79,50" -> "44-15=29,79-29=50"."""

import operator
import re
from fractions import Fraction
from typing import NamedTuple

from dllm_fast.tasks.task import Generated, Row, Task, choice, column, has, permutation

_GEN_LENGTH = 32
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# An integer, a decimal or a fraction, maybe in brackets. Bounded, so that arithmetic stays cheap.
_DIGITS = r"-?\d{1,30}(?:\.\d{1,30}|/[1-9]\d{0,29})?"
_NUMBER = rf"({_DIGITS}|\({_DIGITS}\))"
_STEP = re.compile(rf"{_NUMBER} ?([-+*/]) ?{_NUMBER} ?= ?{_NUMBER}", re.ASCII)
_TARGET_IN_OUTPUT = (
    "'output' holds the target, and no solution for an example to show; end 'input' with the "
    "target (15,44,79,50) and put the equations in 'output' (44-15=29,79-29=50)"
)


class _Step(NamedTuple):
    left: Fraction
    symbol: str
    right: Fraction
    result: Fraction

    def __str__(self) -> str:
        left, right = (n if n.denominator == 1 else f"({n})" for n in (self.left, self.right))
        return f"{left}{self.symbol}{right}={self.result}"


class Countdown(Task):
    def check(self, row: Row) -> None:
        if _bare_target(row):
            raise ValueError(_TARGET_IN_OUTPUT)
        super().check(row)

    def grade(self, text: str, row: Row) -> bool:
        given = [number.strip() for number in column(row, "input").split(",")]
        if len(given) < 3 or not all(number.isdecimal() for number in given):
            raise ValueError("'input' must be whole numbers, the target last, as in 15,44,79,50")
        stated = _bare_target(row)
        if stated and stated != given[-1]:
            raise ValueError(_TARGET_IN_OUTPUT)
        *unused, target = map(Fraction, given)
        for left, symbol, right, result in _steps(text):
            for operand in (left, right):
                if operand not in unused:
                    return False
                unused.remove(operand)
            if _apply(left, symbol, right) != result:
                return False
            unused.append(result)
        return unused == [target]

    def extract(self, text: str) -> str | None:
        return ",".join(map(str, _steps(text))) or None


def _bare_target(row: Row) -> str | None:
    """Return the row's output if it is only a number, as in data sets that give no solutions."""
    output = str(row["output"]).strip() if has(row, "output") else ""
    return output if output.isdecimal() else None


def _steps(text: str) -> list[_Step]:
    """Return the equations in `text`, or an empty list if the text holds anything else."""
    steps = []
    for equation in text.split(","):
        match = _STEP.fullmatch(" ".join(equation.split()))
        if match is None:
            return []
        left, right, result = (Fraction(number.strip("()")) for number in match.group(1, 3, 4))
        steps.append(_Step(left, match[2], right, result))
    return steps


def _apply(left: Fraction, symbol: str, right: Fraction) -> Fraction | None:
    return None if symbol == "/" and right == 0 else _OPERATIONS[symbol](left, right)


def _attempt(seed: str) -> tuple[str, str] | None:
    """Combine four numbers at random into a puzzle, or return None if the result is unsuitable."""
    numbers = [Fraction(choice(range(1, 100), f"{seed}/number/{i}")) for i in range(4)]
    unused, steps = numbers, []
    for i in range(3):
        left, right, *unused = (unused[j] for j in permutation(len(unused), f"{seed}/pair/{i}"))
        left, right = max(left, right), min(left, right)
        symbol = choice("+-*/", f"{seed}/symbol/{i}")
        result = _apply(left, symbol, right)
        if not result or result.denominator != 1:
            return None
        unused.append(result)
        steps.append(_Step(left, symbol, right, result))
    target, solution = steps[-1].result, ",".join(map(str, steps))
    # The solution must fit the answer even where every character is a token.
    if not 10 <= target <= 100 or len(solution) >= _GEN_LENGTH:
        return None
    return ",".join(map(str, [*numbers, target])), solution


COUNTDOWN = Countdown(
    name="countdown",
    template="Input: {input}\nOutput: {output}",
    instruction=(
        "Make the last number from the others with +, -, * and /, using each exactly once. "
        "Write one equation for each step, with commas between them."
    ),
    stop=("\n",),
    gen_length=_GEN_LENGTH,
    test=Generated("countdown-generator", "test", 500, _attempt),
    train=Generated("countdown-generator", "train", 100, _attempt),
)
