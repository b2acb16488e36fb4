"""Times cached passes against their floors: the least time that the device could take."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import Work, medians
from dllm_fast import Model
from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.decoding.token_pool import ScheduledRow
from dllm_fast.engine.model_runner import ModelRunner
from dllm_fast.models.forward.onednn import PackedLinear, can_pack, pack
from dllm_fast.models.forward.packed_batch import BatchRow
from dllm_fast.models.forward.w8a8 import onednn_product

PLACEMENTS = 5


class Pass(NamedTuple):
    """The sizes of one forward pass. Each count of tokens is for one row."""

    rows: int
    tokens: int
    computed: int  # the tokens that go through the layers; the KV cache holds the others
    wanted: int  # the tokens that get logits

    def bytes(self, net: Any) -> int:
        """Return the bytes that the pass must read: the weights, and each row's keys and values."""
        kept = self.rows * self.tokens * net.shape.layers * 2 * net.shape.kv_width
        return weight_bytes(net.blocks) + weight_bytes(net.head) + kept * net.norm.weight.itemsize


def weight_bytes(net: nn.Module) -> int:
    def size(x: Any) -> int:
        if hasattr(x, "__tensor_flatten__"):  # a quantised tensor's values and scales
            return sum(size(getattr(x, name)) for name in x.__tensor_flatten__()[0])
        return x.nbytes

    packed = (x.weight for x in net.modules() if isinstance(x, PackedLinear))
    return sum(map(size, net.parameters())) + sum(map(size, packed))


def as_works(model: Model, passes: dict[str, Pass]) -> dict[str, Work]:
    """Return a call that runs each pass on random keys and values, without an unmasking step."""
    net: Any = model.forward
    longest = max(each.tokens for each in passes.values())
    runner = ModelRunner(model)
    net.idle_kv_caches.append(net.new_kv_cache(PLACEMENTS * longest))
    net.idle_kv_caches[-1].tensor.normal_()
    slots = runner.allocate_slots(PLACEMENTS, longest, 0) or []
    works = {}
    for name, (rows, tokens, computed, wanted) in passes.items():
        ids = np.arange(tokens) % 400
        window = None if computed == tokens else range(computed)
        batch = (BatchRow(ids, np.arange(wanted), window, row_slots) for row_slots in slots[:rows])
        works[name] = partial(runner.run, [ScheduledRow((row,), None) for row in batch])
    return works


def matmul_peak(like: Tensor) -> float:
    """Measure the FLOP/s of a large square product on the device and in the type of `like`.

    The operands are random, so that the device draws the power that real weights would.
    """
    n, rounds = (8192, 50) if like.is_cuda else (1024, 5)
    a, b, out = torch.randn(3, n, n, device=like.device, dtype=like.dtype)
    work = {"mm": lambda: torch.mm(a, b.T, out=out)}
    return 2 * n**3 / medians(work, like.device, rounds)["mm"]


def best_products(dtype: torch.dtype, n: int = 1024) -> tuple[dict[str, Work], int]:
    """Return each way that a CPU has of computing one square product, and that product's FLOPs.

    The fastest of them gives the machine's product rate for the type.
    """
    if dtype == torch.int8:
        x = torch.randint(128, (n, n), dtype=torch.uint8)
        packed = pack(torch.randint(-127, 128, (n, n), dtype=torch.int8))
        product = partial(onednn_product, x, packed, torch.ones(n), None, torch.float32)
        return {"packed product": product}, 2 * n**3
    x = torch.randn(n, n).to(dtype)
    layer = nn.Linear(n, n, bias=False, dtype=dtype)
    works: dict[str, Work] = {"plain product": partial(layer.requires_grad_(False), x)}
    if can_pack(layer.weight):
        works["packed product"] = partial(PackedLinear(layer), x)
    return works, 2 * n**3


def bandwidth(device: torch.device | str) -> float:
    """Measure the device's bytes a second, as the better of a plain read and a copy."""
    source, target = torch.ones(
        2, 2**28 if torch.device(device).type == "cuda" else 2**20, device=device
    )
    seconds = medians({"read": source.sum, "copy": lambda: target.copy_(source)}, device, 20)
    return source.nbytes * max(1 / seconds["read"], 2 / seconds["copy"])


def against_floors(
    model: Model, tokens: int, length: int, query: int, block: int
) -> Iterator[Figure]:
    """Yield the time of four kinds of pass, each divided by its floor.

    A floor is the longer of two times: the pass's bytes at the device's bandwidth, and its FLOPs at
    the device's peak.
    """
    net: Any = model.forward
    five, one = "one block of five placements", "one block of one placement"
    passes = {
        five: Pass(PLACEMENTS, tokens, block, block),
        one: Pass(1, tokens, block, block),
        "the query and answer of five placements": Pass(PLACEMENTS, tokens, query + length, length),
        "a whole pass of five placements": Pass(PLACEMENTS, tokens, tokens, length),
    }
    rate, peak = bandwidth(model.device), matmul_peak(net.norm.weight)
    floor = f"its floor at {rate / 1e9:,.0f} GB/s and {peak / 1e12:.3g} TFLOP/s"
    seconds = {}
    for name, work in as_works(model, passes).items():
        seconds |= medians({name: work}, model.device, 10)
        each = passes[name]
        flops = count_flops(Size.of(net.shape), each.tokens, each.wanted, each.computed)
        seconds[floor] = max(each.bytes(net) / rate, each.rows * flops.total / peak)
        yield time_ratio(seconds, name, floor, at_most=1.3)
    yield time_ratio(seconds, five, one, at_most=1.25)
