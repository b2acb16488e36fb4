"""What a layer calls to attend, whichever device it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dllm_fast.models.forward.arena import Arena
from dllm_fast.models.forward.flat import Flat, Stripe
from dllm_fast.ops.cpu_layers import Segment

Ropes = Callable[[Tensor], Sequence[Tensor]]  # positions [N] to each layer's RoPE, [N, 2, size]
_FRESH, _CACHED = 0, 1  # the sources that come before the primed sets


class Attention(ABC):
    """The attention of one pass. Each layer calls it once, with its queries, keys and values."""

    def __init__(self, flat: Flat, arena: Arena | None) -> None:
        self._arena = arena
        if arena is not None:
            self._targets = arena.by_layer(flat.tokens[2]).unbind()

    def __call__(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None = None
    ) -> Tensor:
        """Store the keys and values in the arena if there is one, and attend.

        Args:
            layer: The layer's number.
            q: The queries, [N, heads, size].
            kv: The keys and values of the tokens that this pass computes, [N, 2, kv_heads, size].
            wanted_only: Whether `q` has only the wanted tokens. A sliding layer needs them all.
            reach: In a sliding layer, how many positions a token sees to either side.

        Returns:
            The heads' results side by side, [N, heads * size].
        """
        if self._arena is not None:
            self._arena.write(self._targets[layer], kv)
        return self._attend(layer, q, kv, wanted_only, reach).flatten(1)

    @abstractmethod
    def _attend(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None
    ) -> Tensor: ...


class SegmentedAttention(Attention):
    """Attention for rows whose keys may lie in several places.

    A row that shares its examples has three segments: the primed set up to the row's window, the
    row's own keys, and the rest of the set. Any other row has one segment.
    """

    def __init__(self, flat: Flat, arena: Arena | None, ropes: Ropes) -> None:
        super().__init__(flat, arena)
        self._stripes, self._device, self._ropes = flat.stripes, flat.tokens.device, ropes
        shared = (stripe.shared.kept for stripe in flat.stripes if stripe.shared)
        self._sets = list(dict.fromkeys(shared))  # a tensor's hash is its identity
        self._set_numbers = {id(kept): _CACHED + 1 + i for i, kept in enumerate(self._sets)}

    def _sources(self, layer: int, kv: Tensor) -> list[Tensor]:
        """Return the tensors that this layer's segments lie in, [tokens, 2, kv_heads, size]."""
        cached = kv if self._arena is None else self._arena.kept[layer * self._arena.capacity :]
        return [kv, cached, *(kept[layer] for kept in self._sets)]

    def _segments(self, stripe: Stripe, row: int = 0) -> list[Segment]:
        """Return the segments of one of the stripe's rows, in the order of their positions."""
        leased = self._arena is not None and stripe.first_key >= self._arena.spare
        source, first = _CACHED if leased else _FRESH, stripe.first_key + row * stripe.keys
        if stripe.shared is None:
            return [Segment(source, first, range(stripe.keys))]
        kept, window, own = stripe.shared
        primed = self._set_numbers[id(kept)]
        segments = (
            Segment(primed, 0, range(own.start)),
            Segment(source, first + own.start, own),
            Segment(primed, window.start, range(window.stop, stripe.keys), shift=len(window)),
        )
        return [segment for segment in segments if segment.positions]

    def _rotations(self, distances: Sequence[int]) -> Sequence[Tensor]:
        """Return each layer's RoPE through these distances."""
        return self._ropes(torch.tensor(distances, device=self._device))
