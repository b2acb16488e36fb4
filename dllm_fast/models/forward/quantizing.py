"""Quantises the linear layers of a block to eight bits, with a scale for each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.extras import require
from dllm_fast.models.forward.experts import GroupedLinear
from dllm_fast.models.forward.fp8 import Fp8Linear
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.w8a8 import W8A8Linear, activation_top

QUANTIZATIONS = ("int8", "w8a8", "fp8")
_SLICES = 16


def _torchao() -> Any:
    return require("torchao.quantization", "quantize")


def _int8(weight: Tensor) -> Tensor:
    """Return a weight as torchao's int8 tensor, which is widened again for each product.

    The tensor is made directly, since `quantize_` silently skips some layers and leaves modules
    that don't pickle. It is made some rows at a time, since torchao makes several float32 copies.
    """
    ao = _torchao()
    slices = [ao.Int8Tensor.from_hp(rows, ao.PerRow()) for rows in weight.chunk(_SLICES)]
    names, settings = slices[0].__tensor_flatten__()
    inner = {name: torch.cat([getattr(x, name) for x in slices]) for name in names}
    return type(slices[0]).__tensor_unflatten__(inner, settings, weight.shape, weight.stride())


class _ScaledFirst(nn.Linear):
    """An int8 layer for float16, which scales its weight before the product.

    torchao scales after the product, which may have overflowed float16 by then.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantize(), self.bias)


class _Int8Experts(GroupedLinear):
    def matrices(self) -> Tensor:
        return self.weight.dequantize()


def check_usable(kind: str, shape: Shape, device: torch.device) -> None:
    """Refuse a quantisation that can't run here, as far as that is known without the weights."""
    if kind == "int8":
        _torchao()
        return
    on_gpu = device.type == "cuda"
    if shape.experts:
        raise ValueError(f"quantize={kind!r} doesn't cover a mixture of experts; use 'int8'")
    if kind == "w8a8" and not (on_gpu or device.type == "cpu"):
        raise ValueError(f"quantize='w8a8' runs on a CPU or CUDA, not on {device}; use 'int8'")
    if kind == "fp8" and on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError("quantize='fp8' needs a GPU of compute capability 8.9 or more; use 'w8a8'")
    sizes = [shape.width, 2 * shape.mlp, shape.q_width + 2 * shape.kv_width]  # the layers' outputs
    unit = 8 if on_gpu else 1
    if kind == "fp8":
        sizes += [shape.q_width, shape.mlp]  # their inputs too, which only w8a8 pads
        unit = 16
    if any(size % unit for size in sizes):
        raise ValueError(f"quantize={kind!r} needs layers whose sizes divide by {unit}; use 'int8'")
    if device.type == "cpu":
        _check_cpu_product(kind, device)


def _check_cpu_product(kind: str, device: torch.device) -> None:
    """Try one small product, since torch's builds and versions differ in which ones a CPU has."""
    x = torch.ones(16, 16, device=device)
    try:
        if kind == "fp8":
            Fp8Linear(x, None)(x)
        else:
            activation_top(device)
    except (AttributeError, AssertionError, RuntimeError) as error:
        product = "an FP8 product with row scales" if kind == "fp8" else "oneDNN's int8 product"
        raise ValueError(
            f"quantize={kind!r} needs {product}, which torch {torch.__version__} lacks on this "
            f"CPU ({error}); use 'int8' to save memory, or leave quantize out"
        ) from error


def quantize_block(block: Any, kind: str) -> None:
    """Quantise a block in place. Norms, biases and the experts' router stay as they are."""
    like = block.qkv.weight
    if kind == "fp8" and like.is_cuda and like.dtype != torch.bfloat16:
        raise ValueError(f"on a GPU, quantize='fp8' needs dtype='bfloat16', not {like.dtype}")
    if kind != "int8":
        linear = Fp8Linear if kind == "fp8" else W8A8Linear
        for name in ("qkv", "out", "gate_up", "down"):
            setattr(block, name, linear(getattr(block, name).weight, getattr(block, name).bias))
        return
    mlp = block if block.experts is None else block.experts
    for layer in (block.qkv, block.out, mlp.gate_up, mlp.down):
        layer.weight = nn.Parameter(_int8(layer.weight), requires_grad=False)
        if isinstance(layer, GroupedLinear):
            layer.__class__ = _Int8Experts
        elif like.dtype == torch.float16:
            layer.__class__ = _ScaledFirst
