"""What a layer calls to attend, whichever device it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import AttentionGroup, PackedBatch
from dllm_fast.ops.cpu_layers import Segment

Ropes = Callable[[Tensor], Sequence[Tensor]]  # positions [N] to each layer's RoPE, [N, 2, size]
_FRESH, _CACHED = 0, 1  # the sources that come before the shared prompts


class Attention(ABC):
    """The attention of one pass. Each layer calls it once, with its queries, keys and values."""

    def __init__(self, batch: PackedBatch, kv_cache: KVCache | None) -> None:
        self._kv_cache = kv_cache
        if kv_cache is not None:
            self._targets = kv_cache.by_layer(batch.tokens[2]).unbind()

    def __call__(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None = None
    ) -> Tensor:
        """Store the keys and values in the KV cache if there is one, and attend.

        Args:
            layer: The layer's number.
            q: The queries, [N, heads, size].
            kv: The keys and values of the tokens that this pass computes, [N, 2, kv_heads, size].
            wanted_only: Whether `q` has only the wanted tokens. A sliding layer needs them all.
            reach: In a sliding layer, how many positions a token sees to either side.

        Returns:
            The heads' results side by side, [N, heads * size].
        """
        if self._kv_cache is not None:
            self._kv_cache.write(self._targets[layer], kv)
        return self._attend(layer, q, kv, wanted_only, reach).flatten(1)

    @abstractmethod
    def _attend(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None
    ) -> Tensor: ...


class SegmentedAttention(Attention):
    """Attention for rows whose keys may lie in several places.

    A row that shares its examples has three segments: the shared prompt up to the row's window,
    the row's own keys, and the rest of the shared prompt. Any other row has one segment.
    """

    def __init__(self, batch: PackedBatch, kv_cache: KVCache | None, ropes: Ropes) -> None:
        super().__init__(batch, kv_cache)
        self._groups, self._device, self._ropes = batch.attention_groups, batch.tokens.device, ropes
        shared = (group.shared_keys.kv for group in self._groups if group.shared_keys)
        self._shared = list(dict.fromkeys(shared))  # a tensor's hash is its identity
        self._source_of = {id(kv): _CACHED + 1 + i for i, kv in enumerate(self._shared)}

    def _sources(self, layer: int, kv: Tensor) -> list[Tensor]:
        """Return the tensors that this layer's segments lie in, [tokens, 2, kv_heads, size]."""
        cache = self._kv_cache
        cached = kv if cache is None else cache.tensor[layer * cache.capacity :]
        return [kv, cached, *(shared[layer] for shared in self._shared)]

    def _segments(self, group: AttentionGroup, row: int = 0) -> list[Segment]:
        """Return the segments of one of the group's rows, in the order of their positions."""
        has_slots = self._kv_cache is not None and group.first_key >= self._kv_cache.scratch
        source = _CACHED if has_slots else _FRESH
        first = group.first_key + row * group.keys
        if group.shared_keys is None:
            return [Segment(source, first, range(group.keys))]
        shared_kv, window, own = group.shared_keys
        shared = self._source_of[id(shared_kv)]
        segments = (
            Segment(shared, 0, range(own.start)),
            Segment(source, first + own.start, own),
            Segment(shared, window.start, range(window.stop, group.keys), shift=len(window)),
        )
        return [segment for segment in segments if segment.positions]

    def _rotations(self, distances: Sequence[int]) -> Sequence[Tensor]:
        """Return each layer's RoPE through these distances."""
        return self._ropes(torch.tensor(distances, device=self._device))
