"""GSM8K (Cobbe et al. 2021): grade-school word problems with a number for an answer."""

import re

from dllm_fast.tasks.task import Hub, Row, Task, column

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
# The mark is also Markdown's fourth heading, so only a label, bold or money may precede its number.
_MARKED = re.compile(
    _MARK + r"(?!#)[\s*]*+(?:(?:the )?(?:final )?answer(?: is)?[\s*:]*+)?(?:[$`]|\\\()*+", re.I
)
_LINE_END = re.compile(r"(?:[ \t\r*$`.%#]|\\\))*+(?:\n|\Z)")
_UNIT = re.compile(r"[*$`%]*+ [(a-zA-Z]")
_BOX = re.compile(r"\\boxed *\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")


class Gsm8k(Task):
    def grade(self, text: str, row: Row) -> bool:
        answer = column(row, "answer")
        gold = _NUMBER.fullmatch(answer) or _alone(answer) or _with_unit(answer)
        if gold is None:
            raise ValueError(f"'answer' must be a number, or have one after {_MARK!r}")
        return self.extract(text) == _canonical(gold)

    def extract(self, text: str) -> str | None:
        text = _THOUSANDS.sub(",", _FRACTION.sub(r"\1/\2", text)).replace("\\$", "$")
        number = _alone(text) or _boxed(text) or _with_unit(text) or _last(text)
        return _canonical(number) if number else None


def _marked(text: str) -> list[re.Match[str]]:
    """Return every number that follows a "####"."""
    numbers = (_NUMBER.match(text, mark.end()) for mark in _MARKED.finditer(text))
    return [number for number in numbers if number]


def _alone(text: str) -> re.Match[str] | None:
    """Return the first marked number with nothing but punctuation after it on its line."""
    return next((n for n in _marked(text) if _LINE_END.match(text, n.end())), None)


def _with_unit(text: str) -> re.Match[str] | None:
    """Return the first marked number that words follow, as in "#### 42 seats in 6 rows".

    If a later line has a number, the mark is taken for a Markdown heading and doesn't count.
    """
    last = _last(text)
    last_line = text.rfind("\n", 0, last.start()) if last else len(text)
    units = (n for n in _marked(text) if n.start() > last_line and _UNIT.match(text, n.end()))
    return next(units, None)


def _boxed(text: str) -> re.Match[str] | None:
    numbers = (_NUMBER.search(box.rpartition("=")[2]) for box in reversed(_BOX.findall(text)))
    return next(filter(None, numbers), None)


def _last(text: str) -> re.Match[str] | None:
    return next(reversed(list(_NUMBER.finditer(text))), None)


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
    grader=2,
    many_solutions=True,
    test=Hub("openai/gsm8k", "test", ("main",)),
    train=Hub("openai/gsm8k", "train", ("main",)),
)
