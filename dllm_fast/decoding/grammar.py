"""Compiles a schema or a pattern with llguidance, and follows an answer through the grammar.

An answer has two matchers. One reads the answer's tokens, and says which tokens may come next. The
other reads the answer's bytes, and finds the bytes that are forced. llguidance can force tokens
itself, but it knows no spelling, it has no bound on how many it forces, and where a tokenizer
normalizes the text it then allows only a token that it refuses.
"""

import functools
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllm_fast.checks import SettingError
from dllm_fast.decoding.ending import Ending
from dllm_fast.decoding.schemas.spelling import SOLE_BYTE, Speller, Spelling, spelling_of
from dllm_fast.decoding.shapes import AnswerShape, Mismatch
from dllm_fast.decoding.vocabulary import byte_vocabulary, token_vocabulary
from dllm_fast.extras import require
from dllm_fast.models.tokens import decode

MOST_FORCED = 1024  # bytes after one token
_SPARE_TOKENS = 8  # spelled beyond those that fit, since later bytes can change earlier tokens
# Limits on one step. By llguidance's estimate they allow 15 ms in the lexer and 3 ms in the parser.
LIMITS = {"step_lexer_fuel": 200_000, "step_max_items": 50_000, "verbose_errors": False}
HEADER = '%llguidance {"no_forcing": true}\n'


def _matcher(vocabulary: Any, lark: str) -> Any:
    llguidance = require("llguidance", "schema")
    limits = llguidance.LLParserLimits(**LIMITS)
    return llguidance.LLMatcher(vocabulary, HEADER + lark, log_level=0, limits=limits)


def _allowed(matcher: Any, vocab: int | None = None) -> NDArray[np.bool_]:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=vocab, bitorder="little").view(bool)


