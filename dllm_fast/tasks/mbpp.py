"""MBPP (Austin et al. 2021): short Python functions, graded by running their tests."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import islice

from dllm_fast.tasks.sandbox import runs_to_end
from dllm_fast.tasks.task import Hub, Row, Task, column, has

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
    many_solutions=True,
    test=Hub("google-research-datasets/mbpp", "test", ("full",)),  # task_id 11 to 510
    train=Hub("google-research-datasets/mbpp", "train", ("full",)),  # task_id 601 to 974
    runs_code=True,
)


_OPENING = re.compile(r"(?:```|^[ \t]*~~~)[`~]*+[ \t]*+(?P<language>[\w+-]*+)[^`\n]*+\n", re.M)
_ON_ONE_LINE = re.compile(r"```(?:py(?:thon)?3?\b)? *((?:def|import|from) [^`\n]*)```")
_CLOSINGS = re.compile(r"^[ \t]*+(?:`|~~~)", re.M), re.compile("```")  # the likelier first
_PARAGRAPH = re.compile(r"\n\n(?=\S)")
_DEFINITION = re.compile(r"^(?:def|class) |^\w+ = lambda", re.M)
_READINGS = 32  # bounds the work on a reply that is all fences


def python_in(reply: str) -> str:
    """Return the code in a reply's first Markdown fence, or all of a reply that has no fence.

    Models close a fence on the code's own line, with other marks, or never, and code may hold
    backticks itself. So the code ends at the first likely place that leaves it valid Python.

    >>> python_in("Here it is: ```python\\ndef f(): return 1```")
    'def f(): return 1'
    """
    reply = reply.replace("\r\n", "\n")
    if "``" not in reply and "~~~" not in reply:
        return reply.strip()
    readings = [textwrap.dedent(code).strip() for code in islice(_readings(reply), _READINGS)]
    return next(filter(_parses, [reply.strip(), *readings]), readings[0])


def _readings(reply: str) -> Iterator[str]:
    """Yield the parts of a reply that may be its code, the likeliest first."""
    opening = _OPENING.search(reply + "\n")
    short = _ON_ONE_LINE.search(reply)
    if opening is None or (
        not opening["language"] and _DEFINITION.search(reply, 0, opening.start())
    ):
        yield from _endings(reply)  # the fence was opened in the prompt, or not at all
    if short and (opening is None or short.start() <= opening.start()):
        yield short[1]
    if opening:
        yield from _endings(reply[opening.end() :])


def _endings(code: str) -> Iterator[str]:
    """Yield `code` cut at each place where it may end, the likeliest first."""
    yield from (code[: mark.start()] for closing in _CLOSINGS for mark in closing.finditer(code))
    yield code
    if "\n```" not in code:  # never closed, so an explanation may follow
        yield from (code[: gap.start()] for gap in reversed(list(_PARAGRAPH.finditer(code))))


def _parses(code: str) -> bool:
    try:
        ast.parse(re.sub(r"\\[^\n'\"]", "__", code))  # an escape such as \d would draw a warning
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
