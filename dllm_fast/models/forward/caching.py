"""The base class of a forward that can use a KV cache and shared prompts."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_fast.models.forward.cuda_graphs import CudaGraphRunner
from dllm_fast.models.forward.kv_cache import KVCache, empty_keys
from dllm_fast.models.forward.packed_batch import (
    BatchRow,
    PackedBatch,
    PackedForward,
    pack_rows,
    upload,
)
from dllm_fast.models.forward.rope import move
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.shared_prompts import SharedPrompt, SharedPromptCache


class CachingForward(PackedForward):
    """A forward that can keep keys and values, and whose positions enter only through RoPE.

    RoPE is a rotation, so a key that was computed at one position is moved to another by rotating
    it through the distance. That lets every placement use one prefilled copy of the examples.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.shifted = shape, shape.shifted
        self.idle_kv_caches: list[KVCache] = []  # kept between calls, with their CUDA graphs
        self.shared_prompts = SharedPromptCache()

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return state | {"idle_kv_caches": [], "shared_prompts": SharedPromptCache()}

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor with the type and the device of the keys."""

    @abstractmethod
    def packed(self, batch: PackedBatch, kv_cache: KVCache | None = None) -> Tensor: ...

    @abstractmethod
    def ropes(self, positions: Tensor) -> list[Tensor]:
        """Return each layer's RoPE for these positions, [N, 2, size]."""

    @property
    def reads_in_place(self) -> bool:
        """Whether attention reads a shared prompt where it lies, so that no row needs a copy."""
        return False

    @property
    def flash(self) -> bool:
        """Whether FlashAttention attends, which needs each row's keys in one range."""
        return False

    @property
    def graphed(self) -> bool:
        """Whether this forward's KV caches come with CUDA graphs."""
        return False

    def replayed(self, batch: PackedBatch, graph_runner: CudaGraphRunner) -> Tensor:
        raise NotImplementedError("a graphed forward must say how its graphs are replayed")

    @property
    def bytes_per_token(self) -> int:
        """The size of one token in a KV cache. One extra layer stands for the scratch slots."""
        return (self.shape.layers + 1) * 2 * self.shape.kv_width * self.like.itemsize

    def new_kv_cache(self, capacity: int) -> KVCache:
        return KVCache(self.shape, capacity, self.like, self.graphed)

    def prefill(self, prompt: SharedPrompt) -> Tensor:
        """Return the prompt's keys and values, as if its stand-in had been cut out of the row.

        The pass has no other row, so no bit of the result depends on what else is being served.
        """
        ids, cut = prompt.ids, prompt.stand_in
        kv_cache = KVCache(self.shape, len(ids), self.like, graphed=False)
        row = BatchRow(ids, wanted=np.zeros(1, np.int64), first_slot=kv_cache.scratch)
        *arrays, groups = pack_rows([row], shifted=False)
        tokens, rows, wanted = upload(arrays, self.like.device)
        self.packed(PackedBatch(tokens, rows, wanted, groups), kv_cache)

        computed = kv_cache.row(kv_cache.scratch, len(ids))
        kv = empty_keys(self.shape, self.like, self.shape.layers, prompt.tokens)
        kv[:, : cut.start] = computed[:, : cut.start]
        self._move(computed[:, cut.stop :], -len(cut), kv[:, cut.start :])
        if kv.is_cuda:  # the next reader may be on another stream
            torch.cuda.current_stream(kv.device).synchronize()
        return kv

    def copy_around(self, shared_kv: Tensor, window: range, row: Tensor) -> None:
        """Copy a prefilled prompt into a row of the KV cache, on both sides of its `window`."""
        row[:, : window.start] = shared_kv[:, : window.start]
        self._move(shared_kv[:, window.start :], len(window), row[:, window.stop :])

    def _move(self, kv: Tensor, distance: int, out: Tensor) -> None:
        """Copy all layers' keys and values to positions that lie `distance` further on."""
        if kv.shape[1]:
            ropes = self.ropes(torch.full((1,), distance, device=kv.device))
            move(kv, torch.cat(ropes), out)
