"""Times whole routes on a CPU at a real model's shape, against their floor and part by part.

A floor is the route's arithmetic at the machine's best product rate for each type that it uses. The
rates are sampled between the route's own passes, so that a drifting machine moves both alike.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import Stopwatch, Work, medians
from benchmarks.passes.floors import best_products
from benchmarks.shapes import SHAPES, fastest_dtype, few_shot_prompt, random_model
from dllm_fast import Model, route
from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.models.forward import onednn
from dllm_fast.models.forward.attention.interface import Attention
from dllm_fast.models.forward.packed_batch import PackedBatch

_TOKENS, _GEN_LENGTH, _QUERY = 822, 128, 26


def five_placements(model: Model, steps: int) -> Work:
    """Return a route with `fast`'s caches and no search, whose examples are already computed."""
    prompt = few_shot_prompt(_TOKENS, _GEN_LENGTH, _QUERY)
    work = partial(route, model, prompt, fast=True, search="exhaustive")
    work(gen_length=1, steps=1)
    return partial(work, gen_length=_GEN_LENGTH, steps=steps)


@contextlib.contextmanager
def _timed(owner: object, name: str, watch: Stopwatch, running: list[Stopwatch]) -> Iterator[None]:
    """Time the calls of `owner.name`, except those that are made inside another timed call."""
    function: Callable[..., object] = getattr(owner, name)

    def call(*arguments: object, **options: object) -> object:
        if running:
            return function(*arguments, **options)
        running.append(watch)
        with watch:
            result = function(*arguments, **options)
        running.pop()
        return result

    with mock.patch.object(owner, name, call):
        yield


def _parts(work: Work, net: Any, floor: "_Floor") -> dict[str, float]:
    """Return the seconds that one run spends in the layers' products, attention, head and rest.

    The time that `floor` takes to sample its rates is left out.
    """
    parts = [
        ("products", onednn, "onednn_product"),
        ("products", onednn, "_product"),
        ("products", onednn.PaddedLinear, "forward"),
        ("attention", Attention, "__call__"),
        ("head", net.head, "forward"),
        ("sampling", floor, "add"),
    ]
    whole = Stopwatch("cpu")
    watches = {part: Stopwatch("cpu") for part, _, _ in parts}
    running: list[Stopwatch] = []
    with contextlib.ExitStack() as stack, whole:
        for part, owner, name in parts:
            stack.enter_context(_timed(owner, name, watches[part], running))
        work()
    seconds = {part: sum(watch.spans) for part, watch in watches.items()}
    seconds["the rest"] = whole.spans[0] - sum(seconds.values())
    del seconds["sampling"]
    return seconds


class _Floor:
    """Adds up the arithmetic of a model's passes by type, and samples each type's product rate."""

    def __init__(self, net: Any, product_size: int) -> None:
        self._size = Size.of(net.shape)
        self._dtype = net.like.dtype
        self._weight_dtype = torch.int8 if net.quantization == "w8a8" else self._dtype
        self._products = {
            dtype: best_products(dtype, product_size) for dtype in {self._weight_dtype, self._dtype}
        }
        self._flops = Counter[torch.dtype]()
        self._rates = defaultdict[torch.dtype, list[float]](list)

    def add(self, batch: PackedBatch) -> None:
        for group in batch.attention_groups:
            row = count_flops(self._size, group.keys, group.wanted, computed=group.queries)
            self._flops[self._dtype] += group.rows * row.attention
            self._flops[self._weight_dtype] += group.rows * row.weights
        for dtype, (works, flops) in self._products.items():
            self._rates[dtype].append(flops / min(medians(works, "cpu", 1).values()))

    @property
    def seconds(self) -> float:
        return sum(flops / median(self._rates[dtype]) for dtype, flops in self._flops.items())


def against_floor(model: Model, work: Work, product_size: int) -> tuple[dict[str, float], float]:
    """Return the seconds of each part of one run, and the seconds of its floor."""
    net: Any = model.forward
    floor = _Floor(net, product_size)
    packed = net.packed

    def counted(batch: PackedBatch, *arguments: object) -> torch.Tensor:
        floor.add(batch)
        return packed(batch, *arguments)

    with mock.patch.object(net, "packed", counted):
        parts = _parts(work, net, floor)
    return parts, floor.seconds


def measure(
    device: str, shape: str = "qwen3-0.6b", steps: int = 48, product_size: int = 1024
) -> Iterator[Figure]:
    dtype = fastest_dtype(device)
    for quantize in (None, "w8a8"):
        model = random_model(SHAPES[shape], device, dtype, quantize)
        parts, floor = against_floor(model, five_placements(model, steps), product_size)
        name, whole = f"five cached placements in {quantize or dtype}", sum(parts.values())
        yield time_ratio({name: whole, "its floor": floor}, name, "its floor")
        for part, seconds in parts.items():
            yield Figure(f"{name}, {part}", 100 * seconds / whole, "%", "the whole route")
