"""MATH (Hendrycks et al. 2021) and its subset MATH-500."""

from dataclasses import replace

from dllm_fast.extras import require
from dllm_fast.tasks.math_judge import Judge
from dllm_fast.tasks.task import Hub, Row, Task, column, has

_JUDGE = Judge()  # starts its process at the first question
_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)


class Math(Task):
    def pair(self, row: Row) -> tuple[str, str]:
        output = column(row, "solution") if has(row, "solution") else _gold(row)
        return column(row, "problem"), output

    def check(self, row: Row) -> None:
        require("math_verify", "eval")  # fail now, and not after the first decode
        self.pair(row)
        _gold(row)

    def grade(self, text: str, row: Row) -> bool:
        return bool(_JUDGE.ask("verify", _gold(row), text))

    def extract(self, text: str) -> str | None:
        return _JUDGE.ask("extract", text)


def _gold(row: Row) -> str:
    """Return a row's right answer as LaTeX, with the answer in a box.

    Without the box, math-verify misreads one right answer in six.
    """
    if has(row, "answer"):
        return f"$\\boxed{{{column(row, 'answer')}}}$"
    # The whole solution, not its last box: "\boxed{-2} and \boxed{1}" is one answer.
    solution = column(row, "solution")
    if "\\boxed" not in solution:
        raise ValueError("'solution' has no \\boxed{...} answer, and there is no 'answer' key")
    return solution


MATH = Math(
    name="math",
    template="Problem:\n{input}\n\nSolution: {output}",
    instruction="Solve each problem, and put its final answer in \\boxed{}.",
    stop=("Problem:",),  # not a blank line, which three solutions in ten contain
    gen_length=512,
    columns=("problem", "solution"),
    other_columns=("answer",),
    grader=2,
    many_solutions=True,
    test=Hub("EleutherAI/hendrycks_math", "test", _SUBJECTS),
    train=Hub("EleutherAI/hendrycks_math", "train", _SUBJECTS),
)
MATH500 = replace(MATH, name="math500", test=Hub("HuggingFaceH4/MATH-500", "test"))
