"""The token budget, which limits how much runs at once, and the machine's memory behind it."""

import functools
import os
import resource
import sys
from pathlib import Path
from typing import Self

import torch

from dllm_fast.checks import check_int
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model

# The tokens of one pass. A CPU gains nothing once a pass outgrows its caches.
CPU_PASS, GPU_PASS = 2048, 16384
_CPU_TOKENS, _GPU_TOKENS = 2**15, 2**17  # held at once, where memory would allow more
_PATIENCE, _MOST_PATIENCE = 16, 1024  # passes
_CONFIDENCE = 4  # bytes, as float32
_TOKEN = 24  # bytes: in the row's list, its tensor, and the result's list
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class RowTooLarge(MemoryError, torch.OutOfMemoryError):
    """Raised when not even one row fits in memory. The message says what to lower."""


def check_memory(placements: int, passes: int, steps: int, gen_length: int, length: int) -> None:
    """Refuse a request whose traces could never fit in the host's memory.

    Each placement has one trace by passes while it decodes, and another by steps in the result.
    """
    need = placements * (_CONFIDENCE * gen_length * (passes + steps + 1) + _TOKEN * length)
    if need > (limit := host_memory()):
        raise ValueError(
            f"the traces and rows of {placements:,} placements, {steps:,} steps and gen_length "
            f"{gen_length:,} need {need / 2**30:,.1f} GiB, and this process may use "
            f"{limit / 2**30:,.1f}; use fewer examples, positions or steps"
        )


def host_memory() -> int:
    """Return the most bytes that this process could ever hold."""
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return _installed() if allowed == resource.RLIM_INFINITY else min(allowed, _installed())


@functools.cache
def _installed() -> int:
    texts = [Path(path).read_text() for path in _CGROUP_LIMITS if os.access(path, os.R_OK)]
    container = [int(text) for text in texts if text.strip().isdecimal()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container])


class Budget:
    """How many tokens the running rows may hold, and how many one pass may compute.

    Running out of memory lowers them. They double again after some passes with no failure, and each
    time that proves too soon, the wait doubles.
    """

    def __init__(self, tokens: int, per_pass: int, largest_kv_cache: int = sys.maxsize) -> None:
        self.tokens, self.per_pass = self._full = tokens, per_pass
        self._largest_kv_cache = largest_kv_cache
        self._good_passes, self._patience, self._just_raised = 0, _PATIENCE, False

    @classmethod
    def of(cls, model: Model, token_budget: int | None) -> Self:
        device, fitting = torch.device(model.device), sys.maxsize
        if isinstance(model.forward, CachingForward):
            fitting = max(1, _kv_cache_bytes(device) // model.forward.bytes_per_token)
        if token_budget is not None:
            check_int("token_budget", token_budget, 1)
            return cls(int(token_budget), int(token_budget), fitting)
        tokens, per_pass = (
            (_CPU_TOKENS, CPU_PASS) if device.type == "cpu" else (_GPU_TOKENS, GPU_PASS)
        )
        return cls(min(tokens, fitting), per_pass, fitting)

    @property
    def kv_cache(self) -> int:
        """The capacity to give a new KV cache, in tokens."""
        return min(self.tokens, self._largest_kv_cache)

    def for_shared_prompts(self, held: int) -> int:
        """Return the tokens that shared prompts may take while running rows hold `held`.

        They get the rest of the budget, and at least a quarter of it. They lie outside the KV
        cache, so they never get more than a quarter of the largest cache that memory allows.
        """
        return min(max(self.tokens - held, self.tokens // 4), self._largest_kv_cache // 4)

    @property
    def lowered(self) -> bool:
        return (self.tokens, self.per_pass) != self._full

    def lower(self, *, tokens: int | None = None, per_pass: int | None = None) -> None:
        """Lower a limit to half of the size that ran out of memory."""
        if tokens is not None:
            self.tokens = max(1, min(self.tokens, tokens // 2))
        if per_pass is not None:
            self.per_pass = max(1, min(self.per_pass, per_pass // 2))
        if self._just_raised:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._good_passes, self._just_raised = 0, False

    def note_pass(self) -> None:
        """Count a pass, and double lowered limits once enough passes have gone by."""
        self._good_passes += 1
        if self._good_passes >= self._patience and self.lowered:
            self.tokens, self.per_pass = map(min, (2 * self.tokens, 2 * self.per_pass), self._full)
            self._good_passes, self._just_raised = 0, True

    def restore(self) -> None:
        self.tokens, self.per_pass = self._full
        self._patience, self._just_raised = _PATIENCE, False


def _kv_cache_bytes(device: torch.device) -> int:
    """Return the bytes for a KV cache. The rest is for activations, logits and the user."""
    if device.type != "cuda":
        return host_memory() // 4
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused) * 3 // 5
