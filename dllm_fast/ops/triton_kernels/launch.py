"""Kernels that are specialised on nothing but their constants and the type of the logits.

So no step of a decode waits for a compiler. Aligned and unaligned rows run one binary, and get the
same bits. And a launch can skip Triton's search for the right binary, which is most of its cost.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor
from triton.language import constexpr


class Kernel:
    """A decorator. The function's constants come after its other parameters."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        variables = [p.name for p in parameters if p.annotation is not constexpr]
        self.jitted = triton.jit(function, do_not_specialize=variables)
        self.binaries: dict[tuple, Any] = {}

    def launch(
        self, grid: tuple[int, int], warps: int, logits: Tensor, arguments: tuple, *constants: int
    ) -> None:
        """On the current device, which must be that of `logits`."""
        key = logits.get_device(), logits.dtype, warps, constants
        if (binary := self.binaries.get(key)) is None:  # the interpreter never has one
            options = {"num_warps": warps, "enable_fp_fusion": True}
            self.binaries[key] = self.jitted[grid](*arguments, *constants, **options)
        else:
            binary[(*grid, 1)](*arguments, *constants)
