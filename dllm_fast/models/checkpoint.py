"""LLaDA's and Dream's checkpoints: their config keys, their tensor names, and streaming them in."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_fast.models.transformer import Block, Shape, Transformer

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    family: str
    shape: Callable[[Config], Shape]
    context_key: str
    trained_length: int | None
    tokenizer_class: str  # transformers' own; the checkpoints name remote code
    starts_with_bos: bool
    fixed: Config  # options that our transformer implements at this value only
    outer: tuple[str, str, str]  # embedding, final norm, head
    layer: str
    inner: tuple[str, ...]  # in the order of `_block_slots`


LLADA = Layout(
    family="llada",
    shape=lambda config: Shape(
        width=config["d_model"],
        layers=config["n_layers"],
        heads=config["n_heads"],
        kv_heads=config.get("n_kv_heads") or config["n_heads"],
        mlp=config["mlp_hidden_size"],
        vocab=config.get("embedding_size") or config["vocab_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
        qkv_bias=False,
        rope_float32=config.get("rope_full_precision", True),
        shifted=False,
    ),
    context_key="max_sequence_length",
    trained_length=None,
    tokenizer_class="PreTrainedTokenizerFast",
    starts_with_bos=False,
    fixed={
        "activation_type": "silu",
        "alibi": False,
        "attention_layer_norm": False,
        "block_type": "llama",
        "clip_qkv": None,
        "include_bias": False,
        "include_qkv_bias": False,
        "input_emb_norm": False,
        "layer_norm_type": "rms",
        "rope": True,
        "scale_logits": False,
        "weight_tying": False,
    },
    outer=("model.transformer.wte", "model.transformer.ln_f", "model.transformer.ff_out"),
    layer="model.transformer.blocks",
    inner=(
        *("attn_norm", "ff_norm", "q_proj", "k_proj", "v_proj", "attn_out"),
        *("ff_proj", "up_proj", "ff_out"),
    ),
)

DREAM = Layout(
    family="dream",
    shape=lambda config: Shape(
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        mlp=config["intermediate_size"],
        vocab=config["vocab_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
        qkv_bias=True,
        rope_float32=False,
        shifted=True,
    ),
    context_key="max_position_embeddings",
    trained_length=2048,
    tokenizer_class="Qwen2Tokenizer",
    starts_with_bos=True,
    fixed={
        "hidden_act": "silu",
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "use_sliding_window": False,
    },
    outer=("model.embed_tokens", "model.norm", "lm_head"),
    layer="model.layers",
    inner=(
        *("input_layernorm", "post_attention_layernorm"),
        *(f"self_attn.{name}_proj" for name in "qkvo"),
        *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    ),
)

# By `architectures`, since LLaDA-MoE has LLaDA's `model_type`.
LAYOUTS = {"LLaDAModelLM": LLADA, "DreamModel": DREAM}


def read_shape(layout: Layout, config: Config) -> Shape:
    for key, value in layout.fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={config[key]!r}; only {value!r} is supported")
    return layout.shape(config)


def _block_slots(block: Block, shape: Shape) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The weight and bias that each of a layer's checkpoint tensors is copied into."""
    sizes = [shape.width, shape.kv_width, shape.kv_width]
    biases = block.qkv.bias.split(sizes) if shape.qkv_bias else [None] * 3
    yield block.attention_norm.weight, None
    yield block.mlp_norm.weight, None
    yield from zip(block.qkv.weight.split(sizes), biases, strict=True)
    for weight in (block.out.weight, *block.gate_up.weight.chunk(2), block.down.weight):
        yield weight, None


def slots(layout: Layout, net: Transformer) -> dict[str, Tensor]:
    """Each tensor name of the checkpoint, and the view of `net` that it fills."""
    outer = net.embedding.weight, net.norm.weight, net.head.weight
    found = {f"{name}.weight": weight for name, weight in zip(layout.outer, outer, strict=True)}
    for i, block in enumerate(net.blocks):
        assert isinstance(block, Block)
        for name, (weight, bias) in zip(layout.inner, _block_slots(block, net.shape), strict=True):
            found[f"{layout.layer}.{i}.{name}.weight"] = weight
            if bias is not None:
                found[f"{layout.layer}.{i}.{name}.bias"] = bias
    return found


def _locate(folder: Path) -> dict[str, Path]:
    """The file of each tensor."""
    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    located = {}
    for path in sorted(folder / name for name in names):
        try:
            with safe_open(path, "pt") as shard:
                located.update(dict.fromkeys(shard.keys(), path))
        except (FileNotFoundError, SafetensorError) as error:
            raise ValueError(f"{path} is missing or damaged ({error}); fetch it again") from error
    return {name: path for name, path in located.items() if not name.endswith("inv_freq")}


def _read(path: Path, name: str) -> Tensor:
    # Mapped afresh for each tensor: an open shard would keep every page read so far resident.
    with safe_open(path, "pt") as shard:
        return shard.get_tensor(name)


def read_transformer(
    folder: Path, layout: Layout, shape: Shape, device: torch.device, dtype: torch.dtype | None
) -> Transformer:
    """Allocate the model on `device`, then copy the checkpoint into it a tensor at a time."""
    located = _locate(folder)
    with torch.device("meta"):
        net = Transformer(shape)
    if differing := sorted(slots(layout, net).keys() ^ located.keys()):
        fault = "an unexpected" if differing[0] in located else "no"
        raise ValueError(f"{folder} has {fault} tensor {differing[0]}; it doesn't fit config.json")

    embedding = f"{layout.outer[0]}.weight"
    net.to(dtype or _read(located[embedding], embedding).dtype).to_empty(device=device)
    targets = slots(layout, net)
    for name, path in located.items():
        tensor = _read(path, name)
        if tensor.shape != targets[name].shape:
            raise ValueError(
                f"{path} has {name} as {list(tensor.shape)}, "
                f"but config.json makes it {list(targets[name].shape)}"
            )
        targets[name].copy_(tensor)
    return net.eval()
