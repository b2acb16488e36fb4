"""Rotating and rounding, against a product with the Hadamard matrix in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from dllm_fast.ops import rounding
from dllm_fast.ops.cpu_layers import Gate, Norm, round_rotated
from dllm_fast.ops.step import DTYPES
from tests.ops.oracle import noise, rotated
from tests.support import needs_gpu

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
WIDTHS = (1, 15, 63, 64, 65, 160, 576, 4099)


def check(found, wanted, top=127):
    """Each value is the nearest of its row's steps, and the row's largest is the top one."""
    (values, scale), wanted = (x.cpu() for x in found), rotated(wanted)
    steps = wanted.abs().amax(1, keepdim=True) / top
    assert (values.dtype, scale.dtype, values.shape) == (torch.int8, torch.float32, wanted.shape)
    torch.testing.assert_close(scale.double(), steps, rtol=1e-5, atol=0)
    assert (values - wanted / steps).abs().max() < 0.501


def conforms(rounder, dtype, device="cpu"):
    sizes = 10.0 ** torch.tensor([[-3], [0], [4]])  # whose sums would overflow float16
    for width in WIDTHS:
        x = (noise(width, 3, width + 3) * sizes).to(dtype)
        for top in (63, 127):
            check(rounder(x.to(device)[:, 1:-2], top), x[:, 1:-2], top)
    check(rounder(x.to(device)[:, ::2], 127), x[:, ::2])

    x = noise(0, 5, 100).to(dtype)
    x[0], x[1, 99], x[2, 0], x[3, 70] = 0, math.nan, math.inf, -math.inf
    values, scale = rounder(x.to(device), 127)
    assert scale.isfinite().flatten().tolist() == [True, False, False, False, True]
    assert not values[0].any()
    check((values[4:], scale[4:]), x[4:])


@dtypes
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_reference(dtype, device):
    conforms(rounding.round_rotated, dtype, device)


@dtypes
def test_the_kernel(cpu_kernels, dtype):
    conforms(round_rotated, dtype)


@dtypes
def test_the_kernel_makes_a_norm_or_a_gate_as_it_reads(cpu_kernels, dtype):
    for width in WIDTHS:
        x, gain = noise(width, 3, 2 * width).to(dtype), noise(1, 1, 2 * width)[0].to(dtype)
        normed = F.rms_norm(x.double(), (2 * width,), gain.double(), 0.1)
        check(round_rotated(x, 127, norm=Norm(gain, 0.1)), normed)
        normed = F.layer_norm((x + 3).double(), (2 * width,), gain.double(), None, 0.1)
        check(round_rotated(x + 3, 127, norm=Norm(gain, 0.1, centered=True)), normed)
        scale = torch.tensor([[1e-3], [1.0], [200.0 if width > 1 else 2.0]])  # exp(200) overflows
        gate, up = (x.double() * scale).chunk(2, 1)
        check(round_rotated(x, 127, gate=Gate(scale)), F.silu(gate) * up)
        check(round_rotated(x, 127, gate=Gate(scale, gelu=True)), F.gelu(gate) * up)


@pytest.mark.parametrize("top", [63, 127])
def test_no_bit_depends_on_the_batch_the_threads_or_the_zero(cpu_kernels, top, monkeypatch):
    x = noise(0, 37, 1000)
    values, scale = map(torch.cat, zip(*(round_rotated(r, top) for r in x.split(1)), strict=True))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    unsigned, together = round_rotated(x, top, top + 1, spare=3)
    assert len(unsigned) == 40
    assert unsigned[:37].int().equal(values.int() + top + 1)
    assert together.equal(scale)


def test_an_operand_of_another_size_is_an_error(cpu_kernels):
    for made in (dict(norm=Norm(torch.ones(63), 0.1)), dict(gate=Gate(torch.ones(1, 1)))):
        with pytest.raises(RuntimeError, match="is invalid for input of size"):
            round_rotated(torch.ones(2, 64), 127, **made)
