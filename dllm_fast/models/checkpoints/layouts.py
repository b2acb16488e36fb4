"""Each family's checkpoints, as data: config keys, tensor names, tokenizer and sampler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dllm_fast.models.checkpoints.config import Config


@dataclass(frozen=True, kw_only=True)
class Keys:
    """What config.json calls the sizes. The defaults are Llama's."""

    width: str = "hidden_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    kv_heads: str = "num_key_value_heads"
    mlp: str = "intermediate_size"
    vocab: str = "vocab_size"
    context: str = "max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls its tensors, less `.weight` and `.bias`. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"  # the rest lie under this and the layer's number
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    out: str = "self_attn.o_proj"
    gate: str = "mlp.gate_proj"  # in these three, {} is an expert's number
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"


@dataclass(frozen=True, kw_only=True)
class Layout:
    model_types: tuple[str, ...]
    options: Callable[[Config], dict[str, Any]]  # the fields of `Shape` that are not in `keys`
    fixed: Mapping[str, Any]  # options that our transformer implements at this value only
    keys: Keys = Keys()
    names: Names = Names()
    family: str = "llada"
    shifted: bool = False  # row i - 1 predicts position i
    trained_length: int | None = None
    tokenizer_class: str = "PreTrainedTokenizerFast"  # the checkpoints may name remote code
    mask_token: str = "<|mask|>"
    starts_with_bos: bool = False  # though the tokenizer doesn't add it
    block_causal_twin: str | None = None  # in the names of such checkpoints of the same class


def _llama(config: Config) -> dict[str, Any]:
    return dict(
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        tied=config.flag("tie_word_embeddings"),
    )


def _moe(config: Config) -> dict[str, Any]:
    experts = config.size("num_experts")
    return _llama(config) | dict(
        qk_norm=config.flag("qk_layernorm"),
        experts=experts,
        active_experts=config.size("num_experts_per_tok", most=experts),
    )


LLADA = Layout(
    model_types=("llada",),
    options=lambda config: dict(rope_float32=config.flag("rope_full_precision", True)),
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
    keys=Keys(
        width="d_model",
        layers="n_layers",
        heads="n_heads",
        kv_heads="n_kv_heads",
        mlp="mlp_hidden_size",
        vocab="embedding_size",
        context="max_sequence_length",
    ),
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
    mask_token="<|mdm_mask|>",
)

LLAMA = Layout(
    model_types=("a2d-llama",),
    options=_llama,
    fixed={"hidden_act": "silu"},
    block_causal_twin="bd3lm",
)

QWEN2 = replace(
    LLAMA,
    model_types=("a2d-qwen2",),
    options=lambda config: dict(qkv_bias=True, tied=config.flag("tie_word_embeddings")),
    tokenizer_class="Qwen2Tokenizer",
)

QWEN3 = replace(
    QWEN2, model_types=("a2d-qwen3",), options=lambda config: _llama(config) | dict(qk_norm=True)
)

DREAM = replace(
    QWEN2,
    model_types=("Dream",),
    family="dream",
    shifted=True,
    trained_length=2048,
    starts_with_bos=True,
    block_causal_twin=None,
)

ILLADA = replace(LLAMA, model_types=("illada",), mask_token="<[MASK]>", block_causal_twin=None)

LLADA_MOE = Layout(
    model_types=("llada", "lladamoe"),
    options=_moe,
    fixed={
        "clip_qkv": None,
        "hidden_act": "silu",
        "moe_layer_freq": 1,
        "moe_router_enable_expert_bias": False,
        "moe_router_score_function": "softmax",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1,
        "shared_expert_intermediate_size": None,
    },
    keys=Keys(mlp="expert_intermediate_size"),
    names=Names(
        gate="mlp.experts.{}.gate_proj",
        up="mlp.experts.{}.up_proj",
        down="mlp.experts.{}.down_proj",
    ),
)

# By `architectures`, since LLaDA-MoE has LLaDA's `model_type`.
LAYOUTS = {
    "LLaDAModelLM": LLADA,
    "DreamModel": DREAM,
    "ILLaDAForCausalLM": ILLADA,
    "LLaDAMoEModel": LLADA_MOE,
    "LLaDAMoEModelLM": LLADA_MOE,
    "A2DLlamaLMHeadModel": LLAMA,
    "A2DQwen2LMHeadModel": QWEN2,
    "A2DQwen3LMHeadModel": QWEN3,
}

# What transformers reads from any model's config, and we implement at this value only.
FIXED_IN_ALL = {
    "is_causal": False,
    "layer_types": "full_attention",
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
}

# How the names of their classes start, in lower case.
BLOCK_CAUSAL = ("llada2", "sdar", "diffusiongemma", "nemotronlabsdiffusion", "fast_dllm_qwen")
