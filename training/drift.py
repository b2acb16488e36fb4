"""The constructed model's data: a cipher whose key drifts, so that only neighbours can be trusted.

Between two examples, the letters of the first keep their meaning and all others are shuffled. So
an example's neighbours tell the truth about each letter that they hold, and no other example says
anything. A model trained on that knows a query's letters from some placements and not from others,
even when every example has one key.
"""

import random
from pathlib import Path

from dllm_fast import Model
from dllm_fast.tasks import cipher
from dllm_fast.tasks.task import permutation
from training.documents import Batch, Pair, document, masked_batch

CHECKPOINT = Path(__file__).with_name("constructed")
SHOTS = 4
LETTERS, QUERY_LETTERS = 14, 3  # in the test's keys, and the most in one of its queries

_LETTERS = range(10, 17)
_KINDS = (2, 3, 4, 16, 16, 16, 16)  # the most letters that one word draws from
_EXAMPLES = range(3, 7)


def _word(key: dict[str, str], kinds: int, seed: str) -> Pair:
    letters = list(key)
    return cipher.word(
        {letters[i]: key[letters[i]] for i in permutation(len(key), seed)[:kinds]}, seed
    )


def drifting(size: int, letters: int, rng: random.Random) -> list[Pair]:
    """Examples in a row, each with a key that has drifted from the one before."""
    key, pairs = cipher.draw_key(f"drift/{rng.getrandbits(64)}", letters), []
    for _ in range(size):
        pairs.append(_word(key, rng.choice(_KINDS), f"drift/{rng.getrandbits(64)}"))
        unused = [letter for letter in key if letter not in pairs[-1][0]]
        key |= zip(unused, rng.sample([key[letter] for letter in unused], len(unused)), strict=True)
    return pairs


def batch(model: Model, documents: int, rng: random.Random) -> Batch:
    """Every second or third example is open, so an open one always has whole neighbours."""
    size, stride = rng.choice(_EXAMPLES), rng.choice((2, 2, 3))
    first = rng.randrange(stride)
    opened = [i % stride == first for i in range(size)]
    drawn = (drifting(size, rng.choice(_LETTERS), rng) for _ in range(documents))
    return masked_batch(
        model, (document(model, cipher.CIPHER, pairs, opened, chat=False) for pairs in drawn), rng
    )


def example_set(
    seed: str, queries: int, letters: int = LETTERS, query_letters: int = QUERY_LETTERS
) -> tuple[list[Pair], list[Pair]]:
    """Examples and queries under one key, so a right answer is right at any placement.

    A query has few letters, so that its best placement is its own and not the example set's.
    """
    key = cipher.draw_key(seed, letters)
    examples = [cipher.word(key, f"{seed}/example/{n}") for n in range(SHOTS)]
    return examples, [_word(key, query_letters, f"{seed}/query/{n}") for n in range(queries)]
