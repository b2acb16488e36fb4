"""One layer of the transformer, as its halves before and after attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.experts import Experts
from dllm_fast.models.forward.rope import rotate
from dllm_fast.models.forward.shape import Shape


class RMSNorm(nn.Module):
    def __init__(self, shape: Shape, size: int | None = None) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(size or shape.width))

    def forward(self, x: Tensor) -> Tensor:
        # The weight comes after the cast back, as in the official models.
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight


class Block(nn.Module):
    """A layer without its attention. Both of its halves treat each of N tokens alone."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = shape.heads, shape.kv_heads, shape.head_size
        self.gelu = shape.gelu
        self.attention_norm: nn.Module = RMSNorm(shape)
        self.mlp_norm: nn.Module = RMSNorm(shape)
        self.qkv = nn.Linear(shape.width, shape.q_width + 2 * shape.kv_width, bias=shape.qkv_bias)
        self.q_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.out = nn.Linear(shape.q_width, shape.width, bias=shape.out_bias)
        self.experts = Experts(shape) if shape.experts else None
        if self.experts is None:
            self.gate_up = nn.Linear(shape.width, 2 * shape.mlp, bias=shape.mlp_bias)
            self.down = nn.Linear(shape.mlp, shape.width, bias=shape.mlp_bias)

    def project(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """Turn [N, width] into queries, [N, heads, size], and keys and values, [N, 2, heads, size].

        Keys and values lie side by side, as in the KV cache, so one copy takes them there.
        """
        qkv = self._rotated_heads(x, rope)
        return qkv[:, : self.heads], qkv[:, self.heads :].unflatten(1, (2, -1))

    def _rotated_heads(self, x: Tensor, rope: Tensor) -> Tensor:
        """Return the query, key and value heads end to end, [N, heads + 2 * kv_heads, size]."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
            qkv = torch.cat((self.q_norm(q), self.k_norm(k), v), 1)
        rotate(qkv[:, : self.heads + self.kv_heads], rope)
        return qkv

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's result and then the MLP's to `x`, [N, width]."""
        x = x + self.out(attended)
        if self.experts is not None:
            return x + self.experts(self.mlp_norm(x))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down((F.gelu(gate) if self.gelu else F.silu(gate)).mul_(up))
