"""Rotary position embeddings (RoPE), which pair channel i of a head with channel i + size / 2."""

import torch
from torch import Tensor


def rope_table(positions: Tensor, speeds: Tensor) -> Tensor:
    """Return [N, 2, size]: the cosines twice over, and then the sines, negated and plain."""
    angles = torch.outer(positions, speeds)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((cos, cos, -sin, sin), -1).view(-1, 2, 2 * len(speeds))


def rotate(x: Tensor, rope: Tensor) -> None:
    """Rotate `x`, [N, heads, size], in place and in the type of `rope`, [N, 2, size]."""
    cos, sin = rope.chunk(2, 1)
    wide = x.to(rope.dtype)
    swapped = wide.roll(x.shape[-1] // 2, -1).mul_(sin)
    wide.mul_(cos).add_(swapped)
    if wide is not x:
        x.copy_(wide)


def move(kv: Tensor, rope: Tensor, out: Tensor) -> None:
    """Copy keys and values, [..., tokens, 2, heads, size], to other positions in a row.

    RoPE is a rotation, so a key moves by being rotated through the distance, which `rope`
    [..., 2, size] holds. Unlike `rotate`, this makes no temporary, since `kv` can be large.
    """
    keys, values = kv.unbind(-3)
    moved, copied = out.unbind(-3)
    cos, sin = rope.unsqueeze(-3).chunk(2, -2)
    halves = torch.mul(keys, cos, out=moved).chunk(2, -1)
    for half, other, own in zip(halves, keys.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True):
        half.addcmul_(other, own)
    copied.copy_(values)
