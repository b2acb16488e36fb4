"""The keys and values of few-shot examples, computed once and shared by placements and queries.

This plays the part of a prefix cache. Attention runs in both directions here, so the examples are
prefilled beside a stand-in for the query, whose own keys and values are then thrown away.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class CacheKey(NamedTuple):
    examples: bytes
    ids: bytes
    stand_in: range


@dataclass(eq=False)
class SharedPrompt:
    """The row that is prefilled. The keys and values of all but its `stand_in` are kept."""

    ids: NDArray[np.int64]
    stand_in: range
    examples: bytes  # the same for all the shared prompts that one request may need
    prefills: int = 0  # how many passes were run for this object; 0 if the cache always had it

    @cached_property
    def key(self) -> CacheKey:
        return CacheKey(self.examples, self.ids.tobytes(), self.stand_in)

    @property
    def tokens(self) -> int:
        """The number of tokens whose keys and values are kept."""
        return len(self.ids) - len(self.stand_in)


class SharedPromptCache:
    """One model's prefilled prompts, each [layers, tokens, 2, heads, size]. It is thread-safe.

    Eviction is always safe. A running row holds a reference to the tensor that it reads, and a
    later row prefills the prompt again.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[CacheKey, Tensor] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self.tokens = 0  # held now
        self.prefilled_tokens = self.hit_tokens = 0  # totals over all the rows that have asked

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedPromptCache, ()  # a copy of a model starts with an empty cache

    def get(self, prompt: SharedPrompt, prefill: Callable[[SharedPrompt], Tensor]) -> Tensor:
        """Return the prompt's keys and values, and call `prefill` for them on a miss."""
        with self._lock:  # held during the prefill, so that threads that ask at once compute once
            if prompt.key in self._held:
                self._held.move_to_end(prompt.key)
                self.hit_tokens += prompt.tokens
            else:
                self._held[prompt.key] = prefill(prompt)
                prompt.prefills += 1
                self.prefilled_tokens += prompt.tokens
                self.tokens += prompt.tokens
            return self._held[prompt.key]

    def trim(self, tokens: int, needed: Collection[SharedPrompt] = ()) -> None:
        """Evict prompts until at most `tokens` will be held once the `needed` ones have joined.

        A prompt with the same examples as a needed one is never evicted. Otherwise a request's own
        prompts would evict each other under a small budget.
        """
        sizes = {prompt.key: prompt.tokens for prompt in needed}
        in_use = {prompt.examples for prompt in needed}
        with self._lock:
            tokens -= sum(size for key, size in sizes.items() if key not in self._held)
            for key in [key for key in self._held if key.examples not in in_use]:
                if self.tokens > tokens or not tokens:
                    self.tokens -= self._held.pop(key).shape[1]
