"""A check of one backend on this machine, in seconds."""

import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.ops.step import DTYPES, ORDERS


def _step(logits: Tensor, order: str, backend: str) -> list[Tensor]:
    tokens = torch.zeros(logits.shape[:2], dtype=torch.int64, device=logits.device)
    unmask_step = torch.full_like(tokens, -1)
    k = torch.tensor([1, 2], device=logits.device)
    ops.unmask_step(logits, tokens, unmask_step, k, 3, order=order, mask_id=5, backend=backend)
    return [tokens.cpu(), unmask_step.cpu()]


def find_fault(backend: str, device: torch.device) -> str | None:
    """Compare confidences with float64, and steps with the reference on the CPU."""
    generator = torch.Generator().manual_seed(0)
    for dtype, order in zip(DTYPES, ORDERS, strict=True):
        logits = (3 * torch.randn(2, 4, 9008, generator=generator)).to(dtype)
        exact, argmax = logits.double().softmax(-1).max(-1)
        try:
            confidence, token = (x.cpu() for x in ops.confidence(logits.to(device), backend))
            step = _step(logits.to(device), order, backend)
        except Exception as error:  # a backend that claims a device and then fails is a finding
            return f"{type(error).__name__}: {error}"
        if not (
            torch.allclose(confidence.double(), exact, rtol=1e-5, atol=0) and token.equal(argmax)
        ):
            return f"confidence of {dtype} logits"
        if not all(map(torch.equal, step, _step(logits, order, "torch"))):
            return f"the {order} step on {dtype} logits"
    return None
