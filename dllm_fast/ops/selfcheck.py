"""Checks in a few seconds that one backend gives right results on this machine."""

from typing import Any

import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.ops.step import DTYPES

# One step for each of DTYPES; between them they reach every kernel.
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"order": "confidence"},
    {"order": "margin", "temperature": 0.7, "top_p": 0.9, "top_k": 50, "seed": 0},
    {"order": "entropy", "guidance": 1.0},
)


def _step(logits: Tensor, settings: dict[str, Any], backend: str) -> list[Tensor]:
    tokens = torch.zeros(logits.shape[:2], dtype=torch.int64, device=logits.device)
    when = torch.full_like(tokens, -1)
    k = torch.tensor([1, 2], device=logits.device)
    settings = settings | {"mask_id": 5, "unconditional": logits.flip(0)}
    ops.unmask_step(logits, tokens, when, k, 3, backend=backend, **settings)
    return [tokens.cpu(), when.cpu()]


def _sample(logits: Tensor, backend: str) -> list[Tensor]:
    """Sample one row greedily and one with a temperature."""
    temperature = torch.tensor([0, 0.7], device=logits.device)
    results = ops.sample(logits, temperature, top_k=50, seed=0, entropy=True, backend=backend)
    return [x.cpu().double() for x in results if x is not None]


def find_fault(backend: str, device: torch.device) -> str | None:
    """Return a description of the first thing that a backend gets wrong, or None.

    Probabilities are compared with float64, and draws with the reference backend on the CPU.
    """
    generator = torch.Generator().manual_seed(0)
    for dtype, settings in zip(DTYPES, _SETTINGS, strict=True):
        logits = (3 * torch.randn(2, 4, 9008, generator=generator)).to(dtype)
        exact, argmax = logits.double().softmax(-1).max(-1)
        try:
            confidence, token = (x.cpu() for x in ops.confidence(logits.to(device), backend))
            log_p = ops.log_probability(logits.to(device), argmax.to(device), backend).cpu()
            step = _step(logits.to(device), settings, backend)
            samples = _sample(logits.to(device), backend)
        except Exception as error:  # a backend that claims a device and then fails is a finding
            return f"{type(error).__name__}: {error}"
        if not (
            torch.allclose(confidence.double(), exact, rtol=1e-5, atol=0) and token.equal(argmax)
        ):
            return f"confidence of {dtype} logits"
        if not torch.allclose(log_p.double(), exact.log(), rtol=1e-5, atol=0):
            return f"log_probability of {dtype} logits"
        if not all(map(torch.equal, step, _step(logits, settings, "torch"))):
            return f"the {settings['order']} step on {dtype} logits"
        if not all(map(torch.allclose, samples, _sample(logits, "torch"))):
            return f"sample of {dtype} logits"
    return None
