"""A checkpoint's config as a `Shape`, and its tensor names as views of a `Transformer`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dllm_fast.models.checkpoints.config import Config, read_rope
from dllm_fast.models.checkpoints.layouts import DREAM, FIXED_IN_ALL, LLADA, Layout, Names
from dllm_fast.models.forward.shape import Shape
from dllm_fast.models.forward.transformer import Transformer

__all__ = ["DREAM", "LLADA", "parts", "read_shape", "slots", "slots_of"]


def read_shape(layout: Layout, config: Config | Mapping[str, Any]) -> Shape:
    config, keys = config if isinstance(config, Config) else Config(config), layout.keys
    config.require({**layout.fixed, **FIXED_IN_ALL})
    width, heads = config.size(keys.width), config.size(keys.heads)
    theta, stretch = read_rope(config)
    head_size = config.size("head_dim", width // heads)
    shape = Shape(
        width=width,
        layers=config.size(keys.layers),
        heads=heads,
        kv_heads=config.size(keys.kv_heads, heads),
        mlp=config.size(keys.mlp),
        vocab=config.size(keys.vocab, config.size("vocab_size")),
        norm_eps=config.number("rms_norm_eps"),
        rope_theta=theta,
        rope_stretch=stretch,
        shifted=layout.shifted,
        head_dim=None if head_size * heads == width else head_size,
        **dict(qkv_bias=False, rope_float32=False) | layout.options(config),
    )
    if heads % shape.kv_heads:
        raise ValueError(f"{keys.kv_heads} in {config.file} must divide {keys.heads}, {heads}")
    if head_size % 2 or (shape.head_dim and config.get("head_dim") is None):
        raise ValueError(
            f"{keys.width} and {keys.heads} in {config.file}, or head_dim, must give heads of an "
            "even size"
        )
    return shape


def parts(layout: Layout, net: Transformer) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can be filled one at a time, each with the checkpoint's name for it."""
    names = layout.names
    yield names.embedding, net.embedding
    yield from ((f"{names.layer}.{i}", block) for i, block in enumerate(net.blocks))
    yield names.final_norm, net.norm
    if not net.shape.tied:
        yield names.head, net.head


def _fused(module: Any, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """The weights and biases of the checkpoint's layers whose outputs `module` puts end to end."""
    return {
        f"{name}.{kind}": view
        for kind in ("weight", "bias")
        if (tensor := getattr(module, kind, None)) is not None
        for name, view in zip(sizes, tensor.split(list(sizes.values())), strict=True)
    }


def _block_slots(names: Names, block: Any, shape: Shape) -> dict[str, Tensor]:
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


def slots_of(layout: Layout, shape: Shape, name: str, part: Any) -> dict[str, Tensor]:
    """Each tensor name under one of `parts`, and the view that it fills."""
    if not name.startswith(layout.names.layer):
        return {f"{name}.weight": part.weight}
    return {f"{name}.{key}": view for key, view in _block_slots(layout.names, part, shape).items()}


def slots(layout: Layout, net: Transformer) -> dict[str, Tensor]:
    """Each tensor name of the checkpoint, and the view of `net` that it fills."""
    each = (slots_of(layout, net.shape, *part) for part in parts(layout, net))
    return {name: view for found in each for name, view in found.items()}
