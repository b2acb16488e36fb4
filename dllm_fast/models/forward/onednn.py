"""Products on a CPU, with weights that are laid out for oneDNN once instead of at every call."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.models.forward.transformer import Block
from dllm_fast.models.forward.w8a8 import W8A8Linear, onednn_product
from dllm_fast.ops.backends import cpu_kernels

_onednn = torch.ops.mkldnn  # the ops that torch.compile lowers a frozen model's linear layers to
_USUAL_ROWS = 256
_NARROW = 512  # inputs


@functools.cache
def _has_bfloat16() -> bool:
    return _onednn._is_mkldnn_bf16_supported()


def _spare_rows(rows: int, width: int) -> int:
    """What rounds `rows` up to one of 16 counts an octave, so by a sixteenth at most.

    For each shape oneDNN spends some milliseconds on code, and keeps about half a megabyte. That
    outweighs a narrow layer, which gets half as many counts.
    """
    return -rows % (1 << max(rows.bit_length() - 5 + (width < _NARROW), 0))


def _padded(x: Tensor) -> Tensor:
    spare = _spare_rows(x.shape[0], x.shape[-1])
    return torch.cat((x, x.new_zeros(spare, *x.shape[1:]))) if spare else x


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padded = _padded(x)
    y = _onednn._linear_pointwise.default(padded, weight, bias, "none", [], "")
    return y if padded is x else y[: x.shape[0]]


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference. The packed weight is the only copy."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias = layer.bias
        self._packed = pack(layer.weight)

    @property
    def weight(self) -> Tensor:
        """A plain copy."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self._packed, self.bias)

    def unpacked(self) -> nn.Module:
        plain = nn.Linear(1, 1, bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(self.weight, requires_grad=False), self.bias
        return plain

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.unpacked(),)  # a layout suits only the CPU that chose it


class PackedW8A8(PackedLinear):
    """A `W8A8Linear`. The CPU's instructions take unsigned activations, so they get a zero."""

    def __init__(self, layer: W8A8Linear) -> None:
        super().__init__(layer)
        self.scales, self._top, self._zero = layer.scales, layer.top, layer.top + 1
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in layer.weight.split(256)])
        self._offset = -self._zero * sums * layer.scales

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense().T.contiguous()

    def unscaled(self, x: Tensor, **made: Any) -> tuple[Tensor, Tensor]:
        """The product without its bias, and the scales [N, 1] that its rows still lack.

        `made` tells the kernel how to make the layer's input from `x`.
        """
        spare = _spare_rows(len(x), self._packed.shape[0])
        values, scale = cpu_kernels().round_rotated(x, self._top, self._zero, spare=spare, **made)
        narrow = x.dtype == torch.bfloat16 and _has_bfloat16()  # float16 would overflow
        dtype = x.dtype if narrow else torch.float32
        y = onednn_product(values.view(torch.uint8), self._packed, self.scales, self._offset, dtype)
        return y[: len(x)] if spare else y, scale

    def forward(self, x: Tensor, **made: Any) -> Tensor:
        y, scale = self.unscaled(x, **made)
        y = y.mul_(scale.to(y.dtype))
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)

    def added_to(self, residual: Tensor, x: Tensor, **made: Any) -> Tensor:
        y, scale = self.unscaled(x, **made)
        y = torch.addcmul(residual, y, scale.to(y.dtype), out=y)
        return (y if self.bias is None else y.add_(self.bias)).to(residual.dtype)

    def unpacked(self) -> nn.Module:
        return W8A8Linear(self.weight, self.bias, self.scales)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pack_rounded, (self.weight, self.bias, self.scales)


def _pack_rounded(weight: Tensor, bias: Tensor | None, scales: Tensor) -> PackedW8A8:
    """For this CPU, whose activations may have fewer bits than those of the one that pickled it."""
    return PackedW8A8(W8A8Linear(weight, bias, scales))


class W8A8Block(Block):
    """A block of `PackedW8A8` layers. Its norms and its gate are made as the kernel reads."""

    qkv: Any
    out: Any
    gate_up: Any
    down: Any

    @staticmethod
    def rotate(x: Tensor, rope: Tensor) -> None:
        """With no wider copy: beside the rounding to int8, that to `x`'s type is small."""
        (low, high), (cos, _, _, sin) = (
            x.chunk(2, -1),
            rope.to(x.dtype).flatten(1)[:, None].chunk(4, -1),
        )
        from_low = low * sin
        low.mul_(cos).addcmul_(high, sin, value=-1)
        torch.addcmul(from_low, high, cos, out=high)

    def normed_qkv(self, x: Tensor) -> Tensor:
        return self.qkv(x, norm=(self.attention_norm.weight, self.attention_norm.eps))

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x, norm = self.out.added_to(x, attended), (self.mlp_norm.weight, self.mlp_norm.eps)
        if self.gate_up.bias is None:
            gate_up, scale = self.gate_up.unscaled(x, norm=norm)
        else:
            gate_up, scale = self.gate_up(x, norm=norm), x.new_ones(len(x), 1)
        return self.down.added_to(x, gate_up, gate_scale=scale)


class PaddedLinear(nn.Linear):
    """A layer whose weight stays as it lies."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:  # torch itself takes only narrower types to oneDNN
            return _product(x, self.weight, self.bias)
        return super().forward(_padded(x))[: len(x)]


def pack(weight: Tensor) -> Tensor:
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [_USUAL_ROWS, weight.shape[1]])
    return _onednn._reorder_linear_weight(weight, _USUAL_ROWS)


def _packable(weight: Tensor) -> bool:
    if type(weight) is not nn.Parameter or not weight.is_cpu:  # torchao's tensors are subclasses
        return False
    if weight.dtype == torch.bfloat16:
        return _has_bfloat16()
    return weight.dtype in (torch.float32, torch.int8)


def pack_linears(net: nn.Module, even_for_amx: bool = False) -> None:
    """Pack each layer that oneDNN can run, in place and one at a time.

    Not a head that is also the embedding, which would then be held twice. Nor bfloat16 on a CPU
    with AMX, whose product of wide matrices is slower with them packed.
    """
    if not torch.backends.mkldnn.is_available():
        return
    amx = torch.cpu._is_amx_tile_supported() and not even_for_amx
    embeddings = [x.weight for x in net.modules() if isinstance(x, nn.Embedding)]
    for name in [name for name, x in net.named_modules() if type(x) in (nn.Linear, W8A8Linear)]:
        layer: Any = net.get_submodule(name)
        if not _packable(layer.weight):
            continue
        tied = any(layer.weight is embedding for embedding in embeddings)
        if tied or (amx and layer.weight.dtype == torch.bfloat16):
            layer.__class__ = PaddedLinear
        else:
            packed = PackedW8A8 if isinstance(layer, W8A8Linear) else PackedLinear
            net.set_submodule(name, packed(layer))
    for block in net.modules():
        if isinstance(block, Block) and isinstance(block.qkv, PackedW8A8):
            block.__class__ = W8A8Block


def unpack_linears(module: nn.Module) -> None:
    """The reverse, for the compiler, which can't read a packed weight."""
    if isinstance(module, W8A8Block):
        module.__class__ = Block  # type: ignore[assignment]
    for name, child in list(module.named_children()):
        if isinstance(child, PackedLinear):
            setattr(module, name, child.unpacked())
        elif isinstance(child, PaddedLinear):
            child.__class__ = nn.Linear  # type: ignore[assignment]
        else:
            unpack_linears(child)
