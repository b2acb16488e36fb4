"""Rewrites a `regex=` from Python's syntax into Rust's, which llguidance reads."""

import re

_WORD, _SPACE = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
_IN_RUST = {
    **{r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]"},
    **{r"\d": r"\p{Nd}", r"\D": r"\P{Nd}", r"\Z": r"\z", r"\<": "<", r"\>": ">"},
    **{"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"},
    **{"{,": "{0,", "{": r"\{", "[": r"\[", "&": r"\&", "~": r"\~"},
}
ESCAPE = r"\\[pPux]\{[\w=]*\}|\\."
CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]?"
_OUTSIDE_A_CLASS = re.compile(
    rf"(?P<members>{CLASS})|{ESCAPE}|\{{,(?=\d*\}})|\{{(?!\d+,?\d*\}})|[/\n\r]", re.DOTALL
)
_INSIDE_A_CLASS = re.compile(rf"{ESCAPE}|--|[\[&~/\n\r]", re.DOTALL)
# Comments in verbose mode, and possessive repeats, which Rust reads as a repeat of a repeat.
_MISREAD = re.compile(r"\(\?[a-z]*x|(?:[*+?]|\{[\d,]+\})\+")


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
