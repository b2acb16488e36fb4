"""Where an answer ends."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ending:
    """At the first of `end_ids` or, given a way to `decode` tokens, of the `stop` strings."""

    end_ids: Sequence[int]
    stop: Sequence[str]
    decode: Callable[[list[int]], str] | None

    def read(self, tokens: list[int]) -> tuple[str, int]:
        """The stripped text before the end, and how many tokens spell it."""
        length = next((i for i, token in enumerate(tokens) if token in self.end_ids), len(tokens))
        if (decode := self.decode) is None:
            return "", length
        text = decode(tokens[:length])
        if (cut := self._cut(text)) is not None:
            text = text[:cut]
            length = bisect.bisect(
                range(length), False, key=lambda n: decode(tokens[:n]).startswith(text)
            )
        return text.strip(), length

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
