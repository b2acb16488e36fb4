"""The Python in a chat model's reply."""

import ast
import re
import textwrap
from collections.abc import Iterator
from itertools import islice

_OPENING = re.compile(r"(?:```|^[ \t]*~~~)[`~]*+[ \t]*+(?P<language>[\w+-]*+)[^`\n]*+\n", re.M)
_ON_ONE_LINE = re.compile(r"```(?:py(?:thon)?3?\b)? *((?:def|import|from) [^`\n]*)```")
_CLOSINGS = re.compile(r"^[ \t]*+(?:`|~~~)", re.M), re.compile("```")  # the likelier first
_PARAGRAPH = re.compile(r"\n\n(?=\S)")
_DEFINITION = re.compile(r"^(?:def|class) |^\w+ = lambda", re.M)
_READINGS = 32  # bounds the work on a reply that is all fences


def python_in(reply: str) -> str:
    """The code of the first Markdown fence, or all of a reply that has none.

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
