"""The KV cache: one tensor that holds the keys and values of every cached row.

A slot holds one token's key and value. A row gets a contiguous range of slots, so the number of its
first slot identifies the whole range.
"""

import bisect
from typing import Self

import torch
from torch import Tensor

from dllm_fast.checks import is_out_of_memory
from dllm_fast.models.forward.cuda_graphs import CAPTURE_SIZES, CudaGraphRunner
from dllm_fast.models.forward.shape import Shape


class SlotAllocator:
    """A first-fit allocator of contiguous ranges between `start` and `stop`."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop = start, stop
        self.allocated: list[tuple[int, int]] = []  # each range's start and stop, in order

    def allocate(self, size: int) -> int | None:
        """Return the start of a new range, or None if no gap is large enough."""
        gap_start = self._start
        for i, (start, stop) in enumerate([*self.allocated, (self._stop, self._stop)]):
            if start - gap_start >= size:
                self.allocated.insert(i, (gap_start, gap_start + size))
                return gap_start
            gap_start = stop
        return None

    def free(self, start: int) -> None:
        del self.allocated[bisect.bisect_left(self.allocated, (start,))]


def empty_keys(shape: Shape, like: Tensor, layers: int, tokens: int) -> Tensor:
    """Allocate room for rotated keys and their values, [layers, tokens, 2, heads, size]."""
    with torch.inference_mode(False):
        if not like.is_cpu:
            return like.new_empty(layers, tokens, 2, shape.kv_heads, shape.head_size)
        # A CPU stores them head by head. Otherwise a head's keys would all fall in a few sets of
        # the processor's cache.
        by_head = like.new_empty(layers, 2, shape.kv_heads, tokens, shape.head_size)
        return by_head.permute(0, 3, 1, 2, 4)


class KVCache:
    """The slots of all layers: first `scratch` slots, and then `capacity` slots for each layer.

    A row whose first slot is s keeps layer l's keys and values from slot s + l * capacity on. Exact
    rows and padding keep nothing between layers, so each layer overwrites their scratch slots.
    """

    def __init__(self, shape: Shape, capacity: int, like: Tensor, graphed: bool) -> None:
        self.capacity = capacity
        self.scratch = max(capacity // 4 + 1, CAPTURE_SIZES[-1] if graphed else 0)
        self.slots = SlotAllocator(self.scratch, self.scratch + capacity)
        self.graph_runner: CudaGraphRunner | None = None
        with torch.inference_mode(False):
            self._offsets = torch.arange(shape.layers, device=like.device)[:, None] * capacity
            self.tensor = empty_keys(shape, like, 1, self.scratch + shape.layers * capacity)[0]
        self.released_address: int | None = None  # set once `release_memory` has been called

    def allocate(self, rows: int, length: int) -> list[int] | None:
        """Return the first slot of each of `rows` new rows, or None if they don't all fit."""
        attempts = (self.slots.allocate(length) for _ in range(rows))
        first_slots = [slot for slot in attempts if slot is not None]
        if len(first_slots) == rows:
            return first_slots
        for slot in first_slots:
            self.slots.free(slot)
        return None

    def row(self, first_slot: int, length: int) -> Tensor:
        """Return a view of one row's keys and values, [layers, length, 2, heads, size]."""
        layers = self.tensor[self.scratch :].unflatten(0, (len(self._offsets), self.capacity))
        return layers.narrow(1, first_slot - self.scratch, length)

    def write(self, slots: Tensor, kv: Tensor) -> None:
        """Copy `kv`, [N, 2, heads, size], into `slots`, [N].

        torch looks up a slot for each element, so the elements are made as wide as they can be.
        """
        word = torch.int32 if kv.shape[-1] * kv.itemsize % 8 else torch.int64
        self.tensor.view(word).index_copy_(0, slots, kv.view(word))

    def by_layer(self, slots: Tensor) -> Tensor:
        """Turn slots of the first layer, [n], into those of every layer, [layers, n]."""
        return torch.addcmul(slots, self._offsets, slots >= self.scratch)

    def release_memory(self) -> None:
        """Return the tensor's memory to torch's allocator, and keep the CUDA graphs."""
        self.released_address = _address(self.tensor)
        self.tensor.untyped_storage().resize_(0)

    def reacquired(self) -> Self | None:
        """Return this cache with its memory back, or None if its CUDA graphs can't be reused.

        The graphs hold the tensor's address. The allocator hands out the same address again, unless
        something else has taken that memory meanwhile.
        """
        if self.released_address is None:
            return self
        try:
            self.tensor.untyped_storage().resize_(self.tensor.nbytes)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        return self if _address(self.tensor) == self.released_address else None


def _address(x: Tensor) -> int:
    return x.data_ptr() if x.is_cuda else 0  # only a CUDA graph depends on an address
