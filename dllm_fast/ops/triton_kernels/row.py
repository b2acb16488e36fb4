"""Reading one position's logits, guided or not, with a few ids held out.

A row travels as (logits, unconditional, weight, guided, vocab).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.summary import INF

Row = tuple[tensor, tensor, tensor, tensor, tensor]
Ids = tuple[tensor, ...]  # -1 where unused


@triton.jit
def place_of(length: tensor) -> "tuple[tensor, tensor]":
    """The batch row and the position of a program that has one row of logits."""
    return (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)


@triton.jit
def guide(conditional: tensor, unconditional: tensor, weight: tensor) -> tensor:
    """A token that the prompt rules out stays ruled out, where -inf - -inf would be NaN."""
    mixed = tl.fma(weight, conditional - unconditional, conditional)
    return tl.where(conditional == -INF, conditional, mixed)


@triton.jit
def gather(row: "Row", ids: tensor, wanted: tensor) -> tensor:
    """The logits of `ids`, and -inf where they are not wanted."""
    x = tl.where(wanted, tl.load(row[0] + ids, mask=wanted).to(tl.float32), -INF)
    if row[3]:
        x = guide(x, tl.load(row[1] + ids, mask=wanted).to(tl.float32), row[2])
    return x


@triton.jit
def is_seen(ids: tensor, vocab: tensor, held: "Ids") -> tensor:
    seen = ids < vocab
    for i in tl.static_range(len(held)):
        seen &= ids != held[i]
    return seen


@triton.jit
def _load_wide(pointer: tensor, ids: tensor, POLICY: constexpr) -> tensor:
    # The pointer is aligned already. The hint goes on a rounded copy, or it would reach all loads.
    aligned = tl.multiple_of((pointer.to(tl.int64) & -16).to(pointer.dtype), 16)
    return tl.load(aligned + ids, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def load_tile(
    row: "Row", tile: tensor, lanes: tensor, held: "Ids", POLICY: constexpr
) -> "tuple[tensor, tensor]":
    """The logits at tile * size + lanes, and those with guidance; -inf where they are not seen."""
    logits, unconditional, weight, guided, vocab = row
    SIZE: constexpr = lanes.numel
    ids = tile * SIZE + lanes
    plain = ((logits.to(tl.int64) | unconditional.to(tl.int64)) % 16 == 0) & (tile < vocab // SIZE)
    for i in tl.static_range(len(held)):
        plain &= (held[i] & -SIZE) != tile * SIZE  # no tile starts where -1 does
    if plain:
        own = _load_wide(logits, ids, POLICY)
        mixed = own
        if guided:
            mixed = guide(own, _load_wide(unconditional, ids, POLICY), weight)
    else:
        # Against ids that the loop doesn't change, LLVM would keep a counter for each comparison.
        here = [tl.where((token & -SIZE) == tile * SIZE, token, -1) for token in held]
        seen = is_seen(ids, vocab, here)
        own = tl.where(seen, tl.load(logits + ids, mask=seen).to(tl.float32), -INF)
        mixed = own
        if guided:
            mixed = guide(own, tl.load(unconditional + ids, mask=seen).to(tl.float32), weight)
    return own, mixed
