"""GSM8K (Cobbe et al. 2021): grade-school word problems with a number for an answer."""

import re

from dllm_fast.evaluation.tasks.base import Row, Task, column
from dllm_fast.evaluation.tasks.sources import Hub

_MARK = "####"
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) [-\u2212] \$? )?    # a sign, unlike the subtraction in 16-3
    (?P<whole> \d{1,3} (?:,\d{3})+ (?!\d) | \d+ | (?<![\w.]) (?=\.\d) )
    (?: \. (?P<decimals> \d+ ) )?
    (?P<over> /\d+ )?                         # 18/5 is neither 18 nor 5
    """,
    re.VERBOSE | re.ASCII,
)


class Gsm8k(Task):
    def grade(self, text: str, row: Row) -> bool:
        answer = column(row, "answer")
        gold = _NUMBER.search(answer.partition(_MARK)[2]) or _NUMBER.fullmatch(answer)
        if gold is None:
            raise ValueError(f"'answer' must be a number, or have one after {_MARK!r}")
        return self.extract(text) == _canonical(gold)

    def extract(self, text: str) -> str | None:
        if marked := _NUMBER.search(text.partition(_MARK)[2]):
            return _canonical(marked)
        numbers = list(_NUMBER.finditer(text))
        return _canonical(numbers[-1]) if numbers else None


def _canonical(number: re.Match[str]) -> str:
    # Done on the text: float() would round a long number, and int() refuses one.
    whole = number["whole"].replace(",", "").lstrip("0") or "0"
    digits = f"{whole}.{number['decimals'] or ''}".rstrip("0").rstrip(".")
    sign = "-" if number["minus"] and digits != "0" else ""
    return sign + digits + (number["over"] or "")


GSM8K = Gsm8k(
    name="gsm8k",
    template="Question: {input}\nAnswer: {output}",
    instruction="",
    stop=("Question:",),
    gen_length=256,
    columns=("question", "answer"),
    test=Hub("openai/gsm8k", "test", ("main",)),
    train=Hub("openai/gsm8k", "train", ("main",)),
)
