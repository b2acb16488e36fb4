"""The bidirectional Llama-style transformer that every diffusion family runs on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.checks import is_out_of_memory
from dllm_fast.models.forward.arena import Arena, has_flash
from dllm_fast.models.forward.attention import Attention
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.compiling import compile_rowwise
from dllm_fast.models.forward.experts import Experts
from dllm_fast.models.forward.flat import Flat
from dllm_fast.models.forward.graphs import CudaRecorder, Ladder, NoStream, Recorder
from dllm_fast.models.forward.shape import Shape


def rotate(x: Tensor, rope: Tensor) -> None:
    """RoPE on [N, heads, size], in place. `rope` is [N, 2, size]: cos, cos and -sin, sin."""
    (cos, sin), wide = rope.chunk(2, 1), x.to(rope.dtype)
    swapped = wide.roll(x.shape[-1] // 2, -1).mul_(sin)
    wide.mul_(cos).add_(swapped)
    if wide is not x:
        x.copy_(wide)


class RMSNorm(nn.Module):
    def __init__(self, shape: Shape, size: int | None = None) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(size or shape.width))

    def forward(self, x: Tensor) -> Tensor:
        # The weight comes after the cast back, as in the official models.
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight


class Block(nn.Module):
    """A layer, as its halves before and after attention. Both treat each of N tokens alone."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = shape.heads, shape.kv_heads, shape.head_size
        self.attention_norm, self.mlp_norm = RMSNorm(shape), RMSNorm(shape)
        self.qkv = nn.Linear(shape.width, shape.q_width + 2 * shape.kv_width, bias=shape.qkv_bias)
        self.q_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.out = nn.Linear(shape.q_width, shape.width, bias=shape.out_bias)
        self.experts = Experts(shape) if shape.experts else None
        if self.experts is None:
            self.gate_up = nn.Linear(shape.width, 2 * shape.mlp, bias=shape.mlp_bias)
            self.down = nn.Linear(shape.mlp, shape.width, bias=shape.mlp_bias)

    rotate = staticmethod(rotate)

    def normed_qkv(self, x: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(x))

    def project(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """[N, width] to queries, [N, heads, size], and keys and values, [N, 2, heads, size].

        Keys and values lie side by side, as in the arena, so one copy takes them there.
        """
        qkv = self.normed_qkv(x).unflatten(-1, (-1, self.head_size))
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
            qkv = torch.cat((self.q_norm(q), self.k_norm(k), v), 1)
        self.rotate(qkv[:, : self.heads + self.kv_heads], rope)
        return qkv[:, : self.heads], qkv[:, self.heads :].unflatten(1, (2, -1))

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's result and the MLP to `x`, all [N, width]."""
        x = x + self.out(attended)
        if self.experts is not None:
            return x + self.experts(self.mlp_norm(x))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate).mul_(up))


class Transformer(CachingForward, nn.Module):
    """`compiled` fuses each half of a block and, on a GPU, turns on CUDA graphs."""

    def __init__(self, shape: Shape, compiled: bool = False) -> None:
        super().__init__(shape)
        self.compiled = compiled
        self.quantization: str | None = None
        self.embedding = nn.Embedding(shape.vocab, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)
        self.head = nn.Linear(shape.width, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.graphs: Callable[[], Recorder] | None = CudaRecorder
        self._speeds: dict[torch.device, Tensor] = {}  # RoPE's; `to` would round a buffer
        self.requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_speeds": {}}

    @property
    def like(self) -> Tensor:
        return self.embedding.weight

    @property
    def flash(self) -> bool:
        return has_flash(self.like, self.shape.head_size)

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
        """Every layer on every row, without the final norm, for those who train or watch."""
        flat = Flat.of_batch(input_ids, None)
        x = self._layers(flat, Attention(flat, None, flash=False), compiled=False)
        return x.unflatten(0, input_ids.shape)

    def _normed(self, flat: Flat, arena: Arena | None) -> Tensor:
        attention = Attention(flat, arena, self.flash, self)
        return self.norm(self._layers(flat, attention, self.compiled))

    def _layers(self, flat: Flat, attention: Attention, compiled: bool) -> Tensor:
        """The hidden states of the wanted tokens."""
        x, rope = self.embedding(flat.tokens[0]), self._rope(flat.tokens[1])
        rope = rope if self.shape.rope_float32 else rope.to(x.dtype)
        kind = self.shape, self.quantization, x.dtype, x.device
        eager: Any = type(self.blocks[0])
        project, mix = _compiled_halves(*kind) if compiled else (eager.project, eager.mix)
        for layer, block in enumerate(self.blocks):
            q, kv = project(block, x, rope)
            # In the last layer, the other tokens serve only as keys and values.
            wanted = flat.wanted if layer == self.shape.layers - 1 else None
            if wanted is not None:
                x, q = x.index_select(0, wanted), q.index_select(0, wanted)
            attended = attention(layer, q, kv, wanted is not None)
            del q, kv  # the MLP is the peak of a pass
            x = mix(block, x, attended)
        return x

    def _rope(self, positions: Tensor) -> Tensor:
        size, device, stretch = self.shape.head_size, positions.device, self.shape.rope_stretch
        if device not in self._speeds:
            channels = torch.arange(0, size, 2, device=device, dtype=torch.float32) / size
            speeds = 1 / self.shape.rope_theta**channels
            self._speeds.setdefault(device, stretch(speeds) if stretch else speeds)
        angles = torch.outer(positions, self._speeds[device])
        cos, sin = angles.cos(), angles.sin()
        return torch.cat((cos, cos, -sin, sin), -1).view(-1, 2, size)

    def turns(self, distance: int) -> Tensor:
        rope = self._rope(torch.full((1,), distance, device=self.like.device))
        return rope.expand(self.shape.layers, 1, 2, -1)

    def turn(self, keys: Tensor, turns: Tensor, out: Tensor) -> None:
        """Unlike `rotate`, it makes no temporary: a set is all layers of all the examples."""
        cos, sin = turns.chunk(2, -2)
        halves = torch.mul(keys, cos, out=out).chunk(2, -1)
        for half, other, own in zip(halves, keys.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True):
            half.addcmul_(other, own)


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    """Any other mode would recompile."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _compiled_halves(*kind: object) -> tuple[Callable, Callable]:
    """Every layer of every model of one `kind` shares them, and no other kind does."""
    return compile_rowwise(Block.project), compile_rowwise(Block.mix)
