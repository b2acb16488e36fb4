"""Attention on a GPU by FlashAttention, in one call for rows of any lengths."""

import torch
from torch import Tensor

from dllm_fast.models.forward.attention.interface import Attention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import PackedBatch


def has_flash(like: Tensor, head_size: int) -> bool:
    """Return whether FlashAttention takes heads of this size, in `like`'s type and device."""
    return (
        like.is_cuda
        and not torch.version.hip  # ROCm's refuses `seqused_k`
        and like.itemsize == 2
        and head_size % 8 == 0
        and head_size <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(like.device)[0] >= 8
    )


class FlashAttention(Attention):
    """Each row's keys must lie in one range, and no layer may slide.

    The ranges are read on the device, so a CUDA graph can replay the call for other rows.
    """

    def __init__(self, batch: PackedBatch, kv_cache: KVCache | None) -> None:
        super().__init__(batch, kv_cache)
        *self._first_queries, first_keys, counts = batch.rows.int()
        self._key_counts = counts[:-1]
        self._first_keys = (
            first_keys if kv_cache is None else kv_cache.by_layer(batch.rows[2]).int().unbind()
        )
        # A most of 1 would pick the path for decoders, which reads no ranges.
        self._most_queries = max(2, *(max(s.queries, s.wanted) for s in batch.attention_groups))
        self._most_keys = max(group.keys for group in batch.attention_groups)

    def _attend(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None
    ) -> Tensor:
        # The public `varlen_attn` takes `seqused_k` only from torch 2.13.
        return torch.ops.aten._flash_attention_forward(
            q,
            *(kv if self._kv_cache is None else self._kv_cache.tensor).unbind(1),
            self._first_queries[wanted_only],
            self._first_keys if self._kv_cache is None else self._first_keys[layer],
            self._most_queries,
            self._most_keys,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            seqused_k=self._key_counts,
        )[0]
