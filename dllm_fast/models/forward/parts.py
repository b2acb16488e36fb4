"""Rows of several lengths in one pass. They lie end to end, and only attention parts them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    """Rows of one length. A forward with a `together` method takes a list of these."""

    input_ids: Tensor  # [B, L]
    positions: Tensor  # [B, G]
    window: Tensor | None = None  # [B, W]
    slots: Sequence[int] = ()
    cache: Any = None  # from the forward's `with_cache`


def join(parts: Sequence[Tensor]) -> Tensor:
    """[B, W, ...] each, to [N, ...]."""
    flat = [part.flatten(0, 1) for part in parts]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def split(x: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """[N, ...] to views [B, W, ...], a view for each [B, W] of `like`."""
    pieces = x.split([shape.numel() for shape in like])
    return [piece.unflatten(0, shape.shape) for piece, shape in zip(pieces, like, strict=True)]


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """[B, L, ...] and [B, G] to [B, G, ...]."""
    index = rows.reshape(*rows.shape, *[1] * (x.ndim - 2))
    return x.gather(1, index.expand(-1, -1, *x.shape[2:]))


def places(input_ids: Tensor) -> Tensor:
    return torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
