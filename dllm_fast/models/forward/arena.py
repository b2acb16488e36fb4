"""The keys and values of every cached row, in one tensor, and attention over ranges of it."""

import bisect

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.forward.flat import Flat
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
        tokens, heads, size = self.spare + shape.layers * capacity, shape.kv_heads, shape.head_size
        with torch.inference_mode(False):
            self._offsets = torch.arange(shape.layers, device=like.device)[:, None] * capacity
            self.kept = like.new_empty(tokens, 2, heads, size)  # keys are rotated
            if like.is_cpu:  # head by head, or a head's keys would all fall in a few cache sets
                self.kept = self.kept.view(2, heads, tokens, size).permute(2, 0, 1, 3)

    def lease(self, rows: int, length: int) -> list[int] | None:
        """The start of a range for each row, or None if they don't all fit."""
        taken = [start for _ in range(rows) if (start := self.ranges.take(length)) is not None]
        if len(taken) == rows:
            return taken
        for start in taken:
            self.ranges.give_back(start)
        return None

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


class Attention:
    """For one pass: a layer's one scatter into the arena, if there is one, and its attention."""

    def __init__(self, flat: Flat, arena: Arena | None, flash: bool) -> None:
        self._stripes, self._arena, self._flash = flat.stripes, arena, flash
        if arena is not None:
            self._targets = arena.by_layer(flat.tokens[2]).unbind()
        if flash:
            *self._first_queries, first_keys, counts = flat.rows.int()
            self._key_counts = counts[:-1]
            self._first_keys = (
                first_keys if arena is None else arena.by_layer(flat.rows[2]).int().unbind()
            )
            # A most of 1 would pick the path for decoders, which reads no ranges.
            self._most_queries = max(2, *(max(s.queries, s.wanted) for s in flat.stripes))
            self._most_keys = max(stripe.keys for stripe in flat.stripes)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, wanted_only: bool) -> Tensor:
        """[N, heads, size] each, to [N, heads * size]; `q` may have the wanted tokens alone."""
        if (arena := self._arena) is not None:
            arena.kept.index_copy_(0, self._targets[layer], torch.stack((k, v), 1))
            k, v = arena.kept.unbind(1)
        attend = self._packed if self._flash else self._by_stripes
        return attend(layer, q, k, v, wanted_only).flatten(1)

    def _packed(self, layer: int, q: Tensor, k: Tensor, v: Tensor, wanted_only: bool) -> Tensor:
        # The public `varlen_attn` takes `seqused_k` only from torch 2.13.
        return torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            self._first_queries[wanted_only],
            self._first_keys if self._arena is None else self._first_keys[layer],
            self._most_queries,
            self._most_keys,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            seqused_k=self._key_counts,
        )[0]

    def _by_stripes(self, layer: int, q: Tensor, k: Tensor, v: Tensor, wanted_only: bool) -> Tensor:
        arena, grouped, results, first = self._arena, q.shape[1] != k.shape[1], [], 0
        for rows, queries, wanted, keys, first_key in self._stripes:
            count = wanted if wanted_only else queries
            if arena is not None and first_key >= arena.spare:
                first_key += layer * arena.capacity
            result = F.scaled_dot_product_attention(
                as_batch(q, first, rows, count),
                as_batch(k, first_key, rows, keys),
                as_batch(v, first_key, rows, keys),
                enable_gqa=grouped,
            )
            results.append(result.transpose(1, 2).flatten(0, 1))
            first += rows * count
        return results[0] if len(results) == 1 else torch.cat(results)


def as_batch(x: Tensor, first: int, rows: int, length: int) -> Tensor:
    """[N, heads, size] from token `first` on, as a view [rows, heads, length, size]."""
    (_, heads, size), (token, head, channel) = x.shape, x.stride()
    strides, start = (length * token, head, token, channel), x.storage_offset() + first * token
    return x.as_strided((rows, heads, length, size), strides, start)
