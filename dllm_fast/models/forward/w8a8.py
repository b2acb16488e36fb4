"""Products of int8 weights and int8 activations, both rotated, each row with a scale of its own."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.ops import cpu_layers
from dllm_fast.ops.rounding import round_rotated

TOP = 127  # of a weight, and of an activation but on some CPUs
_FEWEST_ROWS = 32  # on a GPU, where `_int_mm` refuses 16 or fewer
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int32, device="cpu")


def onednn_product(
    x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """uint8 [N, K] by packed int8 [K, M], times `scale` [M] and plus `bias` [M]."""
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, 0, packed, scale, _NO_ZERO_POINT, bias, 1.0, 0, dtype, "none", [], ""
    )


@functools.cache
def activation_top(device: torch.device) -> int:
    """The largest activation whose products `device` gets right.

    A CPU without VNNI adds two products in 16 bits, where 2 x 255 x 127 saturates. One operand must
    lose a bit, and rotated activations miss it less than weights do. oneDNN is asked and not the
    CPU, since it can be told to leave features unused. A CPU that lacks the product raises.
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
    # Some rows at a time, since the plain form takes float32 copies.
    values, scales = zip(*(round_rotated(rows, TOP) for rows in weight.split(2048)), strict=True)
    return torch.cat(values), torch.cat(scales)


class W8A8Linear(nn.Module):
    """The form for a GPU or the compiler, which fuses the rounding into the ops around it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> None:
        """A weight that comes with its `scales` is rotated and rounded already."""
        super().__init__()
        if scales is None:
            weight, scales = _round_weight(weight)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = nn.Parameter(scales.flatten(), requires_grad=False)
        self.bias, self.top = bias, activation_top(weight.device)

    def forward(self, x: Tensor) -> Tensor:
        rows, (values, scale) = x.shape[0], round_rotated(x, self.top)
        if x.is_cuda and rows < _FEWEST_ROWS:
            values = F.pad(values, (0, 0, 0, _FEWEST_ROWS - rows))
        if self.top == TOP:
            sums = torch._int_mm(values, self.weight.T).narrow(0, 0, rows)
        else:  # there `_int_mm` is a plain loop, or saturates
            sums = values.float() @ self.weight.T.float()
        y = sums * self.scales * scale
        return (y if self.bias is None else y + self.bias).to(x.dtype)
