"""A block's products in eight bits, with a scale for each row.

"int8" and "fp8" are torchao's tensors, made directly: `quantize_` takes no FP8 on a CPU, skips
some layers in silence, and leaves modules that don't pickle.
"""

import io
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.extras import require
from dllm_fast.models.forward.experts import GroupedLinear
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.w8a8 import W8A8Linear

QUANTIZATIONS = ("int8", "w8a8", "fp8")
_SLICES = 16


def _torchao(module: str) -> Any:
    return require(f"torchao.{module}", "quantize")


def _int8(weight: Tensor) -> Tensor:
    """The weight alone. It is widened again for each product."""
    ao = _torchao("quantization")
    return ao.Int8Tensor.from_hp(weight, ao.PerRow())


def _fp8(weight: Tensor) -> Tensor:
    """The weight, and each token's activations as they come: no token affects another's scale."""
    ao, workflows = _torchao("quantization"), _torchao("quantization.quantize_.workflows")
    rows = dict(
        granularity=ao.PerRow(),
        hp_value_lb=1e-12,  # or a row of zeros would be divided by zero
        kernel_preference=_torchao("quantization.quantize_.common").KernelPreference.TORCH,
    )
    return ao.Float8Tensor.from_hp(
        weight,
        mm_config=_torchao("float8.inference").Float8MMConfig(use_fast_accum=True),
        act_quant_kwargs=workflows.QuantizeTensorToFloat8Kwargs(**rows),
        **rows,
    )


def _by_slices(quantize: Callable[[Tensor], Any], weight: Tensor) -> Tensor:
    """Some rows at a time, since torchao makes several float32 copies of what it is given."""
    slices = [quantize(rows) for rows in weight.chunk(_SLICES)]
    names, settings = slices[0].__tensor_flatten__()
    inner = {name: torch.cat([getattr(x, name) for x in slices]) for name in names}
    return type(slices[0]).__tensor_unflatten__(inner, settings, weight.shape, weight.stride())


class _ScaledFirst(nn.Linear):
    """torchao scales an int8 product afterwards, by when it may have overflowed float16."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantize(), self.bias)


class _Fp8Linear(nn.Linear):
    """pickle can't read an FP8 tensor back, and `torch.load` can."""

    def __getstate__(self) -> bytes:
        torch.save(super().__getstate__(), buffer := io.BytesIO())
        return buffer.getvalue()

    def __setstate__(self, state: bytes) -> None:
        super().__setstate__(torch.load(io.BytesIO(state), weights_only=False))


class _Int8Experts(GroupedLinear):
    def matrices(self) -> Tensor:
        return self.weight.dequantize()


def check_usable(kind: str, shape: Shape, device: torch.device) -> None:
    """What can be known before the weights are fetched."""
    if kind != "w8a8":
        _torchao("quantization")
    if kind == "int8":
        return
    on_gpu = device.type == "cuda"
    if shape.experts:
        raise ValueError(f"quantize={kind!r} doesn't cover a mixture of experts; use 'int8'")
    if kind == "w8a8" and not (on_gpu or device.type == "cpu"):
        raise ValueError(f"quantize='w8a8' runs on a CPU or CUDA, not on {device}; use 'int8'")
    if kind == "fp8" and on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError("quantize='fp8' needs a GPU of compute capability 8.9 or more; use 'w8a8'")
    unit = 16 if kind == "fp8" else 8 if on_gpu else 1
    if any(size % unit for size in (shape.width, shape.mlp, shape.q_width, 2 * shape.kv_width)):
        raise ValueError(f"quantize={kind!r} needs layers whose sizes divide by {unit}; use 'int8'")


def quantize_block(block: Any, kind: str) -> None:
    """In place. Norms, biases and the experts' router stay as they are."""
    if kind == "w8a8":
        for name in ("qkv", "out", "gate_up", "down"):
            setattr(block, name, W8A8Linear(getattr(block, name).weight, getattr(block, name).bias))
        return
    like, mlp = block.qkv.weight, block if block.experts is None else block.experts
    if kind == "fp8" and like.is_cuda and like.dtype != torch.bfloat16:
        raise ValueError(f"on a GPU, quantize='fp8' needs dtype='bfloat16', not {like.dtype}")
    for layer in (block.qkv, block.out, mlp.gate_up, mlp.down):
        layer.weight = nn.Parameter(
            _by_slices(_fp8 if kind == "fp8" else _int8, layer.weight), requires_grad=False
        )
        if isinstance(layer, GroupedLinear):
            layer.__class__ = _Int8Experts
        elif kind == "fp8":
            layer.__class__ = _Fp8Linear
        elif like.dtype == torch.float16:
            layer.__class__ = _ScaledFirst
