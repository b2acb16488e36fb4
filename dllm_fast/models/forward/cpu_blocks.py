"""Blocks for a CPU without the compiler, where our kernels fuse the steps between the products."""

from typing import Any

from torch import Tensor, nn

from dllm_fast.models.forward.block import Block, RMSNorm
from dllm_fast.ops.cpu_layers import Gate, Norm, apply_rope
from dllm_fast.ops.step import DTYPES


class CpuBlock(Block):
    """A block whose heads are normalised and rotated by one kernel, in float32."""

    def _rotated_heads(self, x: Tensor, rope: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype not in DTYPES or x.requires_grad:
            return super()._rotated_heads(x, rope)  # the model was moved, or is being trained
        qkv, scale = self._unscaled_qkv(x)
        qkv, norms = qkv.unflatten(-1, (-1, self.head_size)), None
        if self.q_norm is not None and self.k_norm is not None:
            norms = (
                Norm(self.q_norm.weight, self.q_norm.eps),
                Norm(self.k_norm.weight, self.k_norm.eps),
            )
        apply_rope(qkv, self.kv_heads, rope, scale, norms)
        return qkv.to(x.dtype)

    def _unscaled_qkv(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the first product, and the scales [N, 1] that its rows still lack, if any."""
        return self.qkv(self.attention_norm(x)), None


class W8A8Block(CpuBlock):
    """A block of `PackedW8A8` layers. The rounding kernel applies its norms and its gate."""

    qkv: Any
    out: Any
    gate_up: Any
    down: Any

    def _unscaled_qkv(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return _normed_product(self.qkv, self.attention_norm, x)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.out.added_to(x, attended)
        gate_up, scale = _normed_product(self.gate_up, self.mlp_norm, x)
        return self.down.added_to(x, gate_up, gate=Gate(scale, self.gelu))


def _normed_product(layer: Any, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `layer(norm(x))` as a product and the scales [N, 1] that its rows still lack."""
    fused = None
    if isinstance(norm, RMSNorm | nn.LayerNorm) and getattr(norm, "bias", None) is None:
        fused = Norm(norm.weight, norm.eps, centered=isinstance(norm, nn.LayerNorm))
    else:
        x = norm(x)
    if layer.bias is None:
        return layer.unscaled(x, norm=fused)
    return layer(x, norm=fused), x.new_ones(len(x), 1)
