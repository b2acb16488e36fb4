"""Products of FP8 weights and FP8 activations, each row with a scale of its own.

The rounding and the product are those of torchao's row-wise `Float8Tensor`, which a test pins.
"""

import functools

import torch
from torch import Tensor, nn

_FP8 = torch.float8_e4m3fn
_TOP = torch.finfo(_FP8).max


def _round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows [N, K] as FP8, and the float32 scales [N, 1] that restore their values."""
    # The floor comes after the cast, since it is 0 in float16 and a row of zeros would give NaN.
    scale = (x.abs().amax(1, keepdim=True) / _TOP).float().clamp(min=1e-12 / _TOP)
    return (x.float() / scale).clamp(-_TOP, _TOP).to(_FP8), scale  # the cast doesn't saturate


class Fp8Linear(nn.Module):
    """A linear layer that multiplies in FP8.

    The weight is stored as bytes, since pickle can't read FP8 back and `to` would widen it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        # Round some rows at a time, since rounding makes float32 copies.
        values, scales = zip(*map(_round_rows, weight.split(2048)), strict=True)
        self.weight = nn.Parameter(torch.cat(values).view(torch.uint8), requires_grad=False)
        self.scales = nn.Parameter(torch.cat(scales).view(1, -1), requires_grad=False)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        values, scale = _round_rows(x)
        weight = self.weight.view(_FP8).T
        product = functools.partial(
            torch._scaled_mm,
            values,
            weight,
            scale,
            self.scales,
            out_dtype=x.dtype,
            use_fast_accum=True,
        )
        if self.bias is not None and x.dtype == torch.float32:  # the product takes no such bias
            return product() + self.bias
        return product(self.bias)
