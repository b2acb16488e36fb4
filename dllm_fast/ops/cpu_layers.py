"""The CPU kernels that serve our own transformer's layers. None of them is public.

Each function checks its tensors, allocates the results and passes addresses to the extension.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast.ops.backends import cpu_kernels
from dllm_fast.ops.rounding import padded_width
from dllm_fast.ops.step import DTYPES

LARGEST_HEAD = 256  # channels; kLargestHead in kernels/cpu/attention.h


class Norm(NamedTuple):
    """An RMS norm, or a layer norm with no bias if it is `centered`."""

    weight: Tensor
    epsilon: float
    centered: bool = False


class Gate(NamedTuple):
    """A gated activation, activation(gate) * up.

    The gate and up are the two halves of a row, each multiplied by the row's `scale`.
    """

    scale: Tensor  # [N, 1]
    gelu: bool = False  # otherwise the activation is SiLU


class Segment(NamedTuple):
    """Keys and values that are neighbours both in the tensor that holds them and in their row."""

    source: int  # which of the tensors that attention is given
    first_token: int  # in that tensor
    positions: range  # in the row
    shift: int = 0  # how far these keys have moved along the row since RoPE rotated them


class AttentionRow(NamedTuple):
    """One row's queries, which follow those of the row before, and the segments of its keys."""

    queries: int
    position: int  # of the first query. In a sliding window the others must be consecutive.
    segments: Sequence[Segment]


class AttentionTables:
    """The rows of one pass as the kernel's structs, which all of the pass's layers reuse."""

    def __init__(self, rows: Sequence[AttentionRow]) -> None:
        self.shifts = sorted({x.shift for row in rows for x in row.segments} - {0})
        self.queries = 0
        self.tokens_read: dict[int, int] = {}  # for each source, one past the last token
        row_table: list[tuple[int, ...]] = []
        segment_table: list[tuple[int, ...]] = []
        for queries, position, segments in rows:
            row_table.append((self.queries, queries, position, len(segment_table), len(segments)))
            self.queries += queries
            for source, first, positions, shift in segments:
                rotation = self.shifts.index(shift) if shift else -1
                segment_table.append((source, first, len(positions), positions.start, rotation))
                if first < 0:
                    raise ValueError(f"a segment begins at token {first} of its source")
                stop = first + len(positions)
                self.tokens_read[source] = max(self.tokens_read.get(source, 0), stop)
        self.rows = np.array(row_table, np.int64)
        self.segments = np.array(segment_table, np.int64)


def _operand(x: Tensor | None, size: int, dtype: torch.dtype) -> Tensor | None:
    """Return `x` in the type and layout that a kernel reads. Any other size is an error."""
    if x is None or (x.dtype == dtype and x.is_contiguous() and x.numel() == size):
        return x  # between products the caches are cold, and each call of torch takes microseconds
    return x.to(dtype).contiguous().view(size)


