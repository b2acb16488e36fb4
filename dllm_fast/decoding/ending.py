"""Finds where an answer ends, and reads its text."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from dllm_fast.models.tokens import Decode, continuing, decode, special_tokens

if TYPE_CHECKING:  # they bring torch, and the command's --help imports this module
    from dllm_fast.models.model import Model
    from dllm_fast.prompts.prompt import Blank, Prompt

MASK = "\u2591"
_MOST_HELD = 16  # tokens that may wait for a character to end


class Answer(NamedTuple):
    """The text of a decoded answer, and how it ended."""

    text: str  # up to the answer's end, and stripped
    columns: Sequence[int]  # the answer positions whose tokens spell the text
    reason: str  # why the answer ends: "eos", "stop" or "length"
    fields: dict[str, str]  # each blank's text
    parsed: tuple[Any, ...] = ()  # its value under a schema, alone in a tuple, since it may be None
    parse_error: str | None = None  # why it has no such value


@dataclass(frozen=True)
class Ending:
    """Ends an answer at its first token from `end_ids`, or at its first `stop` string.

    Stop strings apply only if there is a way to `decode` tokens.
    """

    end_ids: Sequence[int]
    stop: Sequence[str]
    decode: Decode | None
    mask_id: int | None = None  # a mask is never committed, so it marks an open position
    # The special tokens that occur in a stop string. `decode` spells them, but answers omit them.
    marks: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    spaces: int = field(default=0, kw_only=True)  # how many end the prompt's text but not its ids

    @staticmethod
    def of(model: "Model", prompt: "Prompt") -> "Ending":
        end_ids = tuple(dict.fromkeys((*model.eos_ids, *prompt.end_ids)))
        spell, marks = None, {}
        if (tokenizer := model.tokenizer) is not None:
            stops = "\0".join(prompt.stop)
            special = special_tokens(tokenizer) if stops else {}
            marks = {i: text for i, text in special.items() if text in stops and i != model.mask_id}
            before = (*prompt.opening, *(prompt.joint if prompt.examples else ()), *prompt.query)
            spell = continuing(partial(decode, tokenizer, shown=marks), before)
        common = end_ids, prompt.stop, spell, model.mask_id
        if prompt.blanks:
            return BlanksEnding(*common, prompt.blanks, marks=marks)
        return Ending(*common, marks=marks, spaces=prompt._spaces)

    @property
    def leads(self) -> dict[int, str]:
        """The fixed texts between blanks, by the answer position that each text precedes."""
        return {}

    def settled(self, tokens: list[int]) -> int:
        """Return how many leading positions are committed."""
        return tokens.index(self.mask_id) if self.mask_id in tokens else len(tokens)

    def read(self, tokens: list[int]) -> Answer:
        """Return the answer that the leading committed tokens spell."""
        tokens = tokens[: self.settled(tokens)]
        length = self._length(tokens)
        reason = "eos" if length < len(tokens) else "length"
        if (decode := self.decode) is None:
            return Answer("", range(length), reason, {})
        text = decode(tokens[:length])
        if (cut := self._stop_index(text)) is not None:
            text, reason = text[:cut], "stop"
            length = bisect.bisect(
                range(length), False, key=lambda n: decode(tokens[:n]).startswith(text)
            )
        return Answer(self._unmarked(text, tokens[:length]).strip(), range(length), reason, {})

    def spelled(self, tokens: list[int], final: bool = True) -> str:
        """Return the unstripped text that continues the prompt, up to the first mask, end or stop.

        Unless `tokens` are `final`, this leaves out text that may yet become part of a character or
        of a stop string.
        """
        assert self.decode is not None
        settled = self.settled(tokens)
        length = self._length(tokens[:settled])
        text, cuts = self.decode(tokens[:length]), list[int]()
        if not final and length == settled < len(tokens):
            text = text.rstrip("\ufffd")
            cuts += self._partial_stops(text)
        if (cut := self._stop_index(text)) is not None:
            cuts.append(cut)
        start, stop = self._prompt_spaces(text), min(cuts, default=None)
        return self._unmarked(text[start:stop], tokens[:length])

    def partial(self, tokens: list[int]) -> str:
        """Return the text of an unfinished answer, with a shaded cell for each mask."""
        if (decode := self.decode) is None:
            return ""
        runs = groupby(tokens[: self._length(tokens)], lambda token: token == self.mask_id)
        pieces = ((masked, list(run)) for masked, run in runs)
        text = "".join(MASK * len(run) if masked else decode(run) for masked, run in pieces)
        return self._unmarked(text[: self._stop_index(text)], tokens).strip()

    def reached(self, tokens: list[int]) -> bool:
        """Return whether the leading committed tokens already settle the answer's text."""
        tokens = tokens[: self.settled(tokens)]
        if any(token in self.end_ids for token in tokens):
            return True
        if self.decode is None or not self.stop:
            return False
        text = self.decode(tokens).rstrip("\ufffd")  # a character that the next token completes
        if (cut := self._stop_index(text)) is None:
            return False
        # A longer stop string may have begun before the cut, and be completed yet.
        return all(start >= cut for start in self._partial_stops(text))

    def _length(self, tokens: list[int]) -> int:
        """Return how many tokens precede the first end token."""
        return next((i for i, token in enumerate(tokens) if token in self.end_ids), len(tokens))

    def _prompt_spaces(self, text: str) -> int:
        """Return how many of the spaces that start `text` belong to the end of the prompt."""
        return min(self.spaces, len(text) - len(text.lstrip(" ")))

    def _stop_index(self, text: str) -> int | None:
        """Return where the first stop string starts in `text`, or None if there is none."""
        own = self._prompt_spaces(text)  # these don't match a stop string that is all spaces
        found = (text.find(string, 0 if string.strip(" ") else own) for string in self.stop)
        return min((start for start in found if start >= 0), default=None)

    def _partial_stops(self, text: str) -> Iterator[int]:
        """Yield each index from which the rest of `text` is the start of a stop string."""
        for string in self.stop:
            starts = range(max(0, len(text) - len(string)), len(text))
            yield from (start for start in starts if string.startswith(text[start:]))

    def _unmarked(self, text: str, tokens: list[int]) -> str:
        for token in self.marks.keys() & tokens:
            text = text.replace(self.marks[token], "")
        return text


