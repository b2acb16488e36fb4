"""The keys and values of few-shot examples, computed once and shared by placements and queries.

This plays the part of a prefix cache. Attention runs in both directions here, so the examples are
prefilled beside a stand-in for the query, whose own keys and values are then thrown away.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# However few tokens a prompt keeps, its key holds a whole row's ids. So their number has a limit.
MOST_PROMPTS = 256


@dataclass(frozen=True)
class Requester:
    """Who asks for shared prompts. Only requesters with equal salts find each other's prompts."""

    salt: bytes = b""
    request: object = field(default_factory=object)  # tells one request from another


class CacheKey(NamedTuple):
    salt: bytes
    family: bytes
    ids: bytes
    stand_in: range


@dataclass(eq=False)
class SharedPrompt:
    """The row that is prefilled. The keys and values of all but its `stand_in` are kept."""

    ids: NDArray[np.int64]
    stand_in: range
    family: bytes  # the same for the shared prompts of one query, of which there are at most four
    requester: Requester
    prefills: int = 0  # how many passes were run for this object; 0 if the cache always had it
    reused: bool = False  # whether it was last found as another request had prefilled it

    @cached_property
    def key(self) -> CacheKey:
        return CacheKey(self.requester.salt, self.family, self.ids.tobytes(), self.stand_in)

    @property
    def tokens(self) -> int:
        """The number of tokens whose keys and values are kept."""
        return len(self.ids) - len(self.stand_in)


class _Entry(NamedTuple):
    kv: Tensor
    request: object  # for which it was prefilled


class SharedPromptCache:
    """One model's prefilled prompts, each [layers, tokens, 2, heads, size]. It is thread-safe.

    Eviction is always safe. A running row holds a reference to the tensor that it reads, and a
    later row prefills the prompt again.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[CacheKey, _Entry] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self.tokens = 0  # held now
        self.prefilled_tokens = self.hit_tokens = 0  # totals over all the rows that have asked

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedPromptCache, ()  # a copy of a model starts with an empty cache

    def __contains__(self, prompt: SharedPrompt) -> bool:
        return prompt.key in self._held

    def get(self, prompt: SharedPrompt, prefill: Callable[[SharedPrompt], Tensor]) -> Tensor:
        """Return the prompt's keys and values, and call `prefill` for them on a miss."""
        with self._lock:  # held during the prefill, so that threads that ask at once compute once
            if prompt.key in self._held:
                self._held.move_to_end(prompt.key)
                self.hit_tokens += prompt.tokens
            else:
                self._held[prompt.key] = _Entry(prefill(prompt), prompt.requester.request)
                prompt.prefills += 1
                self.prefilled_tokens += prompt.tokens
                self.tokens += prompt.tokens
            kv, request = self._held[prompt.key]
            prompt.reused = request is not prompt.requester.request
            return kv

    def trim(
        self, tokens: int, needed: Sequence[SharedPrompt] = (), being_read: Iterable[Tensor] = ()
    ) -> None:
        """Evict prompts until at most `tokens` will be held once the `needed` ones have joined.

        The family of the first needed prompt stays too, or else a query's own prompts would evict
        each other under a small budget. So do the tensors that running rows are reading, since
        evicting those would free no memory.
        """
        sizes = {prompt.key: prompt.tokens for prompt in needed}
        family = [(prompt.key.salt, prompt.family) for prompt in needed[:1]]
        read = set(map(id, being_read))
        with self._lock:
            joining = [size for key, size in sizes.items() if key not in self._held]
            most_tokens, most_prompts = tokens - sum(joining), MOST_PROMPTS - len(joining)
            for key, (kv, _) in list(self._held.items()):
                if tokens and self.tokens <= most_tokens and len(self._held) <= most_prompts:
                    break
                if not (key in sizes or (key.salt, key.family) in family or id(kv) in read):
                    del self._held[key]
                    self.tokens -= kv.shape[1]
