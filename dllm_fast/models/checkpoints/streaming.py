"""A checkpoint's tensors into a `Transformer`, a block at a time."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch

from dllm_fast.models.checkpoints.checkpoint import parts, slots, slots_of
from dllm_fast.models.checkpoints.layouts import Layout
from dllm_fast.models.checkpoints.lora import Adapter
from dllm_fast.models.checkpoints.weights import Stored
from dllm_fast.models.forward.quantizing import quantize_block
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.transformer import Block, Transformer


def _settle_tie(
    layout: Layout, shape: Shape, located: Mapping[str, Stored], adapter: Adapter | None
) -> tuple[Shape, dict[str, Stored]]:
    """As in transformers, either of a tied pair stands for both, and two that differ are untied.

    An adapter changes one and not the other, so it unties them too.
    """
    embedding, head = pair = f"{layout.names.embedding}.weight", f"{layout.names.head}.weight"
    found, saved = dict(located), [located[name] for name in pair if name in located]
    if not (shape.tied and saved):
        return shape, found
    found[embedding], found[head] = saved[0], saved[-1]
    adapted = adapter is not None and not adapter.targets.isdisjoint(pair)
    if adapted or (len(saved) == 2 and not saved[0].read().equal(saved[1].read())):
        return dataclasses.replace(shape, tied=False), found
    del found[head]
    return shape, found


def read_transformer(
    folder: Path,
    located: Mapping[str, Stored],
    layout: Layout,
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype | None,
    adapter: Adapter | None,
    quantization: str | None,
) -> Transformer:
    """Each block is allocated, filled, merged and quantised before the next is begun."""
    shape, located = _settle_tie(layout, shape, located, adapter)
    with torch.device("meta"):
        net = Transformer(shape)
    if differing := sorted(slots(layout, net).keys() ^ located.keys()):
        fault = "an unexpected" if differing[0] in located else "no"
        raise ValueError(f"{folder} has {fault} tensor {differing[0]}; it doesn't fit config.json")
    if adapter:
        adapter.check_targets(located)

    net.to(dtype or located[f"{layout.names.embedding}.weight"].read().dtype)
    for prefix, part in parts(layout, net):
        _fill(slots_of(layout, shape, prefix, part.to_empty(device=device)), located, adapter)
        if quantization and isinstance(part, Block):
            quantize_block(part, quantization)
    if shape.tied:
        net.head.weight = net.embedding.weight
    net.quantization = quantization
    return net.eval()


def _fill(
    targets: Mapping[str, torch.Tensor], located: Mapping[str, Stored], adapter: Adapter | None
) -> None:
    for name, slot in targets.items():
        tensor = located[name].read()
        if tensor.shape != slot.shape:
            raise ValueError(
                f"{located[name].path} has {name} as {list(tensor.shape)}, "
                f"but config.json makes it {list(slot.shape)}"
            )
        slot.copy_(tensor)
        if adapter:
            adapter.merge(name, slot)
