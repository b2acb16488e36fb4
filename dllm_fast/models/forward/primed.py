"""The keys and values of examples that were computed once, kept by their token ids."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Key(NamedTuple):
    examples: bytes
    ids: bytes
    stand_in: range


@dataclass(eq=False)
class Primer:
    """The row whose one whole pass primes a set: all of it but the `stand_in` is kept."""

    ids: NDArray[np.int64]
    stand_in: range
    examples: bytes  # the same for all the sets that one request may need
    passes: int = 0  # that were run on its account; none if the set was always found

    @cached_property
    def key(self) -> Key:
        return Key(self.examples, self.ids.tobytes(), self.stand_in)

    @property
    def tokens(self) -> int:
        """Of the set."""
        return len(self.ids) - len(self.stand_in)


class PrimedSets:
    """One model's, for any number of threads. Each is [layers, tokens, 2, heads, size].

    Dropping one is always safe: a pass holds the sets that it reads, and a later one primes anew.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[Key, Tensor] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self.tokens = 0  # held now
        self.primed = self.found = 0  # tokens, over all the rows that have asked

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PrimedSets, ()  # a copy of a model primes anew

    def get(self, primer: Primer, prime: Callable[[Primer], Tensor]) -> Tensor:
        with self._lock:  # held while priming, so that those who ask at once prime once
            if primer.key in self._held:
                self._held.move_to_end(primer.key)
                self.found += primer.tokens
            else:
                self._held[primer.key] = prime(primer)
                primer.passes += 1
                self.primed += primer.tokens
                self.tokens += primer.tokens
            return self._held[primer.key]

    def trim(self, tokens: int, needed: Collection[Primer] = ()) -> None:
        """Drop sets until at most `tokens` are held once the `needed` ones are.

        Their examples keep every set, or a request's own would evict each other in a small budget.
        """
        sizes = {primer.key: primer.tokens for primer in needed}
        kept = {primer.examples for primer in needed}
        with self._lock:
            tokens -= sum(size for key, size in sizes.items() if key not in self._held)
            for key in [key for key in self._held if key.examples not in kept]:
                if self.tokens > tokens or not tokens:
                    self.tokens -= self._held.pop(key).shape[1]
