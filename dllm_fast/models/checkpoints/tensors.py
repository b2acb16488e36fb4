"""Copies a checkpoint's tensors into a `Transformer`, one block at a time."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.models.checkpoints.layouts import Layout, Names
from dllm_fast.models.checkpoints.lora import Adapter
from dllm_fast.models.checkpoints.sources import Stored
from dllm_fast.models.forward.block import Block
from dllm_fast.models.forward.quantizing import quantize_block
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.transformer import Transformer


def parts(layout: Layout, net: Transformer) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that are filled one at a time, each after the checkpoint's name for it."""
    names = layout.names
    yield names.embedding, net.embedding
    yield from ((f"{names.layer}.{i}", block) for i, block in enumerate(net.blocks))
    yield names.final_norm, net.norm
    if not net.shape.tied:
        yield names.head, net.head


def _fused(module: Any, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """Split a fused module's weight and bias into views, one for each of the checkpoint's layers.

    `sizes` gives those layers' names and output sizes, in the order in which they are fused.
    """
    return {
        f"{name}.{kind}": view
        for kind in ("weight", "bias")
        if (tensor := getattr(module, kind, None)) is not None
        for name, view in zip(sizes, tensor.split(list(sizes.values())), strict=True)
    }


def _block_views(names: Names, block: Any, shape: Shape) -> dict[str, Tensor]:
    qkv = {names.q: shape.q_width, names.k: shape.kv_width, names.v: shape.kv_width}
    layers = [
        (block.attention_norm, {names.attention_norm: shape.width}),
        (block.qkv, qkv),
        (block.q_norm, {names.q_norm: shape.head_size}),
        (block.k_norm, {names.k_norm: shape.head_size}),
        (block.out, {names.out: shape.width}),
        (block.mlp_norm, {names.mlp_norm: shape.width}),
    ]
    found: dict[str, Tensor] = {}
    if (experts := block.experts) is None:
        layers.append((block.gate_up, {names.gate: shape.mlp, names.up: shape.mlp}))
        layers.append((block.down, {names.down: shape.width}))
    else:
        layers.append((experts.router, {names.router: shape.experts}))
        stacks = *experts.gate_up.weight.chunk(2, 1), experts.down.weight
        for name, stack in zip((names.gate, names.up, names.down), stacks, strict=True):
            found |= {f"{name.format(e)}.weight": weight for e, weight in enumerate(stack)}
    return found | {name: view for layer in layers for name, view in _fused(*layer).items()}


def _part_views(layout: Layout, shape: Shape, name: str, part: Any) -> dict[str, Tensor]:
    """Return the view that each tensor of the checkpoint fills, for one of the `parts`."""
    if not name.startswith(layout.names.layer):
        return {f"{name}.weight": part.weight}
    return {f"{name}.{key}": view for key, view in _block_views(layout.names, part, shape).items()}


def slots(layout: Layout, net: Transformer) -> dict[str, Tensor]:
    """Return the view of `net` that each tensor of the checkpoint fills, by the tensor's name."""
    each = (_part_views(layout, net.shape, *part) for part in parts(layout, net))
    return {name: view for found in each for name, view in found.items()}


def _settle_tie(
    layout: Layout, shape: Shape, located: Mapping[str, Stored], adapter: Adapter | None
) -> tuple[Shape, dict[str, Stored]]:
    """Decide whether the head shares the embedding's weight, and return the shape and tensors.

    As in transformers, either tensor of a tied pair stands for both, and a pair that differs is
    untied. An adapter that changes either tensor unties the pair too.
    """
    pair = f"{layout.names.embedding}.weight", f"{layout.names.head}.weight"
    embedding, head = pair
    found = dict(located)
    saved = [located[name] for name in pair if name in located]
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
    """Build a `Transformer` from a checkpoint's tensors.

    Each block is allocated, filled, merged with the adapter and quantised before the next block is
    begun, which keeps the peak memory low.
    """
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
        part.to_empty(device=device)
        _fill(_part_views(layout, shape, prefix, part), located, adapter)
        if quantization and isinstance(part, Block):
            quantize_block(part, quantization)
    if shape.tied:
        net.head.weight = net.embedding.weight
    net.quantization = quantization
    return net.eval()


def _fill(
    targets: Mapping[str, torch.Tensor], located: Mapping[str, Stored], adapter: Adapter | None
) -> None:
    for name, view in targets.items():
        tensor = located[name].read()
        if tensor.shape != view.shape:
            raise ValueError(
                f"{located[name].path} has {name} as {list(tensor.shape)}, "
                f"but config.json makes it {list(view.shape)}"
            )
        view.copy_(tensor)
        if adapter:
            adapter.merge(name, view)
