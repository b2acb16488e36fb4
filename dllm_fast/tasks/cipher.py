"""A substitution cipher, a task with a hidden rule: only the examples give its key away."""

import dataclasses
import functools
import string
from typing import Self

from dllm_fast.tasks.task import Custom, Generated, choice, permutation

LETTERS = 14
_WORD_LENGTH = 8


def draw_key(seed: str, letters: int = LETTERS) -> dict[str, str]:
    """Return a cipher's key: a random permutation of the alphabet's first `letters` letters."""
    alphabet = string.ascii_uppercase
    return {alphabet[i]: alphabet[j] for i, j in enumerate(permutation(letters, seed))}


def word(key: dict[str, str], seed: str) -> tuple[str, str]:
    """Return a word of random letters, both plain and enciphered."""
    plain = "".join(choice(list(key), f"{seed}/{i}") for i in range(_WORD_LENGTH))
    return plain, "".join(key[letter] for letter in plain)


class Cipher(Custom):
    def seeded(self, seed: int) -> Self:
        """Return the task with this seed's key, which the examples and the queries share."""
        attempt = functools.partial(word, draw_key(f"cipher-key/{seed}"))
        return dataclasses.replace(
            self,
            test=Generated("cipher-generator", "test", 500, attempt),
            train=Generated("cipher-generator", "train", 100, attempt),
        )


CIPHER = Cipher(
    name="cipher",
    template="Plain:\n{input}\nCipher:\n{output}",
    instruction="Replace each letter as the examples do.",
    stop=("\n\n",),
    gen_length=12,
).seeded(0)
