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
            self._starts = torch.arange(rows * kv_heads, device=like.device).view(rows, -1) * length

    def attention(
        self, slots: Sequence[int], window: Tensor | None
    ) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        """For one pass: write its keys and values at `window` [B, W], then attend to whole rows."""
        runs = list(_runs(slots))
        if window is not None:  # where each of its heads lies in a layer's keys, as rows of `size`
            starts = torch.cat([self._starts[held] for _, held in runs])
            targets = (starts[:, None] + window[..., None]).flatten()  # of [B, W, kv_heads]

        def layer_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self._kept[layer]
            for kept, fresh in ((keys, k), (values, v)):
                if window is not None:
                    kept.flatten(0, 2).index_copy_(0, targets, fresh.flatten(0, 2))
                else:
                    for rows, held in runs:
                        kept[held] = fresh[rows].transpose(1, 2)
            parts = [attend(q[rows], keys[held], values[held]) for rows, held in runs]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return layer_attention
