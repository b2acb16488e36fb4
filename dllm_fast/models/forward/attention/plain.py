"""Attention by torch's SDPA, on any device. It is the reference for the other implementations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.forward.attention.interface import Ropes, SegmentedAttention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import PackedBatch
from dllm_fast.models.forward.rope import move
from dllm_fast.ops.cpu_layers import Segment


class PlainAttention(SegmentedAttention):
    """One call for each attention group. A row with several segments is gathered first."""

    def __init__(
        self, batch: PackedBatch, kv_cache: KVCache | None, ropes: Ropes, chunk: int = 128
    ) -> None:
        """A sliding layer takes `chunk` queries at a time, with only the keys that they see."""
        super().__init__(batch, kv_cache, ropes)
        self._chunk, self._masks = chunk, dict[tuple[int, ...], Tensor]()
        self._segments_by_group = [self._segments(group) for group in batch.attention_groups]
        self._shifts = sorted({x.shift for own in self._segments_by_group for x in own} - {0})
        self._forward = self._rotations(self._shifts) if self._shifts else []

    def _attend(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None
    ) -> Tensor:
        sources, results, first = self._sources(layer, kv), [], 0
        for group, segments in zip(self._groups, self._segments_by_group, strict=True):
            if group.shared_keys:
                keys, first_key = self._gathered(layer, sources, segments), 0
            else:
                keys, first_key = sources[segments[0].source], segments[0].first_token
            k, v = (_as_batch(half, first_key, group.rows, group.keys) for half in keys.unbind(1))
            count = group.wanted if wanted_only else group.queries
            own = _as_batch(q, first, group.rows, count)
            if reach is None:
                result = F.scaled_dot_product_attention(own, k, v, enable_gqa=_grouped(own, k))
            else:
                result = self._slide(own, k, v, group.starts, reach)
            results.append(result.transpose(1, 2).flatten(0, 1))
            first += group.rows * count
        return results[0] if len(results) == 1 else torch.cat(results)

    def _gathered(
        self, layer: int, sources: Sequence[Tensor], segments: Sequence[Segment]
    ) -> Tensor:
        """Copy one row's keys and values into one tensor, [tokens, 2, kv_heads, size]."""
        row = sources[0].new_empty(segments[-1].positions.stop, *sources[0].shape[1:])
        for source, first, positions, shift in segments:
            piece = sources[source].narrow(0, first, len(positions))
            target = row.narrow(0, positions.start, len(positions))
            if shift:
                move(piece, self._forward[layer][self._shifts.index(shift)], target)
            else:
                target.copy_(piece)
        return row

    def _slide(self, q: Tensor, k: Tensor, v: Tensor, starts: Sequence[int], reach: int) -> Tensor:
        """Attend within `reach`. Each row's queries are consecutive, from its start on."""
        if len(set(starts)) > 1:
            rows = zip(q.split(1), k.split(1), v.split(1), zip(starts), strict=True)
            return torch.cat([self._slide(*row, reach) for row in rows])
        results, first = [], starts[0]
        for part in q.split(self._chunk, 2):
            count = part.shape[2]
            low, high = max(first - reach, 0), min(first + count + reach, k.shape[2])
            mask = self._mask(part, first - low, high - low, reach)
            seen = k[:, :, low:high], v[:, :, low:high]
            results.append(
                F.scaled_dot_product_attention(part, *seen, mask, enable_gqa=_grouped(q, k))
            )
            first += count
        return results[0] if len(results) == 1 else torch.cat(results, 2)

    def _mask(self, q: Tensor, first: int, keys: int, reach: int) -> Tensor:
        """Return what to add to the scores, where the first query stands at key `first`.

        Each mask is a tensor of its own. CUDA refuses a slice that begins off a 16-byte boundary.
        """
        if (sizes := (q.shape[2], first, keys, reach)) not in self._masks:
            queries = torch.arange(first, first + q.shape[2], device=q.device)
            far = (queries[:, None] - torch.arange(keys, device=q.device)).abs() > reach
            self._masks[sizes] = q.new_zeros(far.shape).masked_fill_(far, -torch.inf)
        return self._masks[sizes]


def _grouped(q: Tensor, k: Tensor) -> bool:
    return q.shape[1] != k.shape[1]


def _as_batch(x: Tensor, first: int, rows: int, length: int) -> Tensor:
    """View [N, heads, size] from token `first` on as [rows, heads, length, size]."""
    (_, heads, size), (token, head, channel) = x.shape, x.stride()
    strides, start = (length * token, head, token, channel), x.storage_offset() + first * token
    return x.as_strided((rows, heads, length, size), strides, start)
