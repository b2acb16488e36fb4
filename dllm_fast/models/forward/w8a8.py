"""Products of int8 weights and int8 activations. Each row of either has a scale of its own."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_ROWS = 32  # on a GPU, where `_int_mm` refuses 16 or fewer


def round_rows(x: Tensor, top: int = 127) -> tuple[Tensor, Tensor]:
    """[N, K] as int8 in -top..top, and the float32 scales [N, 1] that bring it back."""
    largest = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))  # `abs` copies
    scale = largest.float().clamp(min=1e-30) / top
    inverse = scale.reciprocal()
    scaled = x * inverse if x.dtype == torch.float32 else x.float().mul_(inverse)  # one copy
    return scaled.round_().to(torch.int8), scale


def onednn_product(
    x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """uint8 [N, K] by packed int8 [K, M], times `scale` [M] and plus `bias` [M]."""
    zeros = torch.zeros(1, dtype=torch.int32)
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, packed, scale, zeros, bias, 1.0, 0, dtype, "none", [], ""
    )


@functools.cache
def cpu_weight_top() -> int:
    """The largest weight whose products this CPU gets right.

    Without VNNI, two products are added in 16 bits, and 2 x 255 x 127 saturates; 2 x 255 x 63
    doesn't. oneDNN is asked and not the CPU, since it can be told to leave features unused.
    """
    if not torch.backends.mkldnn.is_available():
        return 127
    x, weight = (
        torch.full((64, 64), 255, dtype=torch.uint8, device="cpu"),
        torch.full((64, 64), 127, dtype=torch.int8, device="cpu"),
    )
    packed = torch.ops.onednn.qlinear_prepack(weight, [64, 64])
    found = onednn_product(x, packed, torch.ones(64), None, torch.float32)
    return 127 if (found == 64 * 255 * 127).all() else 63


class W8A8Linear(nn.Module):
    """The form for a GPU or the compiler, which fuses the scaling into the ops around it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        top = cpu_weight_top() if weight.is_cpu else 127
        # Some rows at a time, since rounding takes a float32 copy.
        values, scales = zip(*(round_rows(rows, top) for rows in weight.split(256)), strict=True)
        self.weight = nn.Parameter(torch.cat(values), requires_grad=False)
        self.scale = nn.Parameter(torch.cat(scales).flatten(), requires_grad=False)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        rows, (values, scale) = x.shape[0], round_rows(x)
        if x.is_cuda and rows < _FEWEST_ROWS:
            values = F.pad(values, (0, 0, 0, _FEWEST_ROWS - rows))
        y = torch._int_mm(values, self.weight.T).narrow(0, 0, rows) * self.scale * scale
        return (y if self.bias is None else y + self.bias).to(x.dtype)
