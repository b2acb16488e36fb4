"""A few-shot text, tokenized whole and then cut into the pieces that a `Prompt` rearranges."""

from collections.abc import Sequence
from typing import Any

from dllm_fast.models.tokens import Ids, encode, encode_after, encode_between, encode_parts
from dllm_fast.prompts.masking import shared_start

CONTEXT = 32  # characters on either side that may decide how a text is tokenized


class FewShot:
    """The ids of a `description`, of `examples` that end in their separator, and of a `query`.

    Whatever stands first may be tokenized otherwise: SentencePiece puts a space before it, and a
    separator's last space joins every other item. Where all items start alike, as with "Q:", that
    start moves into `opening` and `joint`, and every placement has its own text's ids. Where they
    don't, the first example is tokenized as the others are, unless the last row must be `exact`.
    """

    def __init__(
        self, tokenizer: Any, description: str, examples: Sequence[str], query: str, *, exact: bool
    ) -> None:
        texts = [description, *examples, query]
        self._tokenizer, self._before = tokenizer, texts[-2][-CONTEXT:]
        self._next = examples[0][:CONTEXT] if examples else ""
        self._apart = not exact and any(map(_may_merge, texts, texts[1:]))
        self._hands_on = any(x.endswith(" ") for x in texts[:-1]) and _joins_spaces(tokenizer)
        self.joint: Ids = ()
        if self._apart:
            self.opening = encode(tokenizer, description)
            items = [*map(self._alone, texts[1:])]
            if not description:
                items[0] = encode(tokenizer, texts[1])
        else:
            self.opening, *items = self._cut(texts)
        if examples:
            first, inner = items[0], self._between(examples[0], texts[2][:CONTEXT])
            rest = shared_start(first[::-1], inner[::-1])
            start = inner[: len(inner) - rest]
            if all(ids[: len(start)] == start != ids for ids in (inner, *items[1:])):
                self.opening += first[: len(first) - rest]
                self.joint, items = start, [ids[len(start) :] for ids in (inner, *items[1:])]
            elif not exact:
                items[0] = inner
        *self.examples, self.query = items

    def another(self, example: str) -> Ids:
        """The ids of one more example, which starts as these do. It follows them."""
        return self._between(example, self._next)[len(self.joint) :]

    def after(self, text: str) -> Ids:
        """The ids of what follows the answer, with an example next."""
        then = "" if self._apart else self._next
        if then and self._hands_on:
            text, then = _handed_on([text, then])
        return encode_after(self._tokenizer, (), text, then=then)

    def _cut(self, texts: list[str]) -> list[Ids]:
        return encode_parts(self._tokenizer, _handed_on(texts) if self._hands_on else texts)

    def _between(self, text: str, then: str) -> Ids:
        if self._apart:
            return self._alone(text)
        _, ids, _ = self._cut([self._before, text, then])
        return ids

    def _alone(self, text: str) -> Ids:
        """As at the start of a line."""
        ids = encode_between(self._tokenizer, "\n", text)
        return encode(self._tokenizer, text) if ids is None else ids


def _may_merge(text: str, then: str) -> bool:
    """Whether a token might take more than whitespace from `text`, and move with `then`."""
    return bool(text) and (not text[-1].isspace() or then.startswith(("\n", "\r")))


def _joins_spaces(tokenizer: Any) -> bool:
    return encode_between(tokenizer, "a ", "the") is None


def _handed_on(texts: list[str]) -> list[str]:
    """Each one's last space starts the next, whether or not that one's first token takes it."""
    spaces = [" " * text.endswith(" ") for text in texts[:-1]]
    each = zip(["", *spaces], texts, [*spaces, ""], strict=True)
    return [taken + text.removesuffix(given) for taken, text, given in each]
