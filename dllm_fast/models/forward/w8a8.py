"""Products of int8 weights and int8 activations, each row with a scale of its own.

Both are rotated before they are rounded; `ops.rounding` says why.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.ops import cpu_layers
from dllm_fast.ops.rounding import round_rotated

TOP = 127  # the largest int8 weight, and the largest activation except on some CPUs
_FEWEST_ROWS = 32  # on a GPU, where `_int_mm` refuses 16 or fewer
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int32, device="cpu")


def onednn_product(
    x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiply uint8 [N, K] by packed int8 [K, M], then by `scale` [M], and add `bias` [M]."""
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, 0, packed, scale, _NO_ZERO_POINT, bias, 1.0, 0, dtype, "none", [], ""
    )


@functools.cache
def activation_top(device: torch.device) -> int:
    """Return the largest int8 activation whose products `device` gets right.

    A CPU without VNNI adds two products in 16 bits, where 2 x 255 x 127 saturates. One operand must
    then lose a bit, and rotated activations suffer less from that than weights do. This function
    tries a product instead of reading the CPU's features, since oneDNN can be told to leave
    features unused. It raises on a CPU that lacks the product.
    """
    if device.type != "cpu":
        return TOP
    x = torch.full((64, 64), 255, dtype=torch.uint8, device=device)
    packed = torch.ops.onednn.qlinear_prepack(torch.full_like(x, TOP, dtype=torch.int8), [64, 64])
    found = onednn_product(x, packed, torch.ones(64), None, torch.float32)
    return TOP if (found == 64 * 255 * TOP).all() else TOP // 2


def _round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.is_cpu:
        return cpu_layers.round_rotated(weight, TOP)
    # Round some rows at a time, since rounding in PyTorch makes float32 copies.
    values, scales = zip(*(round_rotated(rows, TOP) for rows in weight.split(2048)), strict=True)
    return torch.cat(values), torch.cat(scales)


class W8A8Linear(nn.Module):
    """A linear layer that multiplies in int8, for a GPU or the compiler.

    The compiler fuses the rounding into the ops around it. A CPU without the compiler uses
    `onednn.PackedW8A8` instead.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> None:
        """Rotate and round `weight`, unless it comes with `scales` and so is int8 already."""
        super().__init__()
        if scales is None:
            weight, scales = _round_weight(weight)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = nn.Parameter(scales.flatten(), requires_grad=False)
        self.bias = bias
        self.top = activation_top(weight.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        values, scale = round_rotated(x, self.top)
        if x.is_cuda and rows < _FEWEST_ROWS:
            values = F.pad(values, (0, 0, 0, _FEWEST_ROWS - rows))
        if self.top == TOP:
            sums = torch._int_mm(values, self.weight.T).narrow(0, 0, rows)
        else:  # on a CPU without VNNI, `_int_mm` is a plain loop, or saturates
            sums = values.float() @ self.weight.T.float()
        y = sums * self.scales * scale
        return (y if self.bias is None else y + self.bias).to(x.dtype)
