"""LLaDA's and Dream's checkpoints: their config keys, their tensor names, and streaming them in."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_fast.models.transformer import Block, Shape, Transformer

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls its tensors, less `.weight` and `.bias`."""

    embedding: str
    final_norm: str
    head: str
    layer: str  # the rest lie under this and the layer's number
    attention_norm: str
    mlp_norm: str
    q: str
    k: str
    v: str
    out: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class Layout:
    family: str
    shape: Callable[[Config], Shape]
    context_key: str
    trained_length: int | None
    tokenizer_class: str  # transformers' own; the checkpoints name remote code
    starts_with_bos: bool
    fixed: Config  # options that our transformer implements at this value only
    shifted: bool  # row i - 1 predicts position i
    names: Names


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
    shifted=False,
    names=Names(
        embedding="model.transformer.wte",
        final_norm="model.transformer.ln_f",
        head="model.transformer.ff_out",
        layer="model.transformer.blocks",
        attention_norm="attn_norm",
        mlp_norm="ff_norm",
        q="q_proj",
        k="k_proj",
        v="v_proj",
        out="attn_out",
        gate="ff_proj",
        up="up_proj",
        down="ff_out",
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
    shifted=True,
    names=Names(
        embedding="model.embed_tokens",
        final_norm="model.norm",
        head="lm_head",
        layer="model.layers",
        attention_norm="input_layernorm",
        mlp_norm="post_attention_layernorm",
        q="self_attn.q_proj",
        k="self_attn.k_proj",
        v="self_attn.v_proj",
        out="self_attn.o_proj",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
)

# By `architectures`, since LLaDA-MoE has LLaDA's `model_type`.
LAYOUTS = {"LLaDAModelLM": LLADA, "DreamModel": DREAM}


def read_shape(layout: Layout, config: Config) -> Shape:
    for key, value in layout.fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={config[key]!r}; only {value!r} is supported")
    return dataclasses.replace(layout.shape(config), shifted=layout.shifted)


def _block_slots(names: Names, block: Block, shape: Shape) -> dict[str, Tensor]:
    sizes, qkv = [shape.width, shape.kv_width, shape.kv_width], (names.q, names.k, names.v)
    weights = {
        names.attention_norm: block.attention_norm.weight,
        names.mlp_norm: block.mlp_norm.weight,
        **dict(zip(qkv, block.qkv.weight.split(sizes), strict=True)),
        names.out: block.out.weight,
        **dict(zip((names.gate, names.up), block.gate_up.weight.chunk(2), strict=True)),
        names.down: block.down.weight,
    }
    found = {f"{name}.weight": weight for name, weight in weights.items()}
    if shape.qkv_bias:
        found |= {f"{n}.bias": x for n, x in zip(qkv, block.qkv.bias.split(sizes), strict=True)}
    return found


def slots(layout: Layout, net: Transformer) -> dict[str, Tensor]:
    """Each tensor name of the checkpoint, and the view of `net` that it fills."""
    names = layout.names
    found: dict[str, Tensor] = {
        f"{names.embedding}.weight": net.embedding.weight,
        f"{names.final_norm}.weight": net.norm.weight,
        f"{names.head}.weight": net.head.weight,
    }
    for i, block in enumerate(net.blocks):
        assert isinstance(block, Block)
        inner = _block_slots(names, block, net.shape)
        found |= {f"{names.layer}.{i}.{name}": slot for name, slot in inner.items()}
    return found


def locate(folder: Path) -> dict[str, Path]:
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
    located = locate(folder)
    with torch.device("meta"):
        net = Transformer(shape)
    if differing := sorted(slots(layout, net).keys() ^ located.keys()):
        fault = "an unexpected" if differing[0] in located else "no"
        raise ValueError(f"{folder} has {fault} tensor {differing[0]}; it doesn't fit config.json")

    embedding = f"{layout.names.embedding}.weight"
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
