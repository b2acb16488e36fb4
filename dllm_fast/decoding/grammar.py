"""Compiles a schema or a pattern with llguidance, and follows an answer through the grammar.

An answer has two matchers. One reads the answer's tokens, and says which tokens may come next. The
other reads the answer's bytes, and finds the bytes that are forced. llguidance can force tokens
itself, but it has no bound on how many, and where a tokenizer normalizes the text it then allows
only a token that it refuses.
"""

import functools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllm_fast.checks import SettingError
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.shapes import AnswerShape, Mismatch
from dllm_fast.extras import require
from dllm_fast.models.tokens import decode

MOST_FORCED = 1024  # bytes after one token
_SPARE_TOKENS = 8  # spelled beyond those that fit, since later bytes can change earlier tokens
# Limits on one step. By llguidance's estimate they allow 15 ms in the lexer and 3 ms in the parser.
LIMITS = {"step_lexer_fuel": 200_000, "step_max_items": 50_000, "verbose_errors": False}
HEADER = '%llguidance {"no_forcing": true}\n'
_SOLE_BYTE = {1 << byte: byte for byte in range(256)}  # each byte, by the mask that allows only it
_NOISE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \|.*|<non-verbose/>", re.DOTALL
)


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, end_id: int) -> Any:
    """Convert a tokenizer for llguidance. For 126,000 tokens this holds the GIL for seconds."""
    convert = require("llguidance.hf", "schema").from_tokenizer
    try:
        return convert(tokenizer, eos_token=end_id)
    except ValueError as error:
        raise ValueError(
            f"schema and regex can't use this model's tokenizer, a {type(tokenizer).__name__}: "
            f"they need a fast one whose tokens spell bytes, as WordPiece's don't ({error!s:.100})"
        ) from None


@functools.cache
def _byte_vocabulary() -> Any:
    return require("llguidance", "schema").LLTokenizer("byte")


def _matcher(vocabulary: Any, lark: str) -> Any:
    llguidance = require("llguidance", "schema")
    limits = llguidance.LLParserLimits(**LIMITS)
    return llguidance.LLMatcher(vocabulary, HEADER + lark, log_level=0, limits=limits)


def _allowed(matcher: Any, vocab: int | None = None) -> NDArray[np.bool_]:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=vocab, bitorder="little").view(bool)


class Grammar:
    """A schema or a pattern that has been compiled for a tokenizer. Get one from `compiled`.

    A grammar never changes, so requests and threads share it.
    """

    def __init__(
        self,
        shape: AnswerShape,
        tokenizer: Any,
        mask_id: int,
        end_ids: tuple[int, ...],
        stop: tuple[str, ...],
        lead: bool,
    ) -> None:
        self.shape, self.vocabulary = shape, _vocabulary(tokenizer, end_ids[0])
        self.barred = {mask_id, *end_ids}  # the tokenizer may not mark these as special
        self.by_token = _matcher(self.vocabulary, shape.lark(lead))
        self.by_byte = _matcher(_byte_vocabulary(), shape.lark(lead))
        self._exact = _matcher(_byte_vocabulary(), shape.lark(False)) if lead else self.by_byte
        for matcher in (self._exact, self.by_token):  # a grammar that nothing matches fails here
            matcher.compute_bitmask()
            self.check(matcher)
        # End tokens, and tokens that open a stop string, end the value wherever it may end.
        self.enders = set(end_ids)
        if stop:
            strings = " | ".join(json.dumps(string[:32], ensure_ascii=False) for string in stop)
            stops = _matcher(self.vocabulary, f"start: STOP\nSTOP: ({strings}) /(?s:.*)/")
            self.enders |= set(np.flatnonzero(_allowed(stops)).tolist()) - {mask_id}

    def check(self, matcher: Any) -> None:
        """Raise a `SettingError` if llguidance has put this matcher in its error state."""
        if matcher.is_error():
            cause = " ".join(_NOISE.sub("", matcher.get_error()).split())
            if cause == "NoExtensionBias":
                cause = "it leads to a point where no token matches"
            setting = self.shape.setting
            raise SettingError(setting, f"{setting} can't be enforced: {cause:.300}")

    def spells(self, token: int) -> bool:
        """Return whether `token` spells any bytes, and is neither the mask nor an end token.

        A head may have more rows than the tokenizer has tokens, and ids may have gaps.
        """
        known = token < self.vocabulary.vocab_size and token not in self.barred
        return known and bool(self.vocabulary.decode_bytes([token]))

    def matches(self, text: str) -> bool:
        matcher, spelled = self._exact.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(spelled) == len(spelled) and matcher.is_accepting()

    def warn_of_mismatches(self, outputs: Sequence[str]) -> None:
        for i, output in enumerate(outputs):
            spellings = map(self.shape.respaced, {output, output.strip()})
            if output and not any(map(self.matches, spellings)):
                rule = ", whose keys an answer has in their order, and no others"
                warnings.warn(
                    f"example {i}'s output {output!r:.80} doesn't match the {self.shape.setting}"
                    f"{rule if self.shape.parse and '{' in output else ''}; answers may suffer",
                    Mismatch,
                    stacklevel=1,
                )

    def trimmed(self, text: str) -> str:
        """Strip a finished value as other answers are stripped, unless it would cease to match."""
        shorter = (x for x in (text.strip(), text.removeprefix(" ")) if x != text)
        return next(filter(self.matches, shorter), text)


