"""Rewrites a Python regex so that it means the same to llguidance, which reads Rust's syntax."""

import functools
import re

MAX_PATTERN = 10_000  # characters

_WORD, SPACE = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
_IN_RUST = {
    **{r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\s": f"[{SPACE}]", r"\S": f"[^{SPACE}]"},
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


def in_rust(pattern: str, narrow: bool = False) -> str:
    r"""Return `pattern` in Rust's syntax, or raise if it can't be enforced.

    `narrow` is for a pattern in a schema, where some validators take \w and \d for ASCII and others
    don't. llguidance takes them for ASCII there, so they stay unchanged wherever that allows fewer
    characters.
    """

    def refuse(part: str) -> str:
        raise ValueError(f"{pattern!r:.80} has {part!r}, which can't be enforced")

    def rewritten(piece: re.Match[str], narrow: bool) -> str:
        text = piece[0]
        if piece.lastgroup == "members":
            member = functools.partial(rewritten, narrow=narrow and not text.startswith("[^"))
            return "[" + _INSIDE_A_CLASS.sub(member, text[1:])
        if text == "--":  # Rust's difference of two sets
            refuse(text)
        return text if narrow and text in (r"\w", r"\d") else _IN_RUST.get(text, text)

    if misread := _MISREAD.search(_OUTSIDE_A_CLASS.sub("_", pattern)):
        refuse(misread[0])
    return _OUTSIDE_A_CLASS.sub(functools.partial(rewritten, narrow=narrow), pattern)
