"""The largest softmax probability of each row, and its token."""

import torch
from torch import Tensor

from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.memory import check_storage
from dllm_fast.ops.step import as_rows, check_logits


def confidence(logits: Tensor, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """`logits.float().softmax(-1).max(-1)` in one read of the logits.

    Args:
        logits: [..., V] in float32, bfloat16 or float16.
        backend: "torch", "cpu", "triton" or "cuda". None is "cpu" for CPU tensors, "triton" for
            CUDA tensors and "torch" for any other.

    Returns:
        The confidence, [...] float32, and the first argmax, [...] int64. A row with a NaN, a
        +inf or nothing but -inf has no softmax: its confidence is NaN and its token 0.

    >>> confidence(torch.tensor([[1.0, 3.0, 4.0]]).log())
    (tensor([0.5000]), tensor([2]))
    """
    check_logits(logits)
    return torch.ops.dllm_fast.confidence(logits.detach(), backend)


def _outputs(logits: Tensor, backend: str | None = None) -> tuple[Tensor, Tensor]:
    shape = logits.shape[:-1]
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _run(logits: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    implementation = get_backend(backend, logits.device)
    out, token = _outputs(logits)
    if out.numel():
        check_storage("logits", logits)
        rows = as_rows(logits)
        implementation.confidence(rows, out.view(rows.shape[:2]), token.view(rows.shape[:2]))
    return out, token


torch.library.define("dllm_fast::confidence", "(Tensor logits, str? backend) -> (Tensor, Tensor)")
torch.library.impl("dllm_fast::confidence", "default", _run)
torch.library.register_fake("dllm_fast::confidence", _outputs)