_cached = functools.lru_cache(maxsize=64)(Grammar)


def compiled(shape: AnswerShape, tokenizer: Any, ending: Ending, query: Sequence[int]) -> Grammar:
    """Return the grammar. An answer may start with a space if `query` ends in visible text."""
    if tokenizer is None or not ending.end_ids:
        raise ValueError(f"{shape.setting} needs a model with a tokenizer and eos_ids")
    lead = bool(decode(tokenizer, query[-1:])[-1:].strip())
    end_ids = (*ending.end_ids, *ending.marks)
    return _cached(shape, tokenizer, ending.mask_id, end_ids, tuple(ending.stop), lead)


class Matcher:
    """Follows one answer through its grammar, token by token."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._vocabulary = grammar, grammar.vocabulary
        self._by_token, self._by_byte = grammar.by_token.deep_copy(), grammar.by_byte.deep_copy()
        self._ahead = b""  # forced bytes that `_by_byte` has read, and no token has spelled yet
        self.tokens: list[int] = []

    @property
    def text(self) -> str:
        return self._vocabulary.decode_str(self.tokens)

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._by_token.is_stopped()

    def ends_at(self, token: int) -> bool:
        return token in self._grammar.enders and self._by_token.is_accepting()

    def take(self, token: int) -> bool:
        """Append `token` if the grammar allows it, and return whether it did."""
        wanted = [token] if self._grammar.spells(token) else []
        taken = wanted[: self._by_token.try_consume_tokens(wanted)]
        self._grammar.check(self._by_token)
        spelled = self._vocabulary.decode_bytes(taken)
        if unread := spelled[len(self._ahead) :]:
            self._by_byte.consume_tokens(list(unread))
        self._ahead = self._ahead[len(spelled) :]
        self.tokens += taken
        return bool(taken)

    def force(self, most: int, to_the_end: bool = True) -> Iterator[None]:
        """Append up to `most` forced tokens, but not the last if the next text may merge with it.

        Without `to_the_end`, a token that would complete the answer is left out too. Each byte and
        token costs a step of the grammar, so this yields before each, and the caller may pause.
        """
        if not most:
            return
        matcher = self._by_byte
        while len(self._ahead) < MOST_FORCED and not matcher.is_stopped() and not self._fills(most):
            yield
            byte = _SOLE_BYTE.get(int.from_bytes(matcher.compute_bitmask(), "little"))
            if byte is None:
                break
            matcher.consume_token(byte)
            self._ahead += bytes([byte])
        if not self._ahead:
            return
        if matcher.is_stopped():
            tokens = self._vocabulary.tokenize_bytes(self._ahead)[: None if to_the_end else -1]
        else:
            tokens = self._vocabulary.tokenize_partial(self._ahead, self.tokens[-1:])[0]
        for token in tokens[:most]:
            yield
            if not self.take(token):
                return

    def _fills(self, room: int) -> bool:
        """Return whether the forced bytes are known to spell more tokens than there is room for."""
        enough, size = room + _SPARE_TOKENS, len(self._ahead)
        if size < enough or size % 8:  # it would be slow to tokenize after every byte
            return False
        return len(self._vocabulary.tokenize_bytes(self._ahead)) >= enough

    def allowed(self, vocab: int) -> NDArray[np.bool_]:
        """Return a mask [vocab] of the tokens that `take` or `ends_at` would accept."""
        grammar, allowed = self._grammar, _allowed(self._by_token, vocab)
        grammar.check(self._by_token)
        allowed[[token for token in grammar.barred if token < vocab]] = False
        if self._by_token.is_accepting():
            allowed[[token for token in grammar.enders if token < vocab]] = True
        if not allowed.any():
            setting = grammar.shape.setting
            raise SettingError(setting, f"{setting} needs a token that this model can't predict")
        return allowed
