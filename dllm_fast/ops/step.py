"""The checked arguments that every backend receives; kernels.h has the same for C++."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The position in each tuple is the value of the C++ enum.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ORDERS = ("confidence", "margin", "entropy")

MAX_LENGTH = 4096
MAX_VOCAB = 2**30
MAX_SUPPRESSED = 3
NO_THRESHOLD = math.inf


@dataclass(frozen=True)
class Rule:
    order: str = "confidence"
    block_length: int = MAX_LENGTH
    threshold: float = NO_THRESHOLD
    mask_id: int = -1
    banned: tuple[int, ...] = ()
    deferred: tuple[int, ...] = ()

    @property
    def suppressed(self) -> tuple[int, ...]:
        """The kernels' fixed slots: deferred ids first, and -1 where unused."""
        return (*self.deferred, *self.banned, *[-1] * MAX_SUPPRESSED)[:MAX_SUPPRESSED]

    @property
    def spare_id(self) -> int:
        """The token of a position that has nothing to choose from."""
        held_out = (self.mask_id, *self.suppressed)
        return next(i for i in range(len(held_out) + 1) if i not in held_out)


@dataclass(frozen=True)
class Step:
    tokens: Tensor  # [B, G] int64
    unmask_step: Tensor  # [B, G] int64
    trace: Tensor  # [B, G] float32
    k: int | Tensor  # or [B] int64
    step: int | Tensor  # or [B] int64
    rule: Rule


def check_logits(logits: Tensor) -> None:
    if not isinstance(logits, Tensor):
        raise ValueError(f"logits must be a tensor, got {type(logits).__name__}")
    if logits.dtype not in DTYPES:
        raise ValueError(f"logits must be float32, bfloat16 or float16, got {logits.dtype}")
    if logits.ndim == 0 or not 0 < logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"logits must end in a vocabulary of 1 to 2^30 entries, got shape {list(logits.shape)}"
        )


def as_rows(logits: Tensor) -> Tensor:
    """[..., V] as [B, G, V] with a contiguous vocabulary. A view, for all but exotic strides."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    return logits.flatten(0, -3) if logits.ndim > 2 else logits[(None,) * (3 - logits.ndim)]
