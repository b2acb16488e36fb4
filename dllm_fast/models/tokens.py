"""A Hugging Face tokenizer, used so that users' text stays text, and so that pieces join up.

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
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|role_end|>", "<|dlm_pad|>")
_TAIL = 8  # tokens that may decide how the text after them is tokenized or spelled


def encode(tokenizer: Any, text: str, *, markup: bool = False) -> Ids:
    """Token ids. Unless `text` is `markup`, a special token's spelling in it is plain text."""
    return tuple(_encoding(tokenizer, text, markup)["input_ids"])


def _encoding(tokenizer: Any, text: str, markup: bool, **options: bool) -> Any:
    check_unicode("the text", text)
    options |= {"add_special_tokens": False, "split_special_tokens": not markup}
    with _LOCK:
        return tokenizer(text, verbose=False, **options)


def encode_parts(tokenizer: Any, parts: Sequence[str], *, markup: bool = False) -> list[Ids]:
    """The ids of the joined text, shared out. A token goes to the part in which it ends."""
    encoding = _encoding(
        tokenizer, "".join(parts), markup, return_offsets_mapping=tokenizer.is_fast
    )
    ids = tuple(encoding["input_ids"])
    if tokenizer.is_fast:
        # A space that the tokenizer adds has no characters, and goes with the first that it has.
        ends = [max(end, 1) for _, end in encoding["offset_mapping"]]
        cuts = [bisect.bisect(ends, edge) for edge in accumulate(map(len, parts[:-1]))]
    else:  # one that is written in Python gives no offsets
        counts = (len(encode(tokenizer, text, markup=markup)) for text in accumulate(parts[:-1]))
        cuts = list(accumulate(counts, max))
    return [ids[start:stop] for start, stop in pairwise([0, *cuts, len(ids)])]


def encode_between(
    tokenizer: Any, before: str, text: str, then: str = "", *, markup: bool = False
) -> Ids | None:
    """The ids that `text` has between two others, or None if a token spans its start."""
    head, own, _ = encode_parts(tokenizer, [before, text, then], markup=markup)
    return own if head == encode(tokenizer, before, markup=markup) else None


def encode_after(
    tokenizer: Any, before: Sequence[int], text: str, *, markup: bool = False, then: str = ""
) -> Ids:
    """The ids that `text` has between the tokens `before` and the text `then`.

    With no tokens before it, it follows an answer that is yet to be written.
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
    """Where one token would span the join, a text has the ids that it has at a line's start."""
    last = list(before[-_TAIL:])
    tail = tokenizer.decode(last, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    # Listing the special tokens takes milliseconds, so that is left for a tail that has some.
    special = special_tokens(tokenizer) if tail != decode(tokenizer, last) else {}

    def following(text: str, markup: bool) -> Ids:
        for start in (tail or "a", "\n"):
            if (own := encode_between(tokenizer, start, text, then, markup=markup)) is not None:
                return own
        return encode(tokenizer, text, markup=markup)

    def ids_of(text: str) -> Ids:
        own = following(text, markup or bool(special))  # then the tail is markup
        return own if markup or special.keys().isdisjoint(own) else following(text, False)

    return [*map(ids_of, texts)]


def unspelled(tokenizer: Any, text: str, ids: Sequence[int]) -> int:
    """How much of the whitespace that ends `text` its `ids` leave for the next token to bring."""
    if not (written := len(text) - len(text.rstrip())):
        return 0
    spelled = decode(tokenizer, ids)
    return max(0, written - (len(spelled) - len(spelled.rstrip())))


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {
        i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special
    }


def decode(tokenizer: Any, ids: Sequence[int], *, shown: Collection[int] = ()) -> str:
    """A special token spells nothing, unless it is `shown`.

    It sets no state and takes no lock, so an engine never waits for somebody's long prompt.
    """
    skip = not shown or not any(token in shown for token in ids)
    if not skip:
        hidden = special_tokens(tokenizer).keys() - shown
        ids = [token for token in ids if token not in hidden]
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def continuing(decode: Decode, before: Sequence[int]) -> Decode:
    """A way to `decode` that gives the text which tokens add to those `before` them."""

    @functools.cache
    def context() -> tuple[list[int], str]:
        for length in range(_TAIL, _TAIL + 4):  # so as not to start within a character's bytes
            if not (head := decode(tail := list(before[-length:]))).startswith("\ufffd"):
                break
        return tail, head

    def added(ids: list[int]) -> str:
        tail, head = context()
        whole = decode([*tail, *ids])
        # One unfinished character makes SentencePiece give up on the whole run of bytes.
        return whole[len(head) :] if whole.startswith(head) else decode(ids)

    return added if before else decode


def end_ids(tokenizer: Any, declared: Sequence[int | None], *, padding: bool) -> tuple[int, ...]:
    """The `declared` ends of a text, then the tokenizer's, then those of a turn."""
    added = tokenizer.get_added_vocab()
    ids = [*declared, tokenizer.eos_token_id, *map(added.get, _END_OF_TURN)]
    ids += [tokenizer.pad_token_id] if padding else []
    return tuple(token for token in dict.fromkeys(ids) if token is not None)


def enclosing_ids(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that the tokenizer puts before and after a text."""
    with _LOCK:
        encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoding["input_ids"], encoding["special_tokens_mask"]
    if 0 not in special:  # a vocabulary with no letters
        return (), ()
    return tuple(ids[: special.index(0)]), tuple(ids[len(ids) - special[::-1].index(0) :])
