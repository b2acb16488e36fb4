"""Products on a CPU, with weights that are laid out for oneDNN once instead of at every call."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.models.forward.w8a8 import W8A8Linear, onednn_product
from dllm_fast.ops import cpu_layers

_onednn = torch.ops.mkldnn  # the ops that torch.compile lowers a frozen model's linear layers to
_USUAL_ROWS = 256
_NARROW = 512  # a layer with fewer inputs than this is narrow


@functools.cache
def _has_product(dtype: torch.dtype) -> bool:
    """Return whether oneDNN multiplies by packed weights of this float type here.

    The product is tried, since builds for Arm have oneDNN but may lack these ops.
    """
    x = torch.ones(8, 8, dtype=dtype, device="cpu")
    try:
        if dtype == torch.bfloat16 and not _onednn._is_mkldnn_bf16_supported():
            return False
        return bool((_product(x, pack(x), None) == 8).all())
    except (AttributeError, RuntimeError):
        return False


def spare_rows(rows: int, width: int) -> int:
    """Return how many rows of padding bring `rows` up to one of 16 counts between powers of two.

    For each new shape, oneDNN spends some milliseconds on generating code and keeps about half a
    megabyte. Padding by at most a sixteenth keeps the shapes few. That cost weighs more on a narrow
    layer, which therefore gets 8 counts.
    """
    kept_bits = 4 if width < _NARROW else 5
    return -rows % (1 << max(rows.bit_length() - kept_bits, 0))


def _padded(x: Tensor) -> Tensor:
    spare = spare_rows(x.shape[0], x.shape[-1])
    return torch.cat((x, x.new_zeros(spare, *x.shape[1:]))) if spare else x


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padded = _padded(x)
    y = _onednn._linear_pointwise.default(padded, weight, bias, "none", [], "")
    return y if padded is x else y[: x.shape[0]]


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference that keeps its weight only in oneDNN's packed layout."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias = layer.bias
        self._packed = pack(layer.weight)

    @property
    def weight(self) -> Tensor:
        """A copy of the weight in torch's ordinary layout."""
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
    """A `W8A8Linear` whose weight is packed for oneDNN.

    The CPU's instructions take unsigned activations. So activations are shifted by a zero point,
    and the product's bias takes the shift out again.
    """

    def __init__(self, layer: W8A8Linear) -> None:
        super().__init__(layer)
        self.scales = layer.scales
        self._top = layer.top
        self._zero = layer.top + 1
        self._inputs = layer.weight.shape[1]
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in layer.weight.split(256)])
        self._offset = -self._zero * sums * layer.scales

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense().T.contiguous()

    def unscaled(self, x: Tensor, **fused: Any) -> tuple[Tensor, Tensor]:
        """Return the product without the layer's bias, and the scales [N, 1] that its rows lack.

        `fused` may hold a `norm` or a `gate`, which the rounding kernel applies to `x` first.
        """
        rows = x.shape[0]
        spare = spare_rows(rows, self._inputs)
        values, scale = cpu_layers.round_rotated(x, self._top, self._zero, spare=spare, **fused)
        narrow = x.dtype == torch.bfloat16 and _has_product(x.dtype)  # float16 would overflow
        dtype = x.dtype if narrow else torch.float32
        y = onednn_product(values, self._packed, self.scales, self._offset, dtype)
        return y[:rows] if spare else y, scale

    def forward(self, x: Tensor, **fused: Any) -> Tensor:
        y, scale = self.unscaled(x, **fused)
        y = y.mul_(scale.to(y.dtype))
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)

    def added_to(self, residual: Tensor, x: Tensor, **fused: Any) -> Tensor:
        """Return `residual` plus the layer's output, scaling and adding in one op."""
        y, scale = self.unscaled(x, **fused)
        y = torch.addcmul(residual, y, scale.to(y.dtype), out=y)
        return (y if self.bias is None else y.add_(self.bias)).to(residual.dtype)

    def unpacked(self) -> nn.Module:
        return W8A8Linear(self.weight, self.bias, self.scales)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pack_rounded, (self.weight, self.bias, self.scales)


def _pack_rounded(weight: Tensor, bias: Tensor | None, scales: Tensor) -> PackedW8A8:
    """Unpickle a `PackedW8A8`. This CPU may allow fewer bits than the CPU that pickled it."""
    return PackedW8A8(W8A8Linear(weight, bias, scales))


class PaddedLinear(nn.Linear):
    """An `nn.Linear` with an unpacked weight, whose input is padded as a packed layer's is."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_padded(x))[: len(x)]


def pack(weight: Tensor) -> Tensor:
    """Return a copy of a linear layer's weight in the layout that oneDNN prefers on this CPU."""
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [_USUAL_ROWS, weight.shape[1]])
    return _onednn._reorder_linear_weight(weight, _USUAL_ROWS)


def can_pack(weight: Tensor) -> bool:
    if type(weight) is not nn.Parameter or not weight.is_cpu:  # torchao's tensors are subclasses
        return False
    if weight.dtype == torch.int8:
        return True  # `W8A8Linear` has tried the product
    return weight.dtype in (torch.float32, torch.bfloat16) and _has_product(weight.dtype)
