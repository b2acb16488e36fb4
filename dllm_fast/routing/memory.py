"""Refuse a request whose own arrays can't fit, and know a failed allocation."""

import functools
import os
import resource
from pathlib import Path

_CONFIDENCE = 4  # bytes, as float32
_TOKEN = 24  # bytes: in the row's list, its tensor, and the result's list
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class NoRoom(MemoryError):
    """Not even one row fits. The message says what to lower."""


def check_memory(placements: int, passes: int, steps: int, gen_length: int, length: int) -> None:
    """Each placement has a trace by passes while it decodes, and one by steps in the result."""
    need = placements * (_CONFIDENCE * gen_length * (passes + steps + 1) + _TOKEN * length)
    if need > (limit := host_memory()):
        raise ValueError(
            f"the traces and rows of {placements:,} placements, {steps:,} steps and gen_length "
            f"{gen_length:,} need {need / 2**30:,.1f} GiB, and this process may use "
            f"{limit / 2**30:,.1f}; use fewer examples, positions or steps"
        )


def host_memory() -> int:
    """The most that this process could ever hold, in bytes."""
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return _installed() if allowed == resource.RLIM_INFINITY else min(allowed, _installed())


@functools.cache
def _installed() -> int:
    texts = [Path(path).read_text() for path in _CGROUP_LIMITS if os.access(path, os.R_OK)]
    container = [int(text) for text in texts if text.strip().isdecimal()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container])


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a bare RuntimeError."""
    signs = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
