"""Encodes and decodes the pieces of a prompt with a Hugging Face tokenizer.

Users' text never becomes a special token, and each piece gets the tokens that it has in the whole.
A piece's tokens depend on its neighbours. SentencePiece opens any text with a space and drops that
space again on decoding. GPT-2 makes a blank line one token at the end of a text, and two within it.
"""

import bisect
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

from dllm_fast.checks import check_unicode

Ids = tuple[int, ...]
Decode = Callable[[list[int]], str]

# A fast tokenizer keeps `split_special_tokens` as state, so two threads would race on it.
_LOCK = threading.Lock()
END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|role_end|>", "<|dlm_pad|>")
_TAIL = 8  # tokens that may decide how the text after them is tokenized or spelled


def encode(tokenizer: Any, text: str, *, markup: bool = False) -> Ids:
    """Return the token ids of `text`. A special token's spelling is plain text unless `markup`."""
    return tuple(_encoding(tokenizer, text, markup)["input_ids"])


def _encoding(tokenizer: Any, text: str, markup: bool, **options: bool) -> Any:
    check_unicode("the text", text)
    options |= {"add_special_tokens": False, "split_special_tokens": not markup}
    with _LOCK:
        return tokenizer(text, verbose=False, **options)


def encode_parts(tokenizer: Any, parts: Sequence[str], *, markup: bool = False) -> list[Ids]:
    """Encode the joined parts, and return each part's ids.

    A token that spans two parts belongs to the part in which it ends.
    """
    encoding = _encoding(
        tokenizer, "".join(parts), markup, return_offsets_mapping=tokenizer.is_fast
    )
    ids = tuple(encoding["input_ids"])
    if tokenizer.is_fast:
        # A space that the tokenizer adds has no characters, and goes with the first character.
        ends = [max(end, 1) for _, end in encoding["offset_mapping"]]
        cuts = [bisect.bisect(ends, edge) for edge in accumulate(map(len, parts[:-1]))]
    else:  # a tokenizer that is written in Python gives no offsets
        counts = (len(encode(tokenizer, text, markup=markup)) for text in accumulate(parts[:-1]))
        cuts = list(accumulate(counts, max))
    return [ids[start:stop] for start, stop in pairwise([0, *cuts, len(ids)])]


def encode_between(
    tokenizer: Any, before: str, text: str, then: str = "", *, markup: bool = False
) -> Ids | None:
    """Return the ids of `text` between `before` and `then`, or None if a token spans its start."""
    head, own, _ = encode_parts(tokenizer, [before, text, then], markup=markup)
    return own if head == encode(tokenizer, before, markup=markup) else None


def encode_after(
    tokenizer: Any, before: Sequence[int], text: str, *, markup: bool = False, then: str = ""
) -> Ids:
    """Return the ids that `text` has between the tokens `before` and the text `then`.

    If `before` is empty, the text is encoded as if it followed an answer that is yet to be written.
    """
    return encode_each_after(tokenizer, before, [text], markup=markup, then=then)[0]


def encode_each_after(
    tokenizer: Any,
    before: Sequence[int],
    texts: Sequence[str],
    *,
    markup: bool = False,
    then: str = "",
) -> list[Ids]:
    """Return what `encode_after` gives for each of `texts`, decoding `before` only once.

    Where one token would span the join, a text gets the ids that it has at the start of a line.
    """
    last = list(before[-_TAIL:])
    tail = tokenizer.decode(last, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    # Listing the special tokens takes milliseconds, so that is left for a tail that has some.
    special = special_tokens(tokenizer) if tail != decode(tokenizer, last) else {}

    def following(text: str, markup: bool) -> Ids:
        for start in (tail or "a", "\n"):
            own = encode_between(tokenizer, start, text, then, markup=markup)
            if own is not None:
                return own
        return encode(tokenizer, text, markup=markup)

    def ids_of(text: str) -> Ids:
        # A tail with special tokens must be encoded as markup. If that turns some of the user's
        # text into a special token too, the text is encoded again as plain text.
        own = following(text, markup or bool(special))
        return own if markup or special.keys().isdisjoint(own) else following(text, False)

    return [*map(ids_of, texts)]


def unspelled(tokenizer: Any, text: str, ids: Sequence[int]) -> int:
    """Return how many of the whitespace characters that end `text` are missing from its `ids`.

    The next token is expected to bring that whitespace.
    """
    written = len(text) - len(text.rstrip())
    if not written:
        return 0
    spelled = decode(tokenizer, ids)
    return max(0, written - (len(spelled) - len(spelled.rstrip())))


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {
        i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special
    }


def decode(tokenizer: Any, ids: Sequence[int], *, shown: Collection[int] = ()) -> str:
    """Return the text of `ids`, leaving out every special token that is not in `shown`.

    Decoding sets no state and takes no lock, so an engine never waits while another thread encodes
    a long prompt.
    """
    skip = not shown or not any(token in shown for token in ids)
    if not skip:
        hidden = special_tokens(tokenizer).keys() - shown
        ids = [token for token in ids if token not in hidden]
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def continuing(decode: Decode, before: Sequence[int]) -> Decode:
    """Return a function like `decode` that gives the text which ids add to the tokens `before`."""

    @functools.cache
    def context() -> tuple[list[int], str]:
        for length in range(_TAIL, _TAIL + 4):  # so as not to start within a character's bytes
            tail = list(before[-length:])
            head = decode(tail)
            if not head.startswith("\ufffd"):
                break
        return tail, head

    def added(ids: list[int]) -> str:
        tail, head = context()
        whole = decode([*tail, *ids])
        # One unfinished character makes SentencePiece give up on the whole run of bytes.
        return whole[len(head) :] if whole.startswith(head) else decode(ids)

    return added if before else decode


def end_ids(tokenizer: Any, declared: Sequence[int | None], *, padding: bool) -> tuple[int, ...]:
    """Return the ids that end an answer: the `declared` ids, the EOS, then end-of-turn tokens.

    With `padding`, the padding token comes last.
    """
    added = tokenizer.get_added_vocab()
    ids = [*declared, tokenizer.eos_token_id, *map(added.get, END_OF_TURN)]
    ids += [tokenizer.pad_token_id] if padding else []
    return tuple(token for token in dict.fromkeys(ids) if token is not None)


def enclosing_ids(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the tokens that the tokenizer puts before a text, and those that it puts after."""
    with _LOCK:
        encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoding["input_ids"], encoding["special_tokens_mask"]
    if 0 not in special:  # a vocabulary with no letters
        return (), ()
    return tuple(ids[: special.index(0)]), tuple(ids[len(ids) - special[::-1].index(0) :])
