"""The arguments that every backend receives, and the checks on their tensors.

kernels.h has the same structures for C++.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# The position in each tuple is the value of the C++ enum.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ORDERS = ("confidence", "margin", "entropy", "random")

MAX_LENGTH = 4096
MAX_VOCAB = 2**30
MAX_SEED = 2**63 - 1
MAX_SUPPRESSED = 8
NO_THRESHOLD = math.inf


class Rule(NamedTuple):
    """The rule for which positions are committed first, and which tokens they may get.

    The fields are the arguments of `unmask_step` with the same names. A `mask_id` of -1 is none.
    """

    order: str = "confidence"
    block_length: int = MAX_LENGTH
    threshold: float | Tensor = NO_THRESHOLD  # or [B] float32
    mask_id: int = -1
    banned: tuple[int, ...] = ()
    deferred: tuple[int, ...] = ()

    @property
    def suppressed(self) -> tuple[int, ...]:
        """The ids that are left out of the softmax that ranks, with the deferred ids first."""
        return self.deferred + self.banned

    @property
    def fallback_id(self) -> int:
        """The token that a position gets when it has nothing to choose from."""
        token = 0
        while token == self.mask_id or token in self.banned or token in self.deferred:
            token += 1
        return token


class Sampling(NamedTuple):
    """How a position gets its token. The fields are arguments of `unmask_step` and `sample`."""

    temperature: float | Tensor = 0.0  # or [B] float32
    top_p: float | Tensor = 1.0  # or [B] float32; 1 keeps every token
    top_k: int | Tensor = 0  # or [B] int64; 0 keeps every token; an int is less than the vocabulary
    rank_tempered: bool = False
    seed: int | Tensor = 0  # or [B] int64
    offset: int | Tensor = 0  # or [B] int64
    top_k_first: bool = False

    @property
    def tempered(self) -> bool:
        """Whether any row may have a temperature. A tensor is not read, since that would wait."""
        return isinstance(self.temperature, Tensor) or self.temperature > 0

    @property
    def has_top_p(self) -> bool:
        return isinstance(self.top_p, Tensor) or self.top_p < 1

    @property
    def filtered(self) -> bool:
        return self.has_top_p or isinstance(self.top_k, Tensor) or self.top_k > 0

    @property
    def needs_draw(self) -> bool:
        """Whether a temperature or a filter is set, so that the greedy scan is not enough."""
        return self.tempered or self.filtered


class Samples(NamedTuple):
    """Each position's token, the token's probability and, if it was asked for, the entropy."""

    token: Tensor
    probability: Tensor
    entropy: Tensor | None = None


class Step(NamedTuple):
    """All that a backend needs for one step, but the logits. It writes the first three tensors."""

    tokens: Tensor  # [B, G] int64
    unmask_step: Tensor  # [B, G] int64
    trace: Tensor  # [B, G] float32
    k: int | Tensor  # or [B] int64
    step: int | Tensor  # or [B] int64
    rule: Rule
    sampling: Sampling = Sampling()
    unconditional: Tensor | None = None  # like the logits; None without guidance
    guidance: float = 0.0


def check_logits(logits: Tensor) -> None:
    if not isinstance(logits, Tensor):
        raise ValueError(f"logits must be a tensor, got {type(logits).__name__}")
    if logits.dtype not in DTYPES:
        raise ValueError(f"logits must be float32, bfloat16 or float16, got {logits.dtype}")
    if logits.ndim == 0 or not 0 < logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"logits must end in a vocabulary of 1 to 2^30 entries, got shape {list(logits.shape)}"
        )


def check_tensor(
    name: str, x: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(x, Tensor):
        got = type(x).__name__
    elif x.shape != shape or x.dtype != dtype or x.device != device:
        got = f"{list(x.shape)} {x.dtype} on {x.device}"
    else:
        return
    raise ValueError(f"{name} must be a {list(shape)} {dtype} tensor on {device}, got {got}")


def detached(x: Tensor) -> Tensor:
    """Return `x.detach()`, but without its microsecond where no gradient is recorded."""
    return x.detach() if x.requires_grad else x


def as_rows(logits: Tensor) -> Tensor:
    """Return logits [..., V] as [B, G, V] with a contiguous vocabulary, copying only if needed."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    if logits.ndim == 3:
        return logits
    return logits.flatten(0, -3) if logits.ndim > 3 else logits[(None,) * (3 - logits.ndim)]


# The kernels take raw addresses. So the checks below make sure that every tensor's storage holds
# its elements, and that no output shares memory with another tensor.
_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides, and bytes an element


@functools.lru_cache(maxsize=256)
def _extent(layout: _Layout) -> int:
    """Return the bytes from the start of the first element to the end of the last."""
    sizes, strides, itemsize = layout
    return itemsize * (1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True)))


def _byte_ranges(layout: _Layout, start: int = 0) -> list[tuple[int, int]]:
    """Return the byte ranges of the elements. A contiguous last dimension makes one range."""
    sizes, strides, itemsize = layout
    steps = [[i * s for i in range(n)] for n, s in zip(sizes[:-1], strides[:-1], strict=True)]
    length = sizes[-1] if strides[-1] == 1 else 1
    steps.append([i * strides[-1] for i in range(sizes[-1] // length)])
    starts = (start + itemsize * sum(place) for place in itertools.product(*steps))
    return [(first, first + itemsize * length) for first in starts]


@functools.lru_cache(maxsize=256)
def _overlaps_itself(layout: _Layout) -> bool:
    return any(b[0] < a[1] for a, b in itertools.pairwise(sorted(_byte_ranges(layout))))


@functools.lru_cache(maxsize=256)
def _overlap(first: _Layout, second: _Layout, distance: int) -> bool:
    """Return whether two views share a byte, where the second starts `distance` bytes later.

    Comparing their extents is not enough: columns of one buffer interleave, but share nothing.
    """
    ends = [float("-inf")] * 2
    views = _byte_ranges(first), _byte_ranges(second, distance)
    for (start, end), view in sorted((run, i) for i, runs in enumerate(views) for run in runs):
        if start < ends[1 - view]:
            return True
        ends[view] = max(ends[view], end)
    return False


def check_storage(name: str, x: Tensor) -> tuple[int, int, _Layout]:
    """Check that the storage of a non-empty tensor holds all of its elements.

    Returns the addresses at which the tensor starts and ends, and its layout.
    """
    layout = x.shape, x.stride(), x.itemsize
    extent = _extent(layout)
    held = x.untyped_storage().nbytes()
    if x.storage_offset() * layout[2] + extent > held:
        raise ValueError(
            f"{name} has shape {list(x.shape)} but its storage holds only {held} bytes; "
            "it was freed or resized"
        )
    start = x.data_ptr()
    return start, start + extent, layout


def check_memory(written: Mapping[str, Tensor], read: Mapping[str, object]) -> None:
    """Check each tensor's storage, and that no written tensor overlaps itself or another tensor."""
    seen = [(name, *check_storage(name, x)) for name, x in read.items() if isinstance(x, Tensor)]
    for name, x in written.items():
        start, end, layout = check_storage(name, x)
        if _overlaps_itself(layout):
            raise ValueError(
                f"{name} is written in place, so it can't be an expanded or overlapping view; "
                "clone it"
            )
        for other, its_start, its_end, its_layout in seen:
            near = start < its_end and its_start < end
            if near and _overlap(layout, its_layout, its_start - start):
                raise ValueError(
                    f"{name} is written in place, so it can't share memory with {other}; "
                    "clone one of them"
                )
        seen.append((name, start, end, layout))
