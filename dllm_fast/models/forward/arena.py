"""The keys and values of every cached row, in one tensor."""

import bisect
from typing import Self

import torch
from torch import Tensor

from dllm_fast.checks import is_out_of_memory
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
        self.vacated_at: int | None = None  # its address, if it has ever given its memory back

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

    def write(self, places: Tensor, kv: Tensor) -> None:
        """Copy [N, 2, heads, size] to `places` [N].

        torch looks up a place for each element, so the elements are made as wide as they can be.
        """
        word = torch.int32 if kv.shape[-1] * kv.itemsize % 8 else torch.int64
        self.kept.view(word).index_copy_(0, places, kv.view(word))

    def vacate(self) -> None:
        """Give its memory back to torch's allocator, for anybody, and keep its graphs."""
        self.vacated_at = _address(self.kept)
        self.kept.untyped_storage().resize_(0)

    def moved_in(self) -> Self | None:
        """Itself, with its memory. None unless that is the very memory that its graphs know.

        The allocator gives the same again, if nothing else has taken it meanwhile.
        """
        if self.vacated_at is None:
            return self
        try:
            self.kept.untyped_storage().resize_(self.kept.nbytes)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        return self if _address(self.kept) == self.vacated_at else None

    def by_layer(self, places: Tensor) -> Tensor:
        """Where `places` [n] of the first layer lie in each, [layers, n]."""
        return torch.addcmul(places, self._offsets, places >= self.spare)


def _address(x: Tensor) -> int:
    return x.data_ptr() if x.is_cuda else 0  # nothing else holds on to one
