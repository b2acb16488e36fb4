"""The kernels take raw addresses, so these must hold data, and an output must have its own."""

import functools
import itertools
from collections.abc import Mapping

from torch import Tensor

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides, and bytes an element


@functools.lru_cache(maxsize=256)
def _extent(layout: _Layout) -> int:
    """Bytes from the start of the first element to the end of the last."""
    sizes, strides, itemsize = layout
    return itemsize * (1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True)))


def _runs(layout: _Layout, start: int = 0) -> list[tuple[int, int]]:
    """The byte ranges of the elements; a contiguous last dimension makes one range."""
    sizes, strides, itemsize = layout
    steps = [[i * s for i in range(n)] for n, s in zip(sizes[:-1], strides[:-1], strict=True)]
    length = sizes[-1] if strides[-1] == 1 else 1
    steps.append([i * strides[-1] for i in range(sizes[-1] // length)])
    starts = (start + itemsize * sum(place) for place in itertools.product(*steps))
    return [(first, first + itemsize * length) for first in starts]


@functools.lru_cache(maxsize=256)
def _overlaps_itself(layout: _Layout) -> bool:
    return any(b[0] < a[1] for a, b in itertools.pairwise(sorted(_runs(layout))))


@functools.lru_cache(maxsize=256)
def _overlap(first: _Layout, second: _Layout, distance: int) -> bool:
    """Whether two views share a byte. Columns of one buffer interleave, but share none."""
    ends = [float("-inf")] * 2
    views = _runs(first), _runs(second, distance)
    for (start, end), view in sorted((run, i) for i, runs in enumerate(views) for run in runs):
        if start < ends[1 - view]:
            return True
        ends[view] = max(ends[view], end)
    return False


def check_storage(name: str, x: Tensor) -> tuple[int, int, _Layout]:
    """Where `x`, which is not empty, starts and ends, and its layout."""
    layout = x.shape, x.stride(), x.itemsize
    extent, held = _extent(layout), x.untyped_storage().nbytes()
    if x.storage_offset() * layout[2] + extent > held:
        raise ValueError(
            f"{name} has shape {list(x.shape)} but its storage holds only {held} bytes; "
            "it was freed or resized"
        )
    start = x.data_ptr()
    return start, start + extent, layout


def check_memory(written: Mapping[str, Tensor], read: Mapping[str, Tensor | None]) -> None:
    seen = [(name, *check_storage(name, x)) for name, x in read.items() if x is not None]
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