@dataclass(frozen=True)
class BlanksEnding(Ending):
    """Ends each blank by itself. The answer is the blanks' texts, with the fixed text between."""

    blanks: Sequence["Blank"] = ()

    @property
    def _starts(self) -> list[int]:
        return list(accumulate((blank.length for blank in self.blanks[:-1]), initial=0))

    @property
    def leads(self) -> dict[int, str]:
        return {start: blank.lead for start, blank in zip(self._starts, self.blanks, strict=True)}

    def _per_blank(self, tokens: list[int]) -> Iterator[tuple[Ending, list[int]]]:
        """Yield each blank's own ending and tokens."""
        for blank in self.blanks:
            own, tokens = tokens[: blank.length], tokens[blank.length :]
            stop = (*blank.stop, *self.stop)
            spell = self.decode and continuing(self.decode, blank.lead_ids)
            yield Ending(self.end_ids, stop, spell, self.mask_id, marks=self.marks), own

    def _joined(self, texts: list[str]) -> str:
        return "".join(b.lead + text for b, text in zip(self.blanks, texts, strict=True)).strip()

    def settled(self, tokens: list[int]) -> int:
        return sum(ending.settled(own) for ending, own in self._per_blank(tokens))

    def read(self, tokens: list[int]) -> Answer:
        answers = [ending.read(own) for ending, own in self._per_blank(tokens)]
        fields = {b.name: answer.text for b, answer in zip(self.blanks, answers, strict=True)}
        columns = [s + i for s, a in zip(self._starts, answers, strict=True) for i in a.columns]
        reason = "length" if any(a.reason == "length" for a in answers) else answers[-1].reason
        return Answer(self._joined([*fields.values()]), columns, reason, fields)

    def partial(self, tokens: list[int]) -> str:
        return self._joined([ending.partial(own) for ending, own in self._per_blank(tokens)])

    def reached(self, tokens: list[int]) -> bool:
        blanks = self._per_blank(tokens)
        return all(self.mask_id not in own or ending.reached(own) for ending, own in blanks)


@dataclass(frozen=True)
class Pieces:
    """The text of each token, decoded on demand. With no tokenizer, a token's text is its id."""

    tokens: Sequence[int]
    decode: Decode | None

    def __iter__(self) -> Iterator[str]:
        """Decode each token after its neighbour. A character belongs to its last token."""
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
        """Copy or pickle only the texts, and not the tokenizer."""
        return tuple, (tuple(self),)
