"""The keys and values of every cached row, in one tensor."""

import bisect

import torch
from torch import Tensor

from dllm_fast.models.forward.graphs import RUNGS, Ladder
from dllm_fast.models.forward.shape import Shape


class Ranges:
    """Leases of contiguous ranges within `start` to `stop`. The lowest that fits goes first."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop = start, stop
        self.leased: list[tuple[int, int]] = []  # each start and stop, in order

    def take(self, size: int) -> int | None:
        start = self._start
        for i, (taken, stop) in enumerate([*self.leased, (self._stop, self._stop)]):
            if taken - start >= size:
                self.leased.insert(i, (start, start + size))
                return start
            start = stop
        return None

    def give_back(self, start: int) -> None:
        del self.leased[bisect.bisect_left(self.leased, (start,))]


def empty_keys(shape: Shape, like: Tensor, layers: int, tokens: int) -> Tensor:
    """Room for rotated keys and their values, [layers, tokens, 2, heads, size]."""
    with torch.inference_mode(False):
        if not like.is_cpu:
            return like.new_empty(layers, tokens, 2, shape.kv_heads, shape.head_size)
        # Head by head, or a head's keys would all fall in a few cache sets.
        by_head = like.new_empty(layers, 2, shape.kv_heads, tokens, shape.head_size)
        return by_head.permute(0, 3, 1, 2, 4)


class Arena:
    """A spare range, then `capacity` tokens for each layer.

    A row that leases the range at s keeps layer l's keys and values at s + l * capacity. Exact rows
    and padding keep nothing: every layer writes theirs to the spare range, over the layer before's.
    """

    def __init__(self, shape: Shape, capacity: int, like: Tensor, graphed: bool) -> None:
        self.capacity = capacity
        self.spare = max(capacity // 4 + 1, RUNGS[-1] * graphed)
        self.ranges = Ranges(self.spare, self.spare + capacity)
        self.ladder: Ladder | None = None
        with torch.inference_mode(False):
            self._offsets = torch.arange(shape.layers, device=like.device)[:, None] * capacity
            self.kept = empty_keys(shape, like, 1, self.spare + shape.layers * capacity)[0]

    def lease(self, rows: int, length: int) -> list[int] | None:
        """The start of a range for each row, or None if they don't all fit."""
        taken = [start for _ in range(rows) if (start := self.ranges.take(length)) is not None]
        if len(taken) == rows:
            return taken
        for start in taken:
            self.ranges.give_back(start)
        return None

    def row(self, lease: int, length: int) -> Tensor:
        """A view of what a lease holds, [layers, length, 2, heads, size]."""
        layers = self.kept[self.spare :].unflatten(0, (len(self._offsets), self.capacity))
        return layers.narrow(1, lease - self.spare, length)

    def by_layer(self, places: Tensor) -> Tensor:
        """Where `places` [n] of the first layer lie in each, [layers, n]."""
        return torch.addcmul(places, self._offsets, places >= self.spare)


def has_flash(like: Tensor, head_size: int) -> bool:
    """Whether FlashAttention takes heads of this size, with the type and device of `like`."""
    return (
        like.is_cuda
        and not torch.version.hip  # ROCm's refuses `seqused_k`
        and like.itemsize == 2
        and head_size % 8 == 0
        and head_size <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(like.device)[0] >= 8
    )
