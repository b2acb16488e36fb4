"""Cached rows through CUDA graphs, checked against the plain model with its own dual cache."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.figures import Figure
from benchmarks.plain import Kept
from benchmarks.shapes import SHAPES, plain_twin, random_model
from dllm_fast.models.forward.cuda_graphs import capture_size
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import BatchRow, PackedBatch, pack_rows, upload

_MOST = 0.05  # of a row's logits, by their norm


def _logits(net: Any, kv_cache: KVCache, lines: Sequence[BatchRow]) -> Tensor:
    tokens = sum(len(line.window or line.ids) + net.shifted for line in lines)
    padded = capture_size(tokens, len(lines)) if kv_cache.graph_runner else None
    *arrays, attention_groups = pack_rows(lines, net.shifted, padded)
    batch = PackedBatch(*upload(arrays, kv_cache.tensor.device), attention_groups)
    return net.replayed(batch, kv_cache.graph_runner) if padded else net.packed(batch, kv_cache)


def measure(device: str, shape: str = "llada-8b") -> Iterator[Figure]:
    """Two layers at the true width. Each pass has new tokens, so no stale value can pass."""
    two_layers = dataclasses.replace(SHAPES[shape], layers=2, vocab=512)
    net: Any = random_model(two_layers, device, torch.bfloat16).forward
    kv_cache, plain, draw = net.new_kv_cache(4096), plain_twin(net), np.random.default_rng(0)
    if device == "cuda" and kv_cache.graph_runner is None:
        raise RuntimeError("no graph was captured")
    kv_cache.tensor.fill_(torch.nan)
    rows = [draw.integers(400, size=n) for n in (300, 170, 90)]
    slots, kept = kv_cache.allocate(3, 300)[::-1], [Kept() for _ in rows]
    passes = {
        "whole rows": [None] * 3,
        "windows": [range(250, 282), range(5, 37), range(58, 90)],
        "other windows, by the same graph": [range(40, 72), range(100, 132), range(1, 33)],
        "a whole row beside windows": [range(1, 9), None, range(30, 80)],
    }
    for name, windows in passes.items():
        lines, wanted = [], []
        for ids, window, slot, own in zip(rows, windows, slots, kept, strict=True):
            at = np.array(window or range(len(ids)))
            ids[at] = draw.integers(400, size=len(at))
            lines.append(BatchRow(ids, at, window, slot))
            part = window and slice(window.start - net.shifted, window.stop)
            wanted.append(plain(torch.tensor(ids, device=device)[None], own, part)[0, -len(at) :])
        found = _logits(net, kv_cache, lines).float().split([len(x) for x in wanted])
        each = [(a - b).norm() / b.float().norm() for a, b in zip(found, wanted, strict=True)]
        if not (deviation := float(torch.stack(each).max())) < _MOST:
            raise RuntimeError(f"the logits of {name} are off by {deviation:.3g}")
        yield Figure(f"{name}, deviation", deviation, baseline="the plain model's logits")
