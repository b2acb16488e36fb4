"""How a transformer runs where it lies: compiled, as CUDA graphs, or on packed weights."""

from typing import Any

import torch
from torch import nn

from dllm_fast.models.forward import experts, onednn
from dllm_fast.models.forward.block import Block
from dllm_fast.models.forward.cpu_blocks import CpuBlock, W8A8Block
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.models.forward.w8a8 import W8A8Linear


def prepare(net: Transformer, compile: bool | None) -> None:
    """Set up a transformer whose weights are in place. By default only a GPU compiles."""
    if compile and not net.compilable:
        raise ValueError("torch compiles experts in bfloat16 only; drop compile=True, or set dtype")
    net.compiled = net.like.is_cuda and net.compilable if compile is None else compile
    if not experts.capturable(net.shape, net.like):
        net.graphs = None
    has_memory = type(net.like) is nn.Parameter  # a fake tensor has none for a kernel to read
    if net.like.is_cpu and has_memory and not net.compiled:
        if net.quantization == "w8a8":
            _round_head(net)
        pack_for_cpu(net)


def _round_head(net: Transformer) -> None:
    """Round the product with the vocabulary, which would take a CPU a quarter of a window pass."""
    name = [name for name, _ in net.head.named_modules(prefix="head")][-1]
    last: Any = net.get_submodule(name)
    net.set_submodule(name, W8A8Linear(last.weight, last.bias))


def pack_for_cpu(net: nn.Module) -> None:
    """Pack each linear layer that oneDNN can run, and switch each block to its fused form.

    This works in place, one layer at a time. A head that shares the embedding's weight gets a
    packed copy. bfloat16 stays unpacked on a CPU with AMX, where packing slows a wide product.
    """
    amx = torch.cpu._is_amx_tile_supported()
    for name in [name for name, x in net.named_modules() if type(x) in (nn.Linear, W8A8Linear)]:
        layer: Any = net.get_submodule(name)
        if not onednn.can_pack(layer.weight):
            continue
        if amx and layer.weight.dtype == torch.bfloat16:
            layer.__class__ = onednn.PaddedLinear
        else:
            packed = onednn.PackedW8A8 if isinstance(layer, W8A8Linear) else onednn.PackedLinear
            net.set_submodule(name, packed(layer))
    for block in net.modules():
        if isinstance(block, Block):
            block.__class__ = W8A8Block if isinstance(block.qkv, onednn.PackedW8A8) else CpuBlock


def unpack(module: nn.Module) -> None:
    """Undo `pack_for_cpu`, for the compiler, which can't read a packed weight or call a kernel."""
    if isinstance(module, CpuBlock):
        module.__class__ = Block  # type: ignore[assignment]
    for name, child in list(module.named_children()):
        if isinstance(child, onednn.PackedLinear):
            setattr(module, name, child.unpacked())
        elif isinstance(child, onednn.PaddedLinear):
            child.__class__ = nn.Linear  # type: ignore[assignment]
        else:
            unpack(child)
