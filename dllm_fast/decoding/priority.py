"""A user's order: a function that gives each answer position its priority."""

from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast.declare import function_name
from dllm_fast.decoding.sampler import Order


class View(NamedTuple):
    """What an order is shown, [B, W] each."""

    confidence: Tensor  # of a mask's token, and elsewhere the trace; 0 where there is no softmax
    tokens: Tensor  # committed, or those that would be
    masked: Tensor


class Priority:
    """One query's use of the function. It equals no other, so queries never share a call."""

    def __init__(self, function: Order, length: int) -> None:
        self._function, self._length = function, length
        self._whole: dict[int, list[Tensor]] = {}  # each answer's latest view, by its first cell

    def __call__(self, view: View, cells: Tensor, offsets: Tensor) -> Tensor:
        """For windows [B, W] that start at `cells`, and at `offsets` in their answers.

        Around a window the function sees the last pass over the whole answer. That one began the
        window's block, or came later, so nothing around it has been committed since.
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
