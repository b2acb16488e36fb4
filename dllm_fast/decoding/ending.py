"""Where an answer ends."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

MASK = "\u2591"
_MOST_HELD = 16  # tokens that may wait for a character to end


class Answer(NamedTuple):
    text: str  # before the end, and stripped
    length: int  # tokens that spell it
    reason: str  # why it ends


@dataclass(frozen=True)
class Ending:
    """At the first of `end_ids` or, given a way to `decode` tokens, of the `stop` strings."""

    end_ids: Sequence[int]
    stop: Sequence[str]
    decode: Callable[[list[int]], str] | None

    def read(self, tokens: list[int]) -> Answer:
        length = self._length(tokens)
        reason = "eos" if length < len(tokens) else "length"
        if (decode := self.decode) is None:
            return Answer("", length, reason)
        text = decode(tokens[:length])
        if (cut := self._cut(text)) is not None:
            text, reason = text[:cut], "stop"
            length = bisect.bisect(
                range(length), False, key=lambda n: decode(tokens[:n]).startswith(text)
            )
        return Answer(text.strip(), length, reason)

    def partial(self, tokens: list[int], mask_id: int) -> str:
        """An answer under way, with a shaded cell for each mask."""
        if (decode := self.decode) is None:
            return ""
        runs = groupby(tokens[: self._length(tokens)], lambda token: token == mask_id)
        pieces = ((masked, list(run)) for masked, run in runs)
        text = "".join(MASK * len(run) if masked else decode(run) for masked, run in pieces)
        return text[: self._cut(text)].strip()

    def _length(self, tokens: list[int]) -> int:
        return next((i for i, token in enumerate(tokens) if token in self.end_ids), len(tokens))

    def reached(self, tokens: list[int]) -> bool:
        """Whether the answer's text is settled by these, its first tokens."""
        if any(token in self.end_ids for token in tokens):
            return True
        if self.decode is None or not self.stop:
            return False
        text = self.decode(tokens).rstrip("\ufffd")  # a character that the next token completes
        if (cut := self._cut(text)) is None:
            return False
        # A longer stop string may have begun before the cut, and be completed yet.
        return not any(
            string.startswith(text[start:])
            for string in self.stop
            for start in range(max(0, len(text) - len(string)), cut)
        )

    def _cut(self, text: str) -> int | None:
        return min((text.index(string) for string in self.stop if string in text), default=None)


@dataclass(frozen=True)
class Pieces:
    """The text of each token, worked out only when it is wanted. With no tokenizer, its id."""

    tokens: Sequence[int]
    decode: Callable[[list[int]], str] | None

    def __iter__(self) -> Iterator[str]:
        """A token is decoded after its neighbour, and a character goes to its last token."""
        context = start = 0
        for stop in range(1, len(self.tokens) + 1):
            if self.decode is None:
                yield f"{self.tokens[stop - 1]} "
                continue
            before, text = (self.decode(list(self.tokens[context:end])) for end in (start, stop))
            if text.endswith("\ufffd") and stop < min(len(self.tokens), start + _MOST_HELD):
                yield ""
            else:
                yield text[len(before) :]
                context, start = start, stop

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the texts, and no tokenizer."""
        return tuple, (tuple(self),)
