"""One query's keys and values: allocated once, and written in place."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B, W, heads, size] over keys and values [B, kv_heads, L, size], to the shape of `q`.

    With no mask, torch is free to pick its fastest kernel.
    """
    grouped = q.shape[2] != k.shape[1]
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=grouped).transpose(
        1, 2
    )


def _runs(slots: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Rows of a batch whose slots are neighbours, and those slots. They make one view."""
    first = 0
    for i in range(1, len(slots) + 1):
        if i == len(slots) or slots[i] != slots[i - 1] + 1:
            yield slice(first, i), slice(slots[first], slots[i - 1] + 1)
            first = i


class KeysAndValues:
    def __init__(
        self, layers: int, rows: int, kv_heads: int, length: int, size: int, *, like: Tensor
    ) -> None:
        with torch.inference_mode(False):
            self._kept = like.new_empty(layers, 2, rows, kv_heads, length, size)  # keys are rotated

    def attention(
        self, slots: Sequence[int], window: Tensor | None
    ) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        """For one pass: write its keys and values at `window` [B, W], then attend to whole rows."""
        runs = list(_runs(slots))

        def layer_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            parts = []
            for rows, held in runs:
                keys, values = self._kept[layer, :, held]
                for kept, fresh in ((keys, k[rows]), (values, v[rows])):
                    fresh = fresh.transpose(1, 2)
                    if window is None:
                        kept.copy_(fresh)
                    else:
                        kept.scatter_(2, window[rows, None, :, None].expand_as(fresh), fresh)
                parts.append(attend(q[rows], keys, values))
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return layer_attention
