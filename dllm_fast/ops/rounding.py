"""Rotates rows and quantises them to int8, in PyTorch. `cpu_layers.round_rotated` is the kernel.

Real models have a few very large channels, and a row's one scale can't fit both those and the
rest. An orthogonal Hadamard matrix H spreads each channel over 64, and changes no product:
(x H)(w H)^T = x w^T.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ROTATED = 64  # channels that one Hadamard matrix mixes


def padded_width(width: int) -> int:
    return width + -width % ROTATED


def round_rotated(x: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Rotate the rows of `x`, [N, K], and return them as int8 in -top..top, with scales [N, 1].

    Rows are first padded with zeros to `padded_width`. The rotation is six rounds of sums and
    differences, with no product that a compiler would have to leave to a library.
    """
    rows, width = x.shape[0], padded_width(x.shape[1])
    x = (x if width == x.shape[1] else F.pad(x, (0, width - x.shape[1]))).float()
    sign = torch.arange(1.0, -2.0, -2.0, device=x.device).unsqueeze(1)
    for apart in (1, 2, 4, 8, 16, 32):
        low, high = x.reshape(rows, width // (2 * apart), 2, apart).chunk(2, 2)
        x = low + high * sign
    x = x.flatten(1)
    step = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / top
    return (x * step.reciprocal()).round().to(torch.int8), step / 8  # H / 8 is orthogonal
