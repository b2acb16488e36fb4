"""Seeded draws that are the same on every machine and Python version.

`random` and numpy reserve the right to change their algorithms, which would change the rows that a
stored run is resumed on. A hash can't change.
"""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def choice(items: Sequence[T], seed: str) -> T:
    """One of `items`."""
    return items[_hash(seed) % len(items)]


def permutation(n: int, seed: str) -> list[int]:
    """The numbers below `n`, shuffled."""
    return sorted(range(n), key=lambda index: _hash(f"{seed}/{index}"))


def _hash(seed: str) -> int:
    return int.from_bytes(hashlib.sha256(seed.encode()).digest(), "big")
