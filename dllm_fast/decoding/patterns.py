"""Rewrites patterns for the engines that read them: `regex=` for llguidance, and a schema's for us.

`regex=` is in Python's syntax, and llguidance reads Rust's. A schema's patterns are mostly in
JavaScript's. The validator runs those with the `regex` package, whose searches take a time limit.
"""

import functools
import re
from typing import Any

from dllm_fast.extras import require

MAX_PATTERN = 10_000  # characters
_MOST_UNROLLED = 100_000  # the `regex` package compiles a{3} as aaa

_WORD, _SPACE = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
_IN_RUST = {
    **{r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]"},
    **{r"\d": r"\p{Nd}", r"\D": r"\P{Nd}", r"\Z": r"\z", r"\<": "<", r"\>": ">"},
    **{"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"},
    **{"{,": "{0,", "{": r"\{", "[": r"\[", "&": r"\&", "~": r"\~"},
}
_ESCAPE = r"\\[pPux]\{[\w=]*\}|\\."
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]?"
_OUTSIDE_A_CLASS = re.compile(
    rf"(?P<members>{_CLASS})|{_ESCAPE}|\{{,(?=\d*\}})|\{{(?!\d+,?\d*\}})|[/\n\r]", re.DOTALL
)
_INSIDE_A_CLASS = re.compile(rf"{_ESCAPE}|--|[\[&~/\n\r]", re.DOTALL)
# Comments in verbose mode, and possessive repeats, which Rust reads as a repeat of a repeat.
_MISREAD = re.compile(r"\(\?[a-z]*x|(?:[*+?]|\{[\d,]+\})\+")

# The forms of JavaScript's syntax that Python spells another way, or that mean something else to
# the `regex` package.
_IN_PYTHON = {"[^]": r"[\s\S]", "{": r"\{", "[": r"\[", r"\z": r"\Z", "(?<": "(?P<"}
_JAVASCRIPT = re.compile(
    r"\\u(?P<high>[dD][89abAB]\w\w)\\u(?P<low>[dD][c-fC-F]\w\w)|\\[ux]\{(?P<point>[0-9a-fA-F]+)\}"
    r"|\\c(?P<control>[A-Za-z])|\\k<(?P<name>\w+)>|\\[pP]\{[\w=]*\}|\\."
    rf"|(?P<members>(?!\[\^\](?![^\[]*\])){_CLASS})|\[\^\]|\{{(?!\d*,?\d*\}})|\(\?<(?![=!])",
    re.DOTALL,
)
_IN_A_SET = re.compile(
    r"\\[wdsWDS]-|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\c\w|\\[pPux]\{[\w=]*\}|\\."
    r"|-(?=\\[wdsWDS])|[\[&~|]",
    re.DOTALL,
)
_REPEAT = re.compile(rf"{_CLASS}|{_ESCAPE}|\{{(?P<least>\d+),?\d*\}}|.", re.DOTALL)


def in_rust(pattern: str) -> str:
    """Return a Python pattern in Rust's syntax, or raise if it can't be enforced."""

    def refuse(part: str) -> str:
        raise ValueError(f"{pattern!r:.80} has {part!r}, which can't be enforced")

    def rewritten(piece: re.Match[str]) -> str:
        text = piece[0]
        if piece.lastgroup == "members":
            return "[" + _INSIDE_A_CLASS.sub(rewritten, text[1:])
        if text == "--":  # Rust's difference of two sets
            refuse(text)
        return _IN_RUST.get(text, text)

    if misread := _MISREAD.search(_OUTSIDE_A_CLASS.sub("_", pattern)):
        refuse(misread[0])
    return _OUTSIDE_A_CLASS.sub(rewritten, pattern)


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


def _unrolled(pattern: str) -> int:
    """Return how many parts a pattern has once the least count of each repeat is written out."""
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


@functools.lru_cache(maxsize=1024)
def searcher(pattern: str) -> Any:
    """Compile a schema's pattern with the `regex` package."""
    if len(pattern) > MAX_PATTERN:
        raise ValueError(
            f"a pattern has {len(pattern):,} characters, and the limit is {MAX_PATTERN:,}"
        )
    regex = require("regex", "schema")
    try:
        if _unrolled(rewritten := in_python(pattern)) > _MOST_UNROLLED:
            raise ValueError(f"its repeats make more than {_MOST_UNROLLED:,} parts")
        return regex.compile(rewritten, regex.VERSION0, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} can't be read: {error}") from None
