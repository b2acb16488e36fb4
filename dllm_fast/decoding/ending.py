"""Where an answer ends."""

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
    text: str  # before the end, and stripped
    columns: Sequence[int]  # of the tokens that spell it
    reason: str  # why it ends
    fields: dict[str, str]  # each blank's text

    @property
    def empty(self) -> bool:
        return not any(self.fields.values() or [self.text])


@dataclass(frozen=True)
class Ending:
    """At the first of `end_ids` or, given a way to `decode` tokens, of the `stop` strings."""

    end_ids: Sequence[int]
    stop: Sequence[str]
    decode: Decode | None
    mask_id: int | None = None  # it is never committed, so it marks a position that is open
    # The special tokens that a stop string holds. `decode` spells these, and no answer does.
    marks: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    spaces: int = field(default=0, kw_only=True)  # that the prompt's text has and its tokens lack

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
        if prompt.blanks:
            return Endings(end_ids, prompt.stop, spell, model.mask_id, prompt.blanks, marks=marks)
        return Ending(
            end_ids, prompt.stop, spell, model.mask_id, marks=marks, spaces=prompt._spaces
        )

    @property
    def leads(self) -> dict[int, str]:
        """The fixed text within the answer, by the position that it stands before."""
        return {}

    def settled(self, tokens: list[int]) -> int:
        """How many leading positions are committed."""
        return tokens.index(self.mask_id) if self.mask_id in tokens else len(tokens)

    def read(self, tokens: list[int]) -> Answer:
        tokens = tokens[: self.settled(tokens)]
        length = self._length(tokens)
        reason = "eos" if length < len(tokens) else "length"
        if (decode := self.decode) is None:
            return Answer("", range(length), reason, {})
        text = decode(tokens[:length])
        if (cut := self._cut(text)) is not None:
            text, reason = text[:cut], "stop"
            length = bisect.bisect(
                range(length), False, key=lambda n: decode(tokens[:n]).startswith(text)
            )
        return Answer(self._unmarked(text, tokens[:length]).strip(), range(length), reason, {})

    def spelled(self, tokens: list[int], final: bool = True) -> str:
        """What continues the prompt's text, unstripped, up to the first mask, end or stop string.

        Unless `tokens` are `final`, it leaves out what may yet become a character or a stop string.
        """
        assert self.decode is not None
        settled = self.settled(tokens)
        length = self._length(tokens[:settled])
        text, cuts = self.decode(tokens[:length]), list[int]()
        if not final and length == settled < len(tokens):
            text = text.rstrip("\ufffd")
            cuts += self._begun(text)
        cuts += [] if (cut := self._cut(text)) is None else [cut]
        return self._unmarked(text[self._repeated(text) : min(cuts, default=None)], tokens[:length])

    def partial(self, tokens: list[int]) -> str:
        """An answer under way, with a shaded cell for each mask."""
        if (decode := self.decode) is None:
            return ""
        runs = groupby(tokens[: self._length(tokens)], lambda token: token == self.mask_id)
        pieces = ((masked, list(run)) for masked, run in runs)
        text = "".join(MASK * len(run) if masked else decode(run) for masked, run in pieces)
        return self._unmarked(text[: self._cut(text)], tokens).strip()

    def reached(self, tokens: list[int]) -> bool:
        """Whether the answer's text is settled by the leading tokens that are committed."""
        tokens = tokens[: self.settled(tokens)]
        if any(token in self.end_ids for token in tokens):
            return True
        if self.decode is None or not self.stop:
            return False
        text = self.decode(tokens).rstrip("\ufffd")  # a character that the next token completes
        if (cut := self._cut(text)) is None:
            return False
        # A longer stop string may have begun before the cut, and be completed yet.
        return all(start >= cut for start in self._begun(text))

    def _length(self, tokens: list[int]) -> int:
        return next((i for i, token in enumerate(tokens) if token in self.end_ids), len(tokens))

    def _repeated(self, text: str) -> int:
        """How many of its first spaces are those that end the prompt's text."""
        return min(self.spaces, len(text) - len(text.lstrip(" ")))

    def _cut(self, text: str) -> int | None:
        own = self._repeated(text)  # the prompt's spaces alone make no stop
        found = (text.find(string, 0 if string.strip(" ") else own) for string in self.stop)
        return min((start for start in found if start >= 0), default=None)

    def _begun(self, text: str) -> Iterator[int]:
        """Where the rest of `text` is the start of a stop string."""
        for string in self.stop:
            starts = range(max(0, len(text) - len(string)), len(text))
            yield from (start for start in starts if string.startswith(text[start:]))

    def _unmarked(self, text: str, tokens: list[int]) -> str:
        for token in self.marks.keys() & tokens:
            text = text.replace(self.marks[token], "")
        return text


@dataclass(frozen=True)
class Endings(Ending):
    """Each blank ends by itself. The answer's text is theirs, with the fixed text between them."""

    blanks: Sequence["Blank"] = ()

    @property
    def _starts(self) -> list[int]:
        return list(accumulate((blank.length for blank in self.blanks[:-1]), initial=0))

    @property
    def leads(self) -> dict[int, str]:
        return {start: blank.lead for start, blank in zip(self._starts, self.blanks, strict=True)}

    def _each(self, tokens: list[int]) -> Iterator[tuple[Ending, list[int]]]:
        for blank in self.blanks:
            own, tokens = tokens[: blank.length], tokens[blank.length :]
            stop = (*blank.stop, *self.stop)
            spell = self.decode and continuing(self.decode, blank.lead_ids)
            yield Ending(self.end_ids, stop, spell, self.mask_id, marks=self.marks), own

    def _joined(self, texts: list[str]) -> str:
        return "".join(b.lead + text for b, text in zip(self.blanks, texts, strict=True)).strip()

    def settled(self, tokens: list[int]) -> int:
        return sum(ending.settled(own) for ending, own in self._each(tokens))

    def read(self, tokens: list[int]) -> Answer:
        answers = [ending.read(own) for ending, own in self._each(tokens)]
        fields = {b.name: answer.text for b, answer in zip(self.blanks, answers, strict=True)}
        columns = [s + i for s, a in zip(self._starts, answers, strict=True) for i in a.columns]
        reason = "length" if any(a.reason == "length" for a in answers) else answers[-1].reason
        return Answer(self._joined([*fields.values()]), columns, reason, fields)

    def partial(self, tokens: list[int]) -> str:
        return self._joined([ending.partial(own) for ending, own in self._each(tokens)])

    def reached(self, tokens: list[int]) -> bool:
        return all(self.mask_id not in own or end.reached(own) for end, own in self._each(tokens))


@dataclass(frozen=True)
class Pieces:
    """The text of each token, worked out only when it is wanted. With no tokenizer, its id."""

    tokens: Sequence[int]
    decode: Decode | None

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
