"""The packed attention call, checked against float32 SDPA and timed against SDPA row by row."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.figures import Figure, speedup
from benchmarks.measure import medians
from benchmarks.shapes import SHAPES, TASKS
from dllm_fast.models.forward.attention.flash import FlashAttention, has_flash
from dllm_fast.models.forward.attention.plain import PlainAttention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import BatchRow, PackedBatch, pack_rows, upload


def _plain_attention(q: Tensor, kv: Tensor) -> Tensor:
    wide = (x.float().transpose(0, 1)[None] for x in (q, *kv.unbind(1)))
    return F.scaled_dot_product_attention(*wide, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def measure(
    device: str, shape: str = "llada-8b", task: str = "gsm8k", beyond: int = 2**32
) -> Iterator[Figure]:
    """One layer's scatter and attention, on whole rows and then on windows beside an exact row.

    The rows' slots lie past element `beyond` of the KV cache, and the exact row at its start.
    """
    two_layers, (tokens, length) = dataclasses.replace(SHAPES[shape], layers=2), TASKS[task]
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    flash, lengths = has_flash(like, two_layers.head_size), [tokens - 3 * i for i in range(5)]
    if like.is_cuda and not flash:
        raise RuntimeError("this GPU has no FlashAttention, so it has no packed call and no graphs")
    # The second layer starts after the first, and after a spare range of a quarter of that.
    kv_cache = KVCache(
        two_layers, max(24 * tokens, beyond // (2 * two_layers.kv_width) * 4 // 5 + 1), like, False
    )
    slots = [*reversed(kv_cache.allocate(5, tokens) or []), None]  # the keys' ranges need no order
    yield Figure(
        "elements before the slots",
        kv_cache.tensor[: kv_cache.scratch + kv_cache.capacity].numel(),
    )
    sizes = (two_layers.heads, two_layers.head_size), (2, two_layers.kv_heads, two_layers.head_size)
    rows = [
        [torch.randn(n, *size, device=device).bfloat16() for size in sizes]
        for n in (*lengths, tokens // 2)
    ]
    block = range(3, 3 + min(32, length))
    for name, windows in (("whole rows", [None] * 5), ("windows", [*[block] * 5, None])):
        spans = [window or range(len(row[0])) for row, window in zip(rows, windows, strict=False)]
        lines = [
            BatchRow(np.zeros(len(row[0]), np.int64), np.array(span), window, slot)
            for row, span, window, slot in zip(rows, spans, windows, slots, strict=False)
        ]
        *arrays, attention_groups = pack_rows(lines, shifted=False)
        batch, pairs = (
            PackedBatch(*upload(arrays, like.device), attention_groups),
            [*zip(rows, spans, strict=False)],
        )
        qkv = [torch.cat([row[i][s.start : s.stop] for row, s in pairs]) for i in range(2)]
        plain = PlainAttention(
            batch, kv_cache, lambda _: []
        )  # no row here has moved keys to rotate
        packed = partial(FlashAttention(batch, kv_cache) if flash else plain, 1, *qkv, False)
        sdpa = partial(plain, 1, *qkv, False)
        wanted = torch.cat([_plain_attention(*row)[s.start : s.stop] for row, s in pairs])
        deviation = float((packed() - wanted).abs().max() / wanted.abs().max())
        if not deviation < 0.02:
            raise RuntimeError(f"packed attention on {name} is off by {deviation:.3g}")
        yield Figure(f"{name}, deviation", deviation, baseline="float32 SDPA")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan anew for each length
            seconds = medians({name: packed, "SDPA, row by row": sdpa}, device, 20)
        yield speedup(seconds, name, "SDPA, row by row")
