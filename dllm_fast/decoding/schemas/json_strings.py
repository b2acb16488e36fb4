r"""Writes llguidance's terminals for JSON strings, in every ordinary spelling of their characters.

A constant or a pattern speaks of characters, and a grammar of the text that spells them. So each
set of characters becomes a regex of its spellings: é becomes (é|\\u00[eE]9).
"""

import functools
import re
import re._parser as parser
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dllm_fast.decoding.schemas.patterns import compile_pattern, in_python

Ranges = tuple[tuple[int, int], ...]  # of code points, in order, with both ends included

_ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_RAW: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_BEYOND_ASCII: Ranges = ((0x80, 0x10FFFF),)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))
_MOST_REPEATS = 100_000  # a higher bound is left to the validator
_PROPERTY = re.compile(r"\\[pP](?:\{[\w=]*\}|\w)|\\.", re.DOTALL)
_FIRST_MARK = 0x10F000  # private characters, which stand for each \p{...} in Python's parser
_STARTS = (parser.AT, parser.AT_BEGINNING), (parser.AT, parser.AT_BEGINNING_STRING)
_ENDS = (parser.AT, parser.AT_END), (parser.AT, parser.AT_END_STRING)
NOTHING = r"/[^\s\S]/"


def _merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            low, end = merged.pop()
            high = max(high, end)
        merged.append((low, high))
    return tuple(merged)


def _of(characters: Iterable[str]) -> Ranges:
    return _merged((ord(character),) * 2 for character in characters)


