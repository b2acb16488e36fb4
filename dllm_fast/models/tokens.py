"""A Hugging Face tokenizer, used so that users' text stays text."""

import threading
from collections.abc import Sequence
from typing import Any

from dllm_fast.checks import check_unicode

# A fast tokenizer keeps `split_special_tokens` as state, so two threads would race on it.
_LOCK = threading.Lock()
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|role_end|>", "<|dlm_pad|>")


def encode(tokenizer: Any, text: str, *, markup: bool = False) -> tuple[int, ...]:
    """Token ids. Unless `text` is `markup`, a special token's spelling in it is plain text."""
    check_unicode("the text", text)
    with _LOCK:
        options = {"add_special_tokens": False, "split_special_tokens": not markup}
        return tuple(tokenizer(text, verbose=False, **options)["input_ids"])


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """It sets no state and takes no lock, so an engine never waits for somebody's long prompt."""
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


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
