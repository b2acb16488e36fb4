"""The CPU kernel that scales, normalises and rotates heads, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from dllm_fast.models.forward.rope import rope_table
from dllm_fast.ops.cpu_layers import Norm, apply_rope
from dllm_fast.ops.step import DTYPES
from tests.ops.oracle import noise, roped

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("scaled", "normed"), [(False, False), (True, False), (True, True)])
def test_heads_are_scaled_normalised_and_rotated(dtype, scaled, normed):
    for size in (2, 12, 32, 34, 128):
        qkv, positions = noise(size, 5, 7, size).to(dtype), torch.tensor([0, 1, 2, 9, 4])
        scale, speeds = noise(1, 5, 1), 0.5 ** torch.arange(size // 2)
        norms = tuple(Norm(noise(seed, size).to(dtype), 0.1) for seed in (2, 3))
        *heads, values = (qkv.double() * (scale[..., None] if scaled else 1)).split([3, 2, 2], 1)
        if normed:
            pairs = zip(heads, norms, strict=True)
            heads = [F.rms_norm(x, (size,), norm.weight.double(), 0.1) for x, norm in pairs]
        wanted = torch.cat([*(roped(x, positions, speeds) for x in heads), values], 1)
        rope = rope_table(positions, speeds)
        apply_rope(qkv, 2, rope, scale if scaled else None, norms if normed else None)
        torch.testing.assert_close(qkv.double(), wanted, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_as_torch_rounds_them(dtype):
    """A value head of ones becomes its token's scale, so that any float can be put through."""
    every = torch.arange(-(2**15), 2**15, 7).short().view(dtype).float()
    after = (every.to(dtype).view(torch.int16) + 1).view(dtype).float()
    ties, edges = (every + after) / 2, torch.tensor([65519, 65520, math.inf, 2**-25, 3e38, 3.4e38])
    scales = torch.cat([every, ties, ties.nextafter(every), ties.nextafter(after), edges, -edges])
    qkv = torch.ones(len(scales), 3, 2, dtype=dtype)
    apply_rope(qkv, 1, torch.zeros(len(scales), 2, 2), scales)
    torch.testing.assert_close(qkv[:, 2, 0], scales.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_heads_that_the_kernel_would_misread_are_refused():
    for qkv in (torch.ones(2, 3, 8)[..., ::2], torch.ones(2, 3, 5), torch.ones(2, 2, 4)):
        with pytest.raises(ValueError, match="contiguous heads of an even size"):
            apply_rope(qkv, 1, torch.ones(2, 2, qkv.shape[2]))
