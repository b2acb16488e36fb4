"""Each placement's own seed. The step op makes its draws from that, the step and the position."""

import hashlib
import secrets
from collections.abc import Sequence


def row_seed(seed: int | None, row: Sequence[int]) -> int:
    """An int64 that depends on nothing but `seed` and the row's tokens; without one, a new one."""
    key = repr([secrets.randbits(64) if seed is None else int(seed), *map(int, row)])
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
