"""Random logits, and a clock with a cold cache, for timing the ops."""

import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import Work, medians
from dllm_fast import ops
from dllm_fast.ops.backends import get_backend

CPU_STEP = 5, 64, 126464  # five placements, at LLaDA's vocabulary
LLADA2_STEP = 4, 32, 157184


def backends_on(device: str) -> list[str]:
    """Return the backends to measure. Where nvcc exists, a missing CUDA backend is an error."""
    if device == "cpu":
        return ["cpu"]
    try:
        get_backend("cuda", torch.device(device))
    except ValueError:
        if shutil.which("nvcc"):
            raise
        return ["triton"]
    return ["triton", "cuda"]


class Bench:
    """Normal bfloat16 logits of `shape`, and the tensors of a step in which all are masked."""

    def __init__(self, shape: Sequence[int], device: str, spread: float = 3) -> None:
        self.device, self.on_gpu, self.spread = device, device == "cuda", spread
        self.generator = torch.Generator(device).manual_seed(0)
        self.logits = self.normal(shape)
        self.tokens, self.when = torch.full((2, *shape[:2]), -1, device=device)
        self.trace = torch.empty(*shape[:2], device=device)
        size = 2**28 if self.on_gpu else self.logits.numel() // 2
        self.source, self.target = torch.ones(2, size, device=device)

    def normal(self, shape: Sequence[int]) -> Tensor:
        noise = torch.randn(*shape, device=self.device, generator=self.generator)
        return noise.mul_(self.spread).bfloat16()

    def one_likely_token(self) -> Tensor:
        """Return the logits with one token at each position raised to a p of 0.6 to 0.99."""
        rows, vocab = self.logits.shape[:2], self.logits.shape[2]
        options: dict[str, Any] = dict(device=self.device, generator=self.generator)
        odds = (0.6 + 0.39 * torch.rand(*rows, 1, **options)).logit()
        likely = self.logits.float().logsumexp(-1, keepdim=True) + odds
        return self.logits.scatter(
            -1, torch.randint(vocab, (*rows, 1), **options), likely.bfloat16()
        )

    def step(self, backend: str, **settings: Any) -> Work:
        settings |= dict(mask_id=self.logits.shape[2] - 128, trace=self.trace, seed=0)
        return partial(
            ops.unmask_step, self.logits, self.tokens, self.when, backend=backend, **settings
        )

    def _flush(self) -> None:
        # Reading leaves no dirty lines for the timed work to write back. It also keeps the GPU
        # busy while the host launches, so that the events time the kernels and not Python.
        self.when.fill_(-1)
        self.source.sum()

    def seconds(self, works: Mapping[str, Work], rounds: int | None = None) -> dict[str, float]:
        """Return each work's median time, starting from a cold cache."""
        return medians(works, self.device, rounds or (30 if self.on_gpu else 9), self._flush)

    def bandwidth(self) -> float:
        """Return the bytes a second of a plain read or of a copy, whichever is faster."""
        seconds = self.seconds(
            {"read": self.target.sum, "copy": lambda: self.target.copy_(self.source)}
        )
        return self.source.nbytes * max(1 / seconds["read"], 2 / seconds["copy"])
