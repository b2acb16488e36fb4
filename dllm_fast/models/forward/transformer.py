"""The bidirectional transformer that every diffusion family and ModernBERT run on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.checks import is_out_of_memory
from dllm_fast.models.forward import experts
from dllm_fast.models.forward.arena import Arena
from dllm_fast.models.forward.attention.flash import FlashAttention, has_flash
from dllm_fast.models.forward.attention.interface import Attention
from dllm_fast.models.forward.attention.kernel import KernelAttention, has_kernel
from dllm_fast.models.forward.attention.plain import PlainAttention
from dllm_fast.models.forward.block import Block, RMSNorm
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.compiling import compile_rowwise
from dllm_fast.models.forward.flat import Flat
from dllm_fast.models.forward.graphs import CudaRecorder, Ladder, NoStream, Recorder
from dllm_fast.models.forward.rope import rope_table
from dllm_fast.models.forward.shape import Shape


class Transformer(CachingForward, nn.Module):
    """`compiled` fuses each half of a block and, on a GPU, turns on CUDA graphs."""

    def __init__(self, shape: Shape, compiled: bool = False) -> None:
        super().__init__(shape)
        self.compiled = compiled
        self.quantization: str | None = None
        self.embedding: Any = nn.Embedding(shape.vocab, shape.width)
        self.blocks: Any = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)
        self.head: Any = nn.Linear(shape.width, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.graphs: Callable[[], Recorder] | None = CudaRecorder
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

    def new_arena(self, capacity: int) -> Arena:
        arena = super().new_arena(capacity)
        if self.graphed and self.graphs is not None:
            work = functools.partial(self._normed, arena=arena)
            try:
                with _plain_mode():
                    keys = max(capacity, arena.spare)
                    arena.ladder = Ladder(work, self.graphs(), keys, self.like.device)
            except RuntimeError as error:  # graphs are only a shortcut
                if not (is_out_of_memory(error) or isinstance(error, NoStream)):
                    raise
        return arena

    def packed(self, flat: Flat, arena: Arena | None = None) -> Tensor:
        with _plain_mode():
            # Inference mode saves each op some host time, but the logits must stay writable.
            with contextlib.nullcontext() if self.compiled else torch.inference_mode():
                x = self._normed(flat, arena)
            return self.head(x)

    def replayed(self, flat: Flat, ladder: Ladder) -> Tensor:
        """`packed`, for a padded pass. The head runs outside the graph, on what is wanted."""
        with _plain_mode():
            x = ladder.replay(flat)
            return self.head(x if flat.wanted is None else x.index_select(0, flat.wanted))

    def encode(self, input_ids: Tensor) -> Tensor:
        """Run every layer on every token, without the final norm, for those who train or watch.

        Each layer's attention is one call of SDPA on whole rows.
        """
        flat = Flat.of_batch(input_ids, None)
        attention = PlainAttention(flat, None, self.ropes, chunk=input_ids.shape[1])
        return self._layers(flat, attention, compiled=False).unflatten(0, input_ids.shape)

    def _normed(self, flat: Flat, arena: Arena | None) -> Tensor:
        attention: Attention
        if self.flash:
            attention = FlashAttention(flat, arena)
        elif self.reads_in_place:
            attention = KernelAttention(flat, arena, self.ropes)
        else:
            attention = PlainAttention(flat, arena, self.ropes)
        return self.norm(self._layers(flat, attention, self.compiled))

    def _layers(self, flat: Flat, attention: Attention, compiled: bool) -> Tensor:
        """Return the hidden states of the wanted tokens."""
        x = self.embedding(flat.tokens[0])
        ropes = self.ropes(flat.tokens[1], torch.float32 if self.shape.rope_float32 else x.dtype)
        kind = self.shape, self.quantization, x.dtype, x.device
        eager: Any = type(self.blocks[0])
        project, mix = _compiled_halves(*kind) if compiled else (eager.project, eager.mix)
        for layer, block in enumerate(self.blocks):
            q, kv = project(block, x, ropes[layer])
            # In the last layer, the other tokens serve only as keys and values.
            wanted = flat.wanted if layer == self.shape.layers - 1 else None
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
    """Any other mode would recompile."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _compiled_halves(*kind: object) -> tuple[Callable, Callable]:
    """Every layer of every model of one `kind` shares them, and no other kind does."""
    return compile_rowwise(Block.project), compile_rowwise(Block.mix)
