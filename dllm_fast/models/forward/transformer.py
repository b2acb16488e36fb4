"""The bidirectional transformer that every diffusion family and ModernBERT run on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.checks import is_out_of_memory
from dllm_fast.models.forward import experts
from dllm_fast.models.forward.attention.flash import FlashAttention, has_flash
from dllm_fast.models.forward.attention.interface import Attention
from dllm_fast.models.forward.attention.kernel import KernelAttention, has_kernel
from dllm_fast.models.forward.attention.plain import PlainAttention
from dllm_fast.models.forward.block import Block, RMSNorm
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.compiling import compile_rowwise
from dllm_fast.models.forward.cuda_graphs import (
    CudaGraphRecorder,
    CudaGraphRunner,
    GraphRecorder,
    StreamsExhausted,
)
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import PackedBatch
from dllm_fast.models.forward.rope import rope_table
from dllm_fast.models.forward.shape import Shape


class Transformer(CachingForward, nn.Module):
    """A Llama-style transformer with no causal mask.

    `compiled` fuses each half of a block with `torch.compile` and, on a GPU, turns on CUDA graphs.
    """

    def __init__(self, shape: Shape, compiled: bool = False) -> None:
        super().__init__(shape)
        self.compiled = compiled
        self.quantization: str | None = None
        table = torch.empty(shape.vocab, shape.width)
        if not table.is_meta:  # there `normal_` would import the compiler, which takes a second
            table.normal_()
        self.embedding: Any = nn.Embedding.from_pretrained(table)
        self.blocks: Any = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)
        self.head: Any = nn.Linear(shape.width, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.graphs: Callable[[], GraphRecorder] | None = CudaGraphRecorder
        # RoPE's speeds, by theta and device. As buffers, they would be rounded by `to`.
        self._speeds: dict[tuple[float, torch.device], Tensor] = {}
        self.requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_speeds": {}}

    @property
    def like(self) -> Tensor:
        return self.norm.weight

    @property
    def compilable(self) -> bool:
        return experts.compilable(self.shape, self.like)

    @property
    def flash(self) -> bool:
        return not self.shape.sliding and has_flash(self.like, self.shape.head_size)

    @property
    def reads_in_place(self) -> bool:
        return not self.flash and has_kernel(self.like, self.shape.head_size)

    @property
    def graphed(self) -> bool:
        return self.compiled and self.graphs is not None and self.flash

    def new_kv_cache(self, capacity: int) -> KVCache:
        kv_cache = super().new_kv_cache(capacity)
        if self.graphed and self.graphs is not None:
            work = functools.partial(self._normed, kv_cache=kv_cache)
            try:
                with _plain_mode():
                    keys = max(capacity, kv_cache.scratch)
                    kv_cache.graph_runner = CudaGraphRunner(
                        work, self.graphs(), keys, self.like.device
                    )
            except RuntimeError as error:  # graphs are only a shortcut
                if not (is_out_of_memory(error) or isinstance(error, StreamsExhausted)):
                    raise
        return kv_cache

    def packed(self, batch: PackedBatch, kv_cache: KVCache | None = None) -> Tensor:
        with _plain_mode():
            # Inference mode saves each op some host time, but the logits must stay writable.
            with contextlib.nullcontext() if self.compiled else torch.inference_mode():
                x = self._normed(batch, kv_cache)
            return self.head(x)

    def replayed(self, batch: PackedBatch, graph_runner: CudaGraphRunner) -> Tensor:
        """Do what `packed` does by replaying a graph. The head runs outside the graph."""
        with _plain_mode():
            x = graph_runner.replay(batch)
            return self.head(x if batch.wanted is None else x.index_select(0, batch.wanted))

    def encode(self, input_ids: Tensor) -> Tensor:
        """Run every layer on every token, without the final norm, for training and analysis.

        Each layer's attention is one call of SDPA on whole rows.
        """
        batch = PackedBatch.of_dense(input_ids, None)
        attention = PlainAttention(batch, None, self.ropes, chunk=input_ids.shape[1])
        return self._layers(batch, attention, compiled=False).unflatten(0, input_ids.shape)

    def _normed(self, batch: PackedBatch, kv_cache: KVCache | None) -> Tensor:
        attention: Attention
        if self.flash:
            attention = FlashAttention(batch, kv_cache)
        elif self.reads_in_place:
            attention = KernelAttention(batch, kv_cache, self.ropes)
        else:
            attention = PlainAttention(batch, kv_cache, self.ropes)
        return self.norm(self._layers(batch, attention, self.compiled))

    def _layers(self, batch: PackedBatch, attention: Attention, compiled: bool) -> Tensor:
        """Return the hidden states of the wanted tokens."""
        x = self.embedding(batch.tokens[0])
        ropes = self.ropes(batch.tokens[1], torch.float32 if self.shape.rope_float32 else x.dtype)
        if compiled:
            project, mix = _compiled_halves(self.shape, self.quantization, x.dtype, x.device)
        else:
            project, mix = type(self.blocks[0]).project, type(self.blocks[0]).mix
        for layer, block in enumerate(self.blocks):
            q, kv = project(block, x, ropes[layer])
            # In the last layer, the other tokens serve only as keys and values.
            wanted = batch.wanted if layer == self.shape.layers - 1 else None
            reach = self.shape.reach(layer)
            if wanted is None:
                attended = attention(layer, q, kv, False, reach)
            elif reach is None:
                attended = attention(layer, q.index_select(0, wanted), kv, True)
            else:
                attended = attention(layer, q, kv, False, reach).index_select(0, wanted)
            del q, kv  # the MLP is the peak of a pass
            x = mix(block, x if wanted is None else x.index_select(0, wanted), attended)
        return x

    def ropes(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        thetas = list(map(self.shape.theta, range(self.shape.layers)))
        tables = {
            theta: rope_table(positions, self._rope_speeds(theta, positions.device)).to(dtype)
            for theta in dict.fromkeys(thetas)
        }
        return [tables[theta] for theta in thetas]

    def _rope_speeds(self, theta: float, device: torch.device) -> Tensor:
        if (theta, device) not in self._speeds:
            size, stretch = self.shape.head_size, self.shape.rope_stretch
            channels = torch.arange(0, size, 2, device=device, dtype=torch.float32) / size
            speeds = 1 / theta**channels
            self._speeds.setdefault((theta, device), stretch(speeds) if stretch else speeds)
        return self._speeds[theta, device]


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    """Fix torch's gradient modes, since a change of mode would make the compiler start over."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _compiled_halves(*kind: object) -> tuple[Callable, Callable]:
    """Compile a block's two halves, once for all layers of all models of one `kind`."""
    return compile_rowwise(Block.project), compile_rowwise(Block.mix)
