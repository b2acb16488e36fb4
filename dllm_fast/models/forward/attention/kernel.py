"""Attention on a CPU by our own kernel, which reads every segment where it lies."""

import torch
from torch import Tensor, nn

from dllm_fast.models.forward.attention.interface import Ropes, SegmentedAttention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import PackedBatch
from dllm_fast.ops import cpu_layers
from dllm_fast.ops.cpu_layers import AttentionRow, AttentionTables
from dllm_fast.ops.step import DTYPES


def has_kernel(like: Tensor, head_size: int) -> bool:
    """Return whether the kernel serves heads of this size, with the type and device of `like`.

    It doesn't use AMX, so where torch can, torch's attention stays in charge of bfloat16.
    """
    return (
        like.is_cpu
        and type(like) in (Tensor, nn.Parameter)  # a fake tensor has no memory to read
        and like.dtype in DTYPES
        and head_size <= cpu_layers.LARGEST_HEAD
        and not (like.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())
    )


class KernelAttention(SegmentedAttention):
    """One call attends for all rows. Keys that have moved are met by rotating the queries back."""

    def __init__(self, batch: PackedBatch, kv_cache: KVCache | None, ropes: Ropes) -> None:
        super().__init__(batch, kv_cache, ropes)
        every, wanted = [], []
        for group in batch.attention_groups:
            for row, start in enumerate(group.starts):
                segments = self._segments(group, row)
                every.append(AttentionRow(group.queries, start, segments))
                wanted.append(AttentionRow(group.wanted, start, segments))
        self._every = AttentionTables(every)
        self._wanted = self._every if wanted == every else AttentionTables(wanted)
        shifts = self._every.shifts
        self._back = self._rotations([-shift for shift in shifts]) if shifts else None

    def _attend(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, reach: int | None
    ) -> Tensor:
        tables = self._wanted if wanted_only else self._every
        back = None if self._back is None else self._back[layer]
        return cpu_layers.attend(q, self._sources(layer, kv), tables, back, reach)