def _common(a: Ranges, b: Ranges) -> Ranges:
    pairs = ((max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b)
    return tuple((low, high) for low, high in pairs if low <= high)


def _others(ranges: Ranges) -> Ranges:
    edges = [-1, *(edge for pair in ranges for edge in pair), 0x110000]
    gaps = tuple((a + 1, b - 1) for a, b in zip(edges[::2], edges[1::2], strict=True))
    return _common(gaps, _ALL)


# Serializers write \u for these, and never for a letter or a digit. Since a plain key then has one
# spelling, its tokens can be forced, and no other key can pose as it.
_ESCAPED = _merged([(0, 0x1F), (0x7F, 0x10FFFF), *_of("\"\\/<>&'+=`")])
_WORD = _merged([(0x30, 0x39), (0x41, 0x5A), (0x61, 0x7A), *_of("_")])
_CATEGORIES = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": _WORD,
    "SPACE": _merged(
        [(9, 13), (0x2000, 0x200A), *_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000")]
    ),
}


def _split(low: int, high: int, size: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Split a range into pairs of ranges: of the quotient by `size`, and of the remainder."""
    (first, start), (last, stop) = divmod(low, size), divmod(high, size)
    if first == last:
        yield (first, last), (start, stop)
        return
    if start:
        yield (first, first), (start, size - 1)
    if stop < size - 1:
        yield (last, last), (0, stop)
    if (first := first + bool(start)) <= (last := last - (stop < size - 1)):
        yield (first, last), (0, size - 1)


def _hexadecimal(low: int, high: int, digits: int = 4) -> str:
    """Return a regex of the numbers in a range, written with this many digits of either case."""
    if not digits:
        return ""
    forms = []
    for (first, last), rest in _split(low, high, 16 ** (digits - 1)):
        own = "0123456789abcdef"[first : last + 1]
        forms.append(f"[{own}{own.upper().lstrip('0123456789')}]{_hexadecimal(*rest, digits - 1)}")
    return forms[0] if len(forms) == 1 else f"({'|'.join(forms)})"


@functools.lru_cache(maxsize=4096)
def _spellings(ranges: Ranges, escaped: Ranges = _ESCAPED) -> str:
    r"""Return a regex of one character from `ranges`. Those in `escaped` may be written with \u."""
    ranges = _common(ranges, _ALL)
    raw = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _common(ranges, _RAW))
    forms = [f"[{raw}]"] * bool(raw)
    forms += [rf"\\{letter}" for x, letter in _SHORT_ESCAPES.items() if _common(ranges, _of(x))]
    ranges = _common(ranges, escaped)
    forms += [rf"\\u{_hexadecimal(*pair)}" for pair in _common(ranges, ((0, 0xFFFF),))]
    for low, high in _common(ranges, ((0x10000, 0x10FFFF),)):  # as pairs of surrogates
        for (a, b), (c, d) in _split(low - 0x10000, high - 0x10000, 0x400):
            first = _hexadecimal(0xD800 + a, 0xD800 + b)
            second = _hexadecimal(0xDC00 + c, 0xDC00 + d)
            forms.append(rf"\\u{first}\\u{second}")
    return f"({'|'.join(forms)})" if forms else NOTHING[1:-1]


def constant(text: str) -> str:
    """Return a regex of the spellings of a text, without its quotes."""
    plain = (x if x.isascii() and x.isalnum() else _spellings(_of(x)) for x in text)
    return "".join(plain)


def repeats(least: int, most: int | None) -> str:
    """Return the suffix of a repeat, in Lark."""
    upper = "" if most is None or most > _MOST_REPEATS else most
    return f"{{{min(least, _MOST_REPEATS)},{upper}}}"


class Translation(NamedTuple):
    terminal: str  # it allows every string in which the pattern occurs, without the quotes
    exact: bool  # it allows no others


class Terminals:
    """The terminals of one grammar. Each has a name, so that its text is written only once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.character = self.name(f"/{_spellings(_ALL, _ALL)}/")
        self.key_character = self.name(f"/{_spellings(_ALL)}/")

    def name(self, expression: str) -> str:
        return self._names.setdefault(expression, f"T{len(self._names)}")

    def lines(self) -> list[str]:
        return [f"{name}: {expression}" for expression, name in self._names.items()]

    def quoted(self, *conditions: str) -> str:
        """Return the terminal of a string whose inside meets all the conditions."""
        return self.name(f'"\\"" {self.name(" & ".join(conditions))} "\\""')

    def constants(self, texts: Iterable[str]) -> str:
        """Return the terminal of these texts, without their quotes."""
        return self.name(f"/({'|'.join(map(constant, texts))})/")

    def pattern(self, pattern: str, any_letter: bool) -> Translation:
        r"""Translate a schema's pattern. With `any_letter`, \w is not only ASCII."""
        translator = _Translator(self, any_letter)
        try:
            return Translation(translator.whole(pattern), translator.exact)
        except (re.error, OverflowError, RecursionError, NotImplementedError):
            return Translation(f"{self.character}*", False)


class _Translator:
    """Translates one pattern from Python's parse of it, and loosens what a lexer can't enforce."""

    def __init__(self, terminals: Terminals, any_letter: bool) -> None:
        self._terminals, self._any_letter = terminals, any_letter
        self._anything = f"{terminals.character}*"
        self._properties: list[str] = []
        self.exact = True

    def whole(self, pattern: str) -> str:
        def marked(escape: re.Match[str]) -> str:
            if escape[0][1] not in "pP":
                return escape[0]
            self._properties.append(escape[0])
            return chr(_FIRST_MARK + len(self._properties) - 1)

        if self._any_letter and re.search(r"\[:|&&|--|~~", pattern):
            raise NotImplementedError  # pydantic reads these as Rust does, as operations on sets
        parsed = parser.parse(_PROPERTY.sub(marked, in_python(pattern)))
        self._check_flags(parsed.state.flags)
        return self._sequence(parsed, True, True)

    def _check_flags(self, flags: int) -> None:
        if flags & (re.IGNORECASE | re.MULTILINE | re.DOTALL):
            raise NotImplementedError

    def _sequence(self, parsed: Sequence[Any], before: bool, after: bool) -> str:
        """Translate a row of items. Unless they are anchored, text may come `before` or `after`."""
        items = [item for item in parsed if item[0] not in (parser.ASSERT, parser.ASSERT_NOT)]
        self.exact &= len(items) == len(parsed)
        if before and items and items[0] in _STARTS:
            items, before = items[1:], False
        if after and items and items[-1] in _ENDS:
            items, after = items[:-1], False
        if not items:
            return self._anything if before or after else '""'
        last = len(items) - 1
        parts = (
            self._item(kind, value, before and not i, after and i == last)
            for i, (kind, value) in enumerate(items)
        )
        return self._terminals.name(" ".join(parts))

    def _item(self, kind: Any, value: Any, before: bool, after: bool) -> str:
        if kind is parser.SUBPATTERN:
            self._check_flags(value[1])
            return self._sequence(value[3], before, after)
        if kind is parser.BRANCH:
            branches = (self._sequence(branch, before, after) for branch in value[1])
            return self._terminals.name(" | ".join(branches))
        if kind in (parser.MAX_REPEAT, parser.MIN_REPEAT):
            least, most, inner = value
            own = f"({self._sequence(inner, False, False)}){repeats(least, most)}" if most else '""'
            self.exact &= (least if most is parser.MAXREPEAT else most) <= _MOST_REPEATS
        elif kind in (parser.LITERAL, parser.NOT_LITERAL, parser.IN, parser.ANY):
            own = self._terminals.name(f"/{_spellings(self._characters(kind, value))}/")
        else:  # an anchor inside, a word's edge, a backreference or a possessive repeat
            own, self.exact = '""' if kind is parser.AT else self._anything, False
        return " ".join([*[self._anything] * before, own, *[self._anything] * after])

    def _characters(self, kind: Any, value: Any) -> Ranges:
        if kind is parser.ANY:
            return _others(_of("\n"))
        members = value if kind is parser.IN else [(parser.LITERAL, value)]
        negated = kind is parser.NOT_LITERAL or members[0][0] is parser.NEGATE
        ranges = _merged(pair for kind, x in members for pair in self._member(kind, x, negated))
        return _others(ranges) if negated else ranges

    def _member(self, kind: Any, value: Any, negated: bool) -> Ranges:
        if kind is parser.RANGE:
            return (value,)
        if kind is parser.CATEGORY:
            ranges = _CATEGORIES[value.name.rpartition("_")[2]]
            beyond_ascii = ranges is _WORD and self._any_letter
            ranges = _others(ranges) if "NOT" in value.name else ranges
            if not beyond_ascii:
                return ranges
            ranges = _common(ranges, _others(_BEYOND_ASCII))
        elif kind is parser.LITERAL and 0 <= value - _FIRST_MARK < len(self._properties):
            matches = compile_pattern(self._properties[value - _FIRST_MARK]).match
            ranges = _of(filter(matches, map(chr, range(128))))
        else:
            return ((value, value),) if kind is parser.LITERAL else ()
        # Unicode's classes have hundreds of ranges, so beyond ASCII the validator decides.
        self.exact = False
        return ranges if negated else ranges + _BEYOND_ASCII
