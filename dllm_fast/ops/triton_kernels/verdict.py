"""Ranks, random numbers and eligibility, for the draw and the finish."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from dllm_fast.ops.triton_kernels.summary import ENTROPY, MARGIN, Summary, exp

# A rank is the ordinal of a doubt, or one of these, which lie beyond every float's.
PASSED, LAST, INELIGIBLE = constexpr(-(2**31)), constexpr(2**31 - 2), constexpr(2**31 - 1)

PerRow = tuple[tensor, tensor, tensor]  # (pointer, stride, value); a value of -1 says to read


@triton.jit
def per_row(values: "PerRow", b: tensor) -> tensor:
    return tl.load(values[0] + b * values[1], mask=values[2] < 0, other=values[2])


@triton.jit
def ordinal(x: tensor) -> tensor:
    """Floats as integers in the same order, with both zeros at 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(n: tensor) -> tensor:
    return tl.where(n < 0, -n | PASSED, n).to(tl.float32, bitcast=True)


@triton.jit
def log1p(x: tensor) -> tensor:
    # Dividing by u - 1 cancels the rounding of u. libdevice's log1p has no interpreted form.
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / tl.where(u == 1, 1.0, u - 1)))


@triton.jit
def doubt_of(row: "Summary", lead: tensor, order: tensor) -> tensor:
    """Low for a position that should go first; `lead` is its token's logit less the maximum."""
    peak, _, tail, extra = row
    mass = 1 + tail
    if order == MARGIN:
        doubt = tl.where(lead < 0, 1 + (1 - exp(lead)) / mass, (tail + exp(extra - peak)) / mass)
    else:
        doubt = log1p(tail) - tl.where(order == ENTROPY, extra / mass, lead)
    return doubt


@triton.jit
def passes(row: "Summary", lead: tensor, threshold: tensor) -> tensor:
    return tl.div_rn(exp(lead), 1 + row[2]) >= threshold


@triton.jit
def _scramble(z: tensor) -> tensor:
    """A round of SplitMix64."""
    z += 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def noise_of(seeds: "PerRow", b: tensor, now: tensor, place: tensor) -> tensor:
    """64 random bits for each place in the answer."""
    own = tl.where(seeds[2] < 0, 0, b).to(tl.uint64)
    stream = _scramble(_scramble(per_row(seeds, b).to(tl.uint64)) + own)
    return _scramble(stream + (now.to(tl.uint64) << 32) + place.to(tl.uint64))


@triton.jit
def open_block(
    unmask_step: tensor, stride: tensor, length: tensor, block_length: tensor, CHUNK: constexpr
) -> "tuple[tensor, tensor]":
    """Where the block that holds a row's first mask starts and ends."""
    start = tl.full([], 0, tl.int32)
    if block_length < length:
        first = tl.full([CHUNK], 0, tl.int32) + length
        for chunk in range(0, length, CHUNK):
            i = chunk + tl.arange(0, CHUNK)
            masked = tl.load(unmask_step + i * stride, mask=i < length, other=0) < 0
            first = tl.minimum(first, tl.where(masked, i, length))
        start = tl.min(first, 0) // block_length * block_length
    return start, tl.minimum(start + block_length, length)
