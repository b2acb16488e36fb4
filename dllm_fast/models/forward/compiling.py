"""`torch.compile`, set up to round as the official models do and never to fall back."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.notices import announce

_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # else fused ops skip the casts back to bfloat16
    "pattern_matcher": False,  # else a product and its residual become one addmm, rounded once
    "deterministic": True,  # else a reduction's block size is picked by timing, and ranks disagree
}


def compile_rowwise(method: Any) -> Callable[..., Any]:
    """Compile `method(module, *tensors)` for tensors whose first dimension alone varies.

    Dynamo allows eight graphs for each code object, and with `fullgraph` running out is an error.
    So each call of this function compiles its own copy of the method's code. A copy needs two
    graphs: one for a single row, and one for more rows.
    """
    own = types.FunctionType(method.__code__.replace(), method.__globals__, method.__name__)
    compiled = torch.compile(own, fullgraph=True, dynamic=False, options=_OPTIONS)
    ready = False

    def run(module: nn.Module, *tensors: Tensor) -> Any:
        nonlocal ready
        rows = [tensor.detach() for tensor in tensors]  # Dynamo would guard on a view's base
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if ready:
            return compiled(module, *rows)
        with announce(f"Compiling {method.__qualname__}"):
            result = compiled(module, *rows)
        ready = True
        return result

    return run