@functools.lru_cache(maxsize=4)
def _blank_tokens(vocabulary: Any) -> dict[int, bytes]:
    """Return the bytes of each token that is all whitespace."""
    blanks = np.flatnonzero(_allowed(_matcher(vocabulary, r"start: /[ \t\r\n]+/")))
    return {token: vocabulary.decode_bytes([token]) for token in blanks.tolist()}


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
        spelling: Spelling,
    ) -> None:
        self.shape, self.vocabulary = shape, token_vocabulary(tokenizer, end_ids[0])
        self.barred = {mask_id, *end_ids}  # the tokenizer may not mark these as special
        self.spelling, self._lead = spelling, lead
        self.blanks = _blank_tokens(self.vocabulary)
        self.by_token, self.by_byte = self._compile(shape)
        if self.by_token.is_error():
            self.by_token, self.by_byte = self.after_error(self.by_token)
        # End tokens, and tokens that open a stop string, end the value wherever it may end.
        self.enders = set(end_ids)
        if stop:
            strings = " | ".join(json.dumps(string[:32], ensure_ascii=False) for string in stop)
            stops = _matcher(self.vocabulary, f"start: STOP\nSTOP: ({strings}) /(?s:.*)/")
            self.enders |= set(np.flatnonzero(_allowed(stops)).tolist()) - {mask_id}

    def _compile(self, shape: AnswerShape) -> tuple[Any, Any]:
        """Return a matcher of tokens and one of bytes."""
        lark = shape.lark(self._lead, {frozenset(keys): keys for keys in self.spelling.key_orders})
        by_token = _matcher(self.vocabulary, lark)
        by_token.compute_bitmask()  # a grammar that nothing matches fails here
        return by_token, _matcher(byte_vocabulary(), lark)

    @functools.cached_property
    def _looser(self) -> tuple[Any, Any] | None:
        return self._compile(self.shape.looser) if self.shape.looser else None

    def after_error(self, matcher: Any) -> tuple[Any, Any]:
        """Return the matchers of a looser grammar, or if there is none raise for `matcher`."""
        if self._looser is None:
            raise self.error(matcher)
        return self._looser

    def error(self, matcher: Any) -> SettingError:
        """Return our own account of why llguidance has put this matcher in its error state."""
        theirs, setting = matcher.get_error().partition("\n")[0].lower(), self.shape.setting
        if "noextension" in theirs:
            cause = "it leads to a point where no token matches"
        elif any(word in theirs for word in ("too ", "fuel", "limit", "max")):
            cause = "it is too complex; simplify it"
        else:
            cause = "lookarounds, backreferences, inner anchors and (?a) are not supported"
        return SettingError(setting, f"{setting} can't be enforced: {cause}")

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that `token` spells. The mask and the end tokens spell none.

        A head may have more rows than the tokenizer has tokens, and ids may have gaps.
        """
        known = token < self.vocabulary.vocab_size and token not in self.barred
        return self.vocabulary.decode_bytes([token]) if known else b""

    @functools.cached_property
    def _without_lead(self) -> Any:
        """The matcher of a whole answer. Only to a pattern does a space at its start matter."""
        if self._lead and self.shape.json is None:
            return _matcher(byte_vocabulary(), self.shape.lark(False))
        return self.by_byte

    def matches(self, text: str) -> bool:
        """Return whether the grammar allows `text`, whatever the validator would say."""
        matcher, spelled = self._without_lead.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(spelled) == len(spelled) and matcher.is_accepting()

    def warn_of_mismatches(self, outputs: Sequence[str]) -> None:
        for i, output in enumerate(outputs):
            if output and (cause := _mismatch(self, output)) is not None:
                warnings.warn(
                    f"example {i}'s output {output!r:.80} doesn't match the {self.shape.setting}"
                    f"{cause}; answers may suffer",
                    Mismatch,
                    stacklevel=1,
                )

    def trimmed(self, text: str) -> str:
        """Strip a finished value as other answers are stripped, unless it would cease to match."""
        if self.shape.json is not None:
            return text.strip()
        shorter = (x for x in (text.strip(), text.removeprefix(" ")) if x != text)
        return next(filter(self.matches, shorter), text)


@functools.lru_cache(maxsize=256)  # every query of a file asks again
def _mismatch(grammar: Grammar, output: str) -> str | None:
    """Return the end of a warning if no answer could be like `output`."""
    if (parse := grammar.shape.parse) is None:
        return None if grammar.matches(output) or grammar.matches(output.strip()) else ""
    try:
        parse(output)
    except ValueError as error:
        return f" ({error})"
    rule = ", under which an answer has only the listed keys, in one order if all are required"
    return None if grammar.matches(output.strip()) else rule


_cached = functools.lru_cache(maxsize=64)(Grammar)


def compiled(
    shape: AnswerShape, tokenizer: Any, ending: Ending, query: Sequence[int], outputs: Sequence[str]
) -> Grammar:
    """Return the grammar for a query, and for examples with these `outputs`.

    An answer may start with a space if `query` ends in visible text.
    """
    if tokenizer is None or not ending.end_ids:
        raise ValueError(f"{shape.setting} needs a model with a tokenizer and eos_ids")
    lead = bool(decode(tokenizer, query[-1:])[-1:].strip())
    end_ids, spelling = (*ending.end_ids, *ending.marks), Spelling()
    if shape.json is not None:
        gaps, orders = spelling_of(tuple(outputs))
        spelling = Spelling(gaps, frozenset(filter(shape.json.is_another_order, orders)))
    return _cached(shape, tokenizer, ending.mask_id, end_ids, tuple(ending.stop), lead, spelling)


class Matcher:
    """Follows one answer through its grammar, token by token."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._vocabulary = grammar, grammar.vocabulary
        self._by_token, self._by_byte = grammar.by_token.deep_copy(), grammar.by_byte.deep_copy()
        self._is_loose = False
        self._spelled = bytearray()  # the bytes of `tokens`
        self._ahead = b""  # forced bytes that `_by_byte` has read, and no token has spelled yet
        # The speller reads the JSON, which in a reply that may call a tool begins with the call.
        shape = grammar.shape
        self._json_start = None if shape.json is None or shape.or_text else 0
        self._speller = Speller(grammar.spelling)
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
        if not (spelled := self._grammar.bytes_of(token)):
            return False
        taken = self._by_token.try_consume_tokens([token])
        if self._by_token.is_error():
            self._loosen()
            return self.take(token)
        if not taken:
            return False
        if not (self._ahead.startswith(spelled) or spelled.startswith(self._ahead)):
            self._by_byte.rollback(len(self._ahead))  # the model spells it another way
            self._reread()
        if unread := spelled[len(self._ahead) :]:
            self._read(unread)
        self._ahead = self._ahead[len(spelled) :]
        self._spelled += spelled
        self.tokens.append(token)
        if self._json_start is None and b":" in spelled:  # the opening of a call ends with one
            self._look_for_a_call()
        return True

    def _look_for_a_call(self) -> None:
        calls = self._grammar.shape.calls
        if calls and (start := calls.start(text := self.text)) is not None:
            self._json_start = len(text[:start].encode())
            self._reread()

    def _read(self, data: bytes) -> None:
        self._by_byte.consume_tokens(list(data))
        if self._json_start is not None:
            self._speller.read(data)

    def _reread(self) -> None:
        """Forget the forced bytes, and have the speller read the answer from its start."""
        self._ahead, self._speller = b"", Speller(self._grammar.spelling)
        if self._json_start is not None:
            self._speller.read(self._spelled[self._json_start :])

    def _loosen(self) -> None:
        """Go on under a looser grammar, after llguidance has met a limit or a dead end."""
        if self._is_loose:
            raise self._grammar.error(self._by_token)
        looser, self._is_loose = self._grammar.after_error(self._by_token), True
        self._by_token, self._by_byte = (matcher.deep_copy() for matcher in looser)
        self._by_token.consume_tokens(self.tokens)
        self._by_byte.consume_tokens(list(self._spelled))
        self._reread()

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
            allowed = int.from_bytes(matcher.compute_bitmask(), "little")
            forced = SOLE_BYTE.get(allowed, b"")
            if not forced and self._json_start is not None:
                forced = self._speller.next_bytes(allowed, matcher)
            if not forced:
                break
            self._read(forced)
            self._ahead += forced
        if not self._ahead:
            return
        if matcher.is_stopped():
            tokens = self._vocabulary.tokenize_bytes(self._ahead)[: None if to_the_end else -1]
        else:
            tokens = self._vocabulary.tokenize_partial(self._ahead, self.tokens[-1:])[0]
        for token in tokens[:most]:
            yield
            if not (self._ahead.startswith(self._grammar.bytes_of(token)) and self.take(token)):
                return  # the tokenizer has changed the text, or has no token for it

    def _fills(self, room: int) -> bool:
        """Return whether the forced bytes are known to spell more tokens than there is room for."""
        enough, size = room + _SPARE_TOKENS, len(self._ahead)
        if size < enough or size % 8:  # it would be slow to tokenize after every byte
            return False
        return len(self._vocabulary.tokenize_bytes(self._ahead)) >= enough

    def substitutes(self, refused: int, vocab: int) -> NDArray[np.bool_]:
        """Return a mask [vocab] of the tokens that may be picked in place of a refused token.

        Whitespace fits in every gap of JSON and says nothing, so a model that can't have its wish
        would fill its masks with it. A substitute therefore brings only the usual whitespace.
        """
        grammar, allowed = self._grammar, self._allowed(vocab)
        usual = self._ahead or self._speller.usual_spaces(grammar.bytes_of(refused))
        if self._json_start is None or usual is None:
            return allowed
        fewer, blanks = allowed.copy(), grammar.blanks.items()
        fewer[[i for i, text in blanks if i < vocab and not usual.startswith(text)]] = False
        return fewer if fewer.any() else allowed

    def _allowed(self, vocab: int) -> NDArray[np.bool_]:
        """Return a mask [vocab] of the tokens that `take` or `ends_at` would accept."""
        grammar, allowed = self._grammar, _allowed(self._by_token, vocab)
        if self._by_token.is_error():
            self._loosen()
            return self._allowed(vocab)
        allowed[[token for token in grammar.barred if token < vocab]] = False
        if self._by_token.is_accepting():
            allowed[[token for token in grammar.enders if token < vocab]] = True
        if not allowed.any():
            setting = grammar.shape.setting
            raise SettingError(setting, f"{setting} needs a token that this model can't predict")
        return allowed
