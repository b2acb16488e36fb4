"""Reads a schema's patterns, which are mostly in JavaScript's syntax.

They are compiled with the `regex` package, whose searches take a time limit.
"""

import re
from typing import Any

from dllm_fast.decoding.patterns import CLASS, ESCAPE
from dllm_fast.extras import require

# The forms of JavaScript's syntax that Python spells another way, or that mean something else to
# the `regex` package.
_IN_PYTHON = {"[^]": r"[\s\S]", "{": r"\{", "[": r"\[", r"\z": r"\Z", "(?<": "(?P<"}
_JAVASCRIPT = re.compile(
    r"\\u(?P<high>[dD][89abAB]\w\w)\\u(?P<low>[dD][c-fC-F]\w\w)|\\[ux]\{(?P<point>[0-9a-fA-F]+)\}"
    r"|\\c(?P<control>[A-Za-z])|\\k<(?P<name>\w+)>|\\[pP]\{[\w=]*\}|\\."
    rf"|(?P<members>(?!\[\^\](?![^\[]*\])){CLASS})|\[\^\]|\{{(?!\d*,?\d*\}})|\(\?<(?![=!])",
    re.DOTALL,
)
_IN_A_SET = re.compile(
    r"\\[wdsWDS]-|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\c\w|\\[pPux]\{[\w=]*\}|\\."
    r"|-(?=\\[wdsWDS])|[\[&~|]",
    re.DOTALL,
)
_REPEAT = re.compile(rf"{CLASS}|{ESCAPE}|\{{(?P<least>\d{{1,12}}),?\d*\}}|.", re.DOTALL)


def in_python(pattern: str) -> str:
    r"""Return a schema's pattern in Python's syntax, except that it keeps any \p{...}."""

    def rewritten(piece: re.Match[str]) -> str:
        match piece.lastgroup:
            case "low":
                return re.escape(bytes.fromhex(piece["high"] + piece["low"]).decode("utf-16-be"))
            case "point":
                return rf"\U{int(piece['point'], 16):08x}"
            case "control":
                return rf"\x{ord(piece['control']) % 32:02x}"
            case "name":
                return f"(?P={piece['name']})"
            case "members":  # [\w-.] has no range, and [[] and [&&] no operator
                return "[" + _IN_A_SET.sub(in_a_set, piece[0][1:])
        return _IN_PYTHON.get(piece[0], piece[0])

    def in_a_set(piece: re.Match[str]) -> str:
        text = piece[0]
        if text[0] != "\\":
            return "\\" + text
        return text[:2] + r"\-" if text[2:] == "-" else _JAVASCRIPT.sub(rewritten, text)

    return _JAVASCRIPT.sub(rewritten, pattern)


def unrolled_size(pattern: str) -> int:
    """Return how many parts a pattern has once it is compiled, which writes a{3} out as aaa."""
    groups, last = [0], 1  # the size of each open group, and of the latest part
    for piece in _REPEAT.finditer(pattern):
        if piece[0] == "(":
            groups.append(0)
            continue
        if piece["least"] or piece[0] == "+":  # a+ is compiled as aa*
            groups[-1] += last * int(piece["least"] or 1)
            continue
        last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
        groups[-1] += last
    return sum(groups)


def compile_pattern(pattern: str) -> Any:
    """Compile a pattern. The time and the memory that this takes follow its `unrolled_size`."""
    regex = require("regex", "schema")
    try:
        return regex.compile(in_python(pattern), regex.VERSION0, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} can't be read: {error}") from None
