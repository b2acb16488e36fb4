"""Tokenizes a few-shot text whole, and cuts the ids into the pieces that a `Prompt` rearranges."""

from collections.abc import Sequence
from typing import Any

from dllm_fast.models.tokens import Ids, encode, encode_after, encode_between, encode_parts
from dllm_fast.prompts.masking import ends_with, shared_end

CONTEXT = 32  # characters on either side that may decide how a text is tokenized


class FewShot:
    """The ids of a `description`, of `examples` that end in their separator, and of a `query`.

    An example or the query may get other tokens when it stands first: SentencePiece puts a space
    before the first item, and a separator's last space joins each later item. If all items start
    alike, as with "Q:", that start moves into `opening` and `joint`, and every placement has the
    ids of its own text. Otherwise the first example is tokenized as the later examples are, unless
    the row with the query last must be `exact`.
    """

    def __init__(
        self, tokenizer: Any, description: str, examples: Sequence[str], query: str, *, exact: bool
    ) -> None:
        texts = [description, *examples, query]
        self._tokenizer = tokenizer
        self._before = texts[-2][-CONTEXT:]
        self._next = examples[0][:CONTEXT] if examples else ""
        # If a token could span two texts, each text is tokenized alone. A separator can also join
        # the indentation after it, which is harmless only if all texts are indented alike.
        indents = {text[: len(text) - len(text.lstrip())] for text in texts[1:]}
        self._apart = not exact and (len(indents) > 1 or any(map(_may_merge, texts, texts[1:])))
        # If the tokenizer joins a space to the next word, a text's last space starts the next text.
        spaced = any(text.endswith(" ") for text in texts[:-1])
        self._moves_spaces = spaced and encode_between(tokenizer, "a ", "the") is None
        self.joint: Ids = ()
        if self._apart:
            self.opening = encode(tokenizer, description)
            items = [*map(self._alone, texts[1:])]
            if not description:
                items[0] = encode(tokenizer, texts[1])
        else:
            self.opening, *items = self._cut(texts)
        if examples:
            # Compare the first example's ids at the start of the text with its ids further in.
            first, inner = items[0], self._between(examples[0], texts[2][:CONTEXT])
            rest = shared_end(first, inner)
            start = inner[: len(inner) - rest]
            if all(ids[: len(start)] == start != ids for ids in (inner, *items[1:])):
                self.opening += first[: len(first) - rest]
                self.joint, items = start, [ids[len(start) :] for ids in (inner, *items[1:])]
            elif not exact:
                items[0] = inner
        *self.examples, self.query = items

    def another(self, example: str) -> Ids:
        """Return the ids of one more example, which follows the others and starts as they do."""
        return self._between(example, self._next)[len(self.joint) :]

    def after(self, text: str) -> Ids:
        """Return the ids of the text that follows the answer, when an example comes next."""
        then = "" if self._apart else self._next
        if then and self._moves_spaces:
            text, then = _move_spaces([text, then])
        return encode_after(self._tokenizer, (), text, then=then)

    def detached(self, example: str, separator: str) -> Ids:
        """Return the last example's ids, with no token that spans its text and its `separator`.

        Many tokenizers have one token for a full stop and the blank line after it. A row that ends
        with this example must drop the separator, and must not lose the full stop.
        """
        ids, ending = self.examples[-1], self.after(separator)
        if ends_with(ids, ending):
            return ids
        return self._between(example.removesuffix(separator), "")[len(self.joint) :] + ending

    def _cut(self, texts: list[str]) -> list[Ids]:
        return encode_parts(self._tokenizer, _move_spaces(texts) if self._moves_spaces else texts)

    def _between(self, text: str, then: str) -> Ids:
        """Return the ids that `text` has in the query's place, when `then` follows it."""
        return self._alone(text) if self._apart else self._cut([self._before, text, then])[1]

    def _alone(self, text: str) -> Ids:
        """Return the ids that `text` has at the start of a line."""
        ids = encode_between(self._tokenizer, "\n", text)
        return encode(self._tokenizer, text) if ids is None else ids


def _may_merge(text: str, then: str) -> bool:
    """Return whether one token might join the start of `then` to more than spaces from `text`."""
    return bool(text) and (not text[-1].isspace() or then.startswith(("\n", "\r")))


def _move_spaces(texts: list[str]) -> list[str]:
    """Move each text's last space to the next text, whether or not a token there takes it."""
    spaces = [" " if text.endswith(" ") else "" for text in texts[:-1]]
    each = zip(["", *spaces], texts, [*spaces, ""], strict=True)
    return [taken + text.removesuffix(given) for taken, text, given in each]
