"""Calls a user's `order` function, which gives each answer position its priority."""

from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast.declare import function_name
from dllm_fast.decoding.sampler import Order


class View(NamedTuple):
    """The arguments of an order function, each [B, W]."""

    confidence: Tensor  # of the proposed token at a mask, or else the trace; 0 with no softmax
    tokens: Tensor  # the committed token, or at a mask the proposed token
    masked: Tensor


class Priority:
    """Wraps an order function for one query. No two are equal, so queries never share a call."""

    def __init__(self, function: Order, length: int) -> None:
        self._function, self._length = function, length
        self._whole: dict[int, list[Tensor]] = {}  # each answer's latest view, by its first cell

    def __call__(self, view: View, cells: Tensor, offsets: Tensor) -> Tensor:
        """Return the priorities of windows [B, W] that start at `cells` of the token pool.

        `offsets` are the windows' starts within their answers. Outside a window, the function sees
        the last pass over the whole answer. That pass began the window's block, or came later, so
        nothing outside the window has been committed since.
        """
        rows, width = view.masked.shape
        for row, (cell, offset) in enumerate(zip(cells.tolist(), offsets.tolist(), strict=True)):
            if width == self._length:
                self._whole[cell] = [x[row].clone() for x in view]
            else:
                for whole, x in zip(self._whole[cell - offset], view, strict=True):
                    whole[offset : offset + width] = x[row]
        answers = [self._whole[first] for first in (cells - offsets).tolist()]
        priority = self._function(*map(torch.stack, zip(*answers, strict=True)))

        name, shape = f"the order {function_name(self._function)}", [rows, self._length]
        if not isinstance(priority, Tensor) or list(priority.shape) != shape:
            got = list(priority.shape) if isinstance(priority, Tensor) else type(priority).__name__
            raise ValueError(f"{name} must return a tensor [B, G], here {shape}; got {got}")
        priority = priority.to(cells.device, torch.promote_types(priority.dtype, torch.float32))
        if (priority.isnan() & torch.stack([masked for *_, masked in answers])).any():
            raise ValueError(f"{name} returned NaN for a masked position")
        return priority.gather(1, offsets[:, None] + torch.arange(width, device=cells.device))