def _element_type(x: Tensor) -> int:
    """Return the kernels' code for the type of `x`, and refuse a tensor that they can't read."""
    if not x.is_cpu or x.dtype not in DTYPES:
        raise ValueError(
            f"a model that was loaded on a CPU can't run in {x.dtype} on {x.device}; load it there"
        )
    return DTYPES.index(x.dtype)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def round_rotated(
    x: Tensor,
    top: int,
    zero: int = 0,
    *,
    spare: int = 0,
    norm: Norm | None = None,
    gate: Gate | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate and quantise rows as `rounding.round_rotated` does, and add `zero` to each byte.

    With a `zero` the bytes are unsigned. The result ends with `spare` more rows, which are left
    unwritten. Given a `norm` or a `gate`, the kernel applies it to `x` while reading, and quantises
    the result.
    """
    cpu = cpu_kernels()
    if x.stride(1) != 1:
        x = x.contiguous()
    rows, width = x.shape[0], x.shape[1] // (1 if gate is None else 2)
    gain, epsilon, centered = norm or (None, 0.0, False)
    gate_scale, gelu = gate or (None, False)
    gain = _operand(gain, width, x.dtype)
    gate_scale = _operand(gate_scale, rows, torch.float32)
    threads = torch.get_num_threads()
    padded = padded_width(width)
    values = x.new_empty(rows + spare, padded, dtype=torch.uint8 if zero else torch.int8)
    scale = x.new_empty(rows, 1, dtype=torch.float32)
    workspace = scale.new_empty(threads, padded)
    cpu.extension.round_rotated(
        *(x.data_ptr(), _element_type(x), rows, width, x.stride(0)),
        *(_address(gain), epsilon, centered, _address(gate_scale), gelu),
        *(values.data_ptr(), scale.data_ptr(), top, zero),
        *(workspace.data_ptr(), threads, cpu.isa),
    )
    return values, scale


def apply_rope(
    qkv: Tensor,
    kv_heads: int,
    rope: Tensor,
    scale: Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> None:
    """Rotate the queries and keys of `qkv`, [N, heads + 2 * kv_heads, size], in place.

    Before that, every head is multiplied by its token's `scale`, and the query heads and key heads
    go through their RMS `norms`. `rope` is [N, 2, size], as `models.forward.rope` lays it out.
    """
    cpu = cpu_kernels()
    tokens, all_heads, size = qkv.shape
    if qkv.stride()[1:] != (size, 1) or size % 2 or all_heads <= 2 * kv_heads:
        raise ValueError(f"RoPE needs contiguous heads of an even size, got {list(qkv.shape)}")
    angles = _operand(rope, tokens * 2 * size, torch.float32)
    scale = _operand(scale, tokens, torch.float32)
    gains = [_operand(norm.weight, size, qkv.dtype) for norm in norms] if norms else [None, None]
    cpu.extension.apply_rope(
        *(qkv.data_ptr(), _element_type(qkv), tokens, qkv.stride(0)),
        *(all_heads - 2 * kv_heads, kv_heads, size),
        *map(_address, (angles, scale, *gains)),
        *(norms[0].epsilon if norms else 0.0, torch.get_num_threads(), cpu.isa),
    )


@functools.cache
def has_bfloat16_products() -> bool:
    """Return whether the AVX-512 path multiplies bfloat16 without first widening it."""
    return cpu_kernels().extension.has_bfloat16_products()


def attend(
    q: Tensor,
    sources: Sequence[Tensor],
    tables: AttentionTables,
    rotations: Tensor | None = None,
    reach: int | None = None,
) -> Tensor:
    """Return each query's attention over its row's segments, [N, heads, size].

    Args:
        q: The queries of all rows, [N, heads, size].
        sources: The tensors that the segments lie in, each [tokens, 2, kv_heads, size].
        tables: The rows.
        rotations: RoPE through minus each of `tables.shifts`, [shifts, 2, size].
        reach: If given, a query sees only the keys that are at most this many positions away.
    """
    cpu = cpu_kernels()
    tokens, heads, size = q.shape
    kv_heads = sources[0].shape[2]
    if tokens != tables.queries or q.stride(2) != 1 or heads % kv_heads:
        raise ValueError(f"queries of {list(q.shape)} don't fit the rows or their key heads")
    if size % 2 or size > LARGEST_HEAD:
        raise ValueError(f"a head's size must be even and at most {LARGEST_HEAD}, got {size}")
    for index, read in tables.tokens_read.items():
        kv = sources[index]
        alike = (kv.dtype, kv.shape[1:], kv.stride(3)) == (q.dtype, (2, kv_heads, size), 1)
        if not alike or kv.shape[0] < read:
            raise ValueError(f"keys of {kv.dtype} {list(kv.shape)} don't fit the queries or rows")
    if tables.shifts and rotations is None:
        raise ValueError("keys that have moved need rotations")
    rotations = _operand(rotations, len(tables.shifts) * 2 * size, torch.float32)

    threads = torch.get_num_threads()
    out = q.new_empty(q.shape)
    scratch_bytes = cpu.extension.attention_workspace_bytes(size, threads)  # whole cache lines
    workspace = q.new_empty(scratch_bytes // 8, dtype=torch.int64)
    cpu.extension.attend(
        *(_element_type(q), heads, kv_heads, size, (q.data_ptr(), *q.stride()[:2])),
        [_keys_and_values(kv) for kv in sources],
        *(tables.segments.ctypes.data, tables.rows.ctypes.data, len(tables.rows)),
        *(_address(rotations), -1 if reach is None else reach, has_bfloat16_products()),
        *(out.data_ptr(), workspace.data_ptr(), threads, cpu.isa),
    )
    return out


def _keys_and_values(kv: Tensor) -> tuple[tuple[int, int, int], ...]:
    """Return the address, token stride and head stride of the keys, and then of the values."""
    token, half, head, _ = kv.stride()
    keys = kv.data_ptr()
    return (keys, token, head), (keys + half * kv.itemsize, token, head)
