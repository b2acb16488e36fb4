"""The bidirectional Llama-style transformer that LLaDA and Dream share. It keeps no KV cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp: int
    vocab: int
    norm_eps: float
    rope_theta: float
    qkv_bias: bool
    rope_float32: bool  # else RoPE rotates in the model's dtype
    shifted: bool  # row i - 1 predicts position i

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """[B, L, D] and [B, G] to [B, G, D]."""
    return x.gather(1, rows[..., None].expand(-1, -1, x.shape[-1]))


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on [B, L, heads, head_size]; `rope` is [B, L, head_size], cosines then sines."""
    cos, sin = rope[:, :, None].chunk(2, -1)
    low, high = x.to(rope.dtype).chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(shape.width))

    def forward(self, x: Tensor) -> Tensor:
        # The weight comes after the cast back, as in the official models.
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width, self.head_size = shape.width, shape.head_size
        self.grouped = shape.kv_heads != shape.heads
        self.attention_norm, self.mlp_norm = RMSNorm(shape), RMSNorm(shape)
        self.qkv = nn.Linear(shape.width, shape.width + 2 * shape.kv_width, bias=shape.qkv_bias)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate_up = nn.Linear(shape.width, 2 * shape.mlp, bias=False)
        self.down = nn.Linear(shape.mlp, shape.width, bias=False)

    def forward(self, x: Tensor, rope: Tensor, rows: Tensor | None) -> Tensor:
        """[B, L, width] to the same or, given `rows` [B, G], to those rows alone."""
        h, width, query_rope = self.attention_norm(x), self.width, rope
        if rows is None:
            qkv = self.qkv(h)
            q, kv = qkv[..., :width], qkv[..., width:]
        else:  # every position is still a key and a value
            weight, bias = self.qkv.weight, self.qkv.bias
            q_bias, kv_bias = (None, None) if bias is None else (bias[:width], bias[width:])
            q = F.linear(take_rows(h, rows), weight[:width], q_bias)
            kv = F.linear(h, weight[width:], kv_bias)
            x, query_rope = take_rows(x, rows), take_rows(rope, rows)

        q, k, v = (t.unflatten(-1, (-1, self.head_size)) for t in (q, *kv.chunk(2, -1)))
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, query_rope), rotate(k, rope), v))
        # With no mask, SDPA may pick flash attention.
        attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=self.grouped)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def _flash_block(block: Block, x: Tensor, rope: Tensor, rows: Tensor | None) -> Tensor:
    # On an H100 torch would prefer cuDNN, which builds a plan for each new length. The choice is
    # made once, while compiling, so no global switch moves under another thread.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return block.forward(x, rope, rows)


@functools.cache
def _compiled_block() -> Callable[..., Tensor]:
    """One graph for every layer, since the block is an argument, and a second for the last."""
    return torch.compile(_flash_block)


class Transformer(nn.Module):
    def __init__(self, shape: Shape, compiled: bool = False) -> None:
        super().__init__()
        self.shape, self.compiled = shape, compiled
        self.embedding = nn.Embedding(shape.vocab, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)
        self.head = nn.Linear(shape.width, shape.vocab, bias=False)
        self.requires_grad_(False)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """[B, L] and [B, G] to the logits at `positions`, [B, G, V]."""
        with torch.inference_mode(False), torch.no_grad():  # any other mode would recompile
            rows = (positions - 1).clamp(min=0) if self.shape.shifted else positions.clone()
            x, rope = self._embed(input_ids)
            for block in self.blocks[:-1]:
                x = self._run(block, x, rope, None)
            return self.head(self.norm(self._run(self.blocks[-1], x, rope, rows)))

    def encode(self, input_ids: Tensor) -> Tensor:
        """Every layer on every row, uncompiled and without the head, for those who watch."""
        x, rope = self._embed(input_ids)
        for block in self.blocks:
            x = block(x, rope, None)
        return x

    def _embed(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        x, (batch, length), size = self.embedding(input_ids), input_ids.shape, self.shape.head_size
        arange = functools.partial(torch.arange, device=x.device, dtype=torch.float32)
        angles = arange(length)[:, None] * (
            1 / self.shape.rope_theta ** (arange(0, size, 2) / size)
        )
        rope = torch.cat((angles.cos(), angles.sin()), -1)
        return x, (rope if self.shape.rope_float32 else rope.to(x.dtype)).repeat(batch, 1, 1)

    def _run(self, block: nn.Module, x: Tensor, rope: Tensor, rows: Tensor | None) -> Tensor:
        if not self.compiled:
            return block(x, rope, rows)
        for tensor in (x, rope) if rows is None else (x, rope, rows):
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])  # batch and length, never the width
        return _compiled_block()(block, x, rope, rows)
