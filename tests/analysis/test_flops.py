"""Our count of FLOPs against torch's own counter, which watches the products as they run."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.shapes import SHAPES, plain_twin
from dllm_fast.analysis.flops import Size, count_flops, read_size
from dllm_fast.models.forward.transformer import Transformer
from tests.support import FIXTURES, tiny


def counted_by_torch(forward, *arguments):
    """Return all of a call's FLOPs, and those of its attention, which are its batched products."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        forward(*arguments)
    return counter.get_total_flops(), counter.get_flop_counts()["Global"][torch.ops.aten.bmm]


@pytest.mark.parametrize("name", ["llada-8b", "dream-7b", "qwen3-0.6b"])
def test_our_pass_has_the_flops_that_torch_counts(name):
    with torch.device("meta"):
        net, ids = Transformer(SHAPES[name]), torch.zeros(1, 950, dtype=torch.int64)
    flops = count_flops(Size.of(net.shape), 950, 256)
    assert (flops.total, flops.attention) == counted_by_torch(net, ids, ids[:, :256])


@pytest.mark.parametrize("name", ["llada", "dream", "qwen3", "llada-moe"])
def test_the_official_pass_and_a_cached_window_have_the_flops_that_torch_counts(name):
    plain = plain_twin(Transformer(tiny(name).forward.shape))
    size = read_size(str(FIXTURES / f"tiny-{name}"))
    ids, kv_cache = torch.arange(9)[None], {}
    whole = count_flops(size, 9, 9)
    assert (whole.total, whole.attention) == counted_by_torch(plain, ids, kv_cache)
    window = count_flops(size, 9, 4, computed=4)
    assert (window.total, window.attention) == counted_by_torch(plain, ids, kv_cache, slice(2, 6))
