"""Learns how the examples and the answer spell their JSON, so that tokens can still be forced.

The grammar allows any whitespace between tokens, so by itself it forces almost nothing. But once a
kind of gap has been seen, and always with the same whitespace, it is written that way again. That
picks a spelling, and never a value.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_MOST_READ = 20_000  # characters of the examples

_SPACES, _OPENING, _CLOSING, _PUNCTUATION = b" \t\r\n", b"[{", b"]}", b",:]}"
_QUOTE, _BACKSLASH, _COLON, _U = b'"\\:u'
_VALUE = 0  # stands for any byte of a value, where a gap is described by the bytes around it
_LETTERS = (0, 0, 0)  # stands for no gap, but for the spelling of letters beyond ASCII


def _bits(characters: Iterable[int]) -> int:
    """Return a set of bytes as the bits of an integer, as llguidance's masks have them."""
    return sum(1 << byte for byte in characters)


# Each byte, by the mask that allows only that byte.
SOLE_BYTE = {1 << byte: bytes([byte]) for byte in range(256)}
_SPACE_BITS, _PUNCTUATION_BITS, _CAPITAL_BITS = map(_bits, (_SPACES, _PUNCTUATION, b"ABCDEF"))

Gap = tuple[int, int, int]  # its depth, and the bytes before and after it


class Spelling(NamedTuple):
    """What a query's examples show."""

    gaps: frozenset[tuple[Gap, bytes | None]] = frozenset()  # None where they disagree
    key_orders: frozenset[tuple[str, ...]] = frozenset()  # the keys of each object


@functools.lru_cache(maxsize=64)  # every query of a file asks again
def spelling_of(outputs: Sequence[str]) -> Spelling:
    """Return the spelling of those outputs that are JSON."""
    speller, orders, room = Speller(Spelling()), dict[frozenset[str], tuple[str, ...]](), _MOST_READ

    def note_order(pairs: list[tuple[str, Any]]) -> None:
        keys = tuple(key for key, _ in pairs)
        if len(set(keys)) == len(keys):
            orders.setdefault(frozenset(keys), keys)

    for output in outputs:
        if (room := room - len(output)) < 0:
            break
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(output, object_pairs_hook=note_order)
            speller.restart()
            speller.read(output.encode())
    return Spelling(frozenset(speller.gaps.items()), frozenset(orders.values()))


class Speller:
    """Reads JSON byte by byte, and says which byte would keep its spelling."""

    def __init__(self, spelling: Spelling) -> None:
        self.gaps = dict(spelling.gaps)
        self.restart()

    def restart(self) -> None:
        self._depth, self._before, self._spaces = 0, _VALUE, b""
        self._in_string = self._after_backslash = False

    def _gap(self, after: int) -> Gap:
        """Describe the gap that is being read. Only beside a colon does the depth not matter."""
        return 0 if _COLON in (self._before, after) else self._depth, self._before, after

    def _note(self, gap: Gap, spelled: bytes) -> None:
        if self.gaps.setdefault(gap, spelled) != spelled:
            self.gaps[gap] = None

    def read(self, data: Iterable[int]) -> None:
        for byte in data:
            if self._after_backslash:
                self._after_backslash = False
                if byte == _U:
                    self._note(_LETTERS, b"escaped")
            elif self._in_string:
                self._in_string, self._after_backslash = byte != _QUOTE, byte == _BACKSLASH
                if byte > 0x7F:
                    self._note(_LETTERS, b"raw")
            elif byte in _SPACES:
                self._spaces += bytes([byte])
            else:
                kind = byte if byte in _PUNCTUATION else _VALUE
                if self._depth:
                    self._note(self._gap(kind), self._spaces)
                self._depth += (byte in _OPENING) - (byte in _CLOSING)
                self._before, self._spaces = byte if byte in _OPENING else kind, b""
                self._in_string = byte == _QUOTE

    def usual_spaces(self, wish: bytes) -> bytes | None:
        """Return the whitespace that is still wanted in this gap, or None if there is no telling.

        JSON on one line is spaced as by `json.dumps`. If the known spelling or the model's `wish`
        breaks a line, then a gap may begin with any whitespace.
        """
        if self._in_string or not self._depth:
            return None
        if self._spaces:
            return b""
        if any(x is None or b"\n" in x for x in (wish, *self.gaps.values())):
            return None
        return b" " if self._before in b",:" else b""

    def next_bytes(self, allowed: int, matcher: Any) -> bytes:
        """Return the bytes that follow in the known spelling, if any, given the `allowed` ones."""
        if self._in_string:
            two_ways = allowed.bit_count() == 2 and allowed >> _BACKSLASH & 1 and allowed >> 0x80
            return self._letter(matcher) if two_ways and not self._after_backslash else b""
        solid = allowed & ~_SPACE_BITS
        kinds = [byte for byte in _PUNCTUATION if solid >> byte & 1]
        kinds += [_VALUE] if solid & ~_PUNCTUATION_BITS else []
        known = {self.gaps.get(self._gap(kind)) for kind in kinds}
        if not self._depth or len(known) != 1 or (spaces := known.pop()) is None:
            return b""
        if spaces == self._spaces:
            return SOLE_BYTE.get(solid, b"")
        rest = spaces[len(self._spaces) :] if spaces.startswith(self._spaces) else b""
        return rest[: matcher.validate_tokens(list(rest))]

    def _letter(self, matcher: Any) -> bytes:
        r"""Return the next letter beyond ASCII, if its \u escape shows that only one may follow."""
        if (style := self.gaps.get(_LETTERS)) is None:
            return b""
        escape = b"\\"
        matcher.consume_token(_BACKSLASH)
        while len(escape) < len(r"\u0000"):
            allowed = int.from_bytes(matcher.compute_bitmask(), "little")
            byte = SOLE_BYTE.get(allowed & ~_CAPITAL_BITS)
            if byte is None or not (escape + byte).startswith(b"\\u"):
                break
            matcher.consume_token(ord(byte))
            escape += byte
        matcher.rollback(len(escape))
        if len(escape) < len(r"\u0000") or 0xD800 <= (point := int(escape[2:], 16)) < 0xE000:
            return b""
        return escape if style == b"escaped" else chr(point).encode()
