"""ModernBERT on our transformer. It is the one model with real weights that a laptop can route."""

from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import PackedBatch
from dllm_fast.models.forward.shape import Shape, SlidingWindow
from dllm_fast.models.forward.transformer import Transformer


def shape_of(config: Any) -> Shape | None:
    """Return the shape of a transformers config, or None unless it is a ModernBERT that we run."""
    if config.model_type != "modernbert" or config.hidden_activation != "gelu":
        return None
    ropes = config.rope_parameters
    if any(ropes[kind]["rope_type"] != "default" for kind in config.layer_types):
        return None
    thetas = {kind: ropes[kind]["rope_theta"] for kind in config.layer_types}
    sliding = frozenset(i for i, x in enumerate(config.layer_types) if x == "sliding_attention")
    return Shape(
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        mlp=config.intermediate_size,
        vocab=config.vocab_size,
        norm_eps=config.norm_eps,
        rope_theta=thetas.get("full_attention") or thetas["sliding_attention"],
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        rope_float32=True,
        gelu=True,
        sliding=(
            SlidingWindow(sliding, config.sliding_window, thetas["sliding_attention"])
            if sliding
            else None
        ),
    )


class ModernBert(Transformer):
    """A transformer that takes over the modules of a `ModernBertForMaskedLM`.

    Its blocks differ from a diffusion model's in their layer norms, their GELU and their sliding
    windows. Its embedding ends with a norm, and its head has a hidden layer.
    """

    def __init__(self, net: Any) -> None:
        if (shape := shape_of(net.config)) is None:
            raise ValueError(f"{type(net).__name__} is not a ModernBERT that our forward runs")
        with torch.device("meta"):
            super().__init__(shape)
        body, head = net.model, net.head
        self.embedding = nn.Sequential(body.embeddings.tok_embeddings, body.embeddings.norm)
        for block, layer in zip(self.blocks, body.layers, strict=True):
            block.attention_norm, block.mlp_norm = layer.attn_norm, layer.mlp_norm
            block.qkv, block.out = layer.attn.Wqkv, layer.attn.Wo
            block.gate_up, block.down = layer.mlp.Wi, layer.mlp.Wo
        self.norm = body.final_norm
        self.head = nn.Sequential(head.dense, head.act, head.norm, net.decoder)

    @property
    def compilable(self) -> bool:
        return False

    def packed(self, batch: PackedBatch, kv_cache: KVCache | None = None) -> Tensor:
        with torch.autocast(self.like.device.type, enabled=False):
            return super().packed(batch, kv_cache)
