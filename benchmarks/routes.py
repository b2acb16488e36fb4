"""Times whole routes on a CPU at a real model's shape, against their floor and part by part.

A floor is the route's arithmetic at the machine's best product rate for each type that it uses. The
rates are sampled between the route's own passes, so that a drifting machine moves both alike.
"""

import argparse
import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.caches import Case, prompt_of
from benchmarks.floors import best_products
from benchmarks.measure import Stopwatch, Work, medians
from benchmarks.shapes import SHAPES, random_model
from dllm_fast import Model, environment, route
from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.forward import onednn
from dllm_fast.models.forward.attention.interface import Attention
from dllm_fast.models.forward.packed_batch import PackedBatch

has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported

CASE = Case(tokens=822, length=128, steps=48, block=32, cache="nested")
WEIGHTS = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "w8a8": (torch.bfloat16 if has_bfloat16() else torch.float32, "w8a8"),
}


def five_placements(model: Model, case: Case) -> Work:
    """Return a route with `fast`'s caches and no search, whose examples are already computed."""
    size = dict(gen_length=case.length, steps=case.steps)
    work = partial(route, model, prompt_of(case), fast=True, search="exhaustive", **size)
    work(gen_length=1, steps=1)
    return work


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


def parts_of(work: Work, net: Any, *others: tuple[str, object, str]) -> dict[str, float]:
    """Return the seconds that one run spends in the layers' products, attention, head and rest.

    Each of `others` is one more part: its name, and the owner and the name of its function.
    """
    parts = [
        ("products", onednn, "onednn_product"),
        ("products", onednn, "_product"),
        ("products", onednn.PaddedLinear, "forward"),
        ("attention", Attention, "__call__"),
        ("head", net.head, "forward"),
        *others,
    ]
    whole = Stopwatch("cpu")
    watches = {part: Stopwatch("cpu") for part, _, _ in parts}
    running: list[Stopwatch] = []
    with contextlib.ExitStack() as stack, whole:
        for part, owner, name in parts:
            stack.enter_context(_timed(owner, name, watches[part], running))
        work()
    seconds = {part: sum(watch.spans) for part, watch in watches.items()}
    return seconds | {"the rest": whole.spans[0] - sum(seconds.values())}


class _Floor:
    """Adds up the arithmetic of a model's passes by type, and samples each type's product rate."""

    def __init__(self, net: Any) -> None:
        self._size = Size.of(net.shape)
        self._dtype = net.like.dtype
        self._weight_dtype = torch.int8 if net.quantization == "w8a8" else self._dtype
        self._products = {x: best_products(x) for x in {self._weight_dtype, self._dtype}}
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


def against_floor(model: Model, work: Work) -> tuple[dict[str, float], float]:
    """Return the seconds of each part of one run, and the seconds of its floor."""
    net: Any = model.forward
    floor = _Floor(net)
    packed = net.packed

    def counted(batch: PackedBatch, *arguments: object) -> torch.Tensor:
        floor.add(batch)
        return packed(batch, *arguments)

    with mock.patch.object(net, "packed", counted):
        parts = parts_of(work, net, ("sampling", floor, "add"))
    del parts["sampling"]
    return parts, floor.seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    native = [name for name in WEIGHTS if name != "bfloat16" or has_bfloat16()]
    add("--model", choices=SHAPES, default="qwen3-0.6b")
    add("--weights", nargs="+", choices=WEIGHTS, default=native)
    add("--layers", type=int, help="fewer than the model's; the head is cut in proportion")
    add("--steps", type=int, default=CASE.steps)
    options = parser.parse_args(arguments)
    shape = SHAPES[options.model]
    rows = []
    if options.layers:
        vocab = shape.vocab * options.layers // shape.layers
        shape = dataclasses.replace(shape, layers=options.layers, vocab=vocab)
    for name in options.weights:
        model = random_model(shape, "cpu", *WEIGHTS[name])
        work = five_placements(model, CASE._replace(steps=options.steps))
        parts, floor = against_floor(model, work)
        seconds = sum(parts.values())
        shares = (f"{part / seconds:.0%}" for part in parts.values())
        rows.append((name, f"{seconds:.1f}", f"{seconds / floor:.2f}x", *shares))
    columns = "Weights", "Seconds", "Over the floor", *map(str.capitalize, parts)
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
