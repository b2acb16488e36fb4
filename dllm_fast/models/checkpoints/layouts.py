"""Describes each family's checkpoints, and reads a config into its family and its `Shape`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.forward.shape import Shape, Stretch


@dataclass(frozen=True, kw_only=True)
class Keys:
    """The keys under which config.json gives the model's sizes. The defaults are Llama's."""

    width: str = "hidden_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    kv_heads: str = "num_key_value_heads"
    mlp: str = "intermediate_size"
    vocab: str = "vocab_size"
    context: str = "max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class Names:
    """A checkpoint's names for its tensors, less `.weight` and `.bias`. Defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"  # the names below follow this prefix and the layer's number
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
    """Everything that differs between the checkpoints of two families of diffusion models."""

    model_types: tuple[str, ...]
    options: Callable[[Config], dict[str, Any]]  # the fields of `Shape` that are not in `keys`
    fixed: Mapping[str, Any]  # options that our transformer implements at this value only
    keys: Keys = Keys()
    names: Names = Names()
    family: str = "llada"
    shifted: bool = False  # row i - 1 predicts position i
    trained_length: int | None = None
    tokenizer_class: str = "PreTrainedTokenizerFast"  # the checkpoint's own may be remote code
    mask_token: str = "<|mask|>"
    starts_with_bos: bool = False  # rows start with a BOS that the tokenizer doesn't add
    bos_token: str | None = None  # the model's BOS, if it differs from the tokenizer's
    aligns_itself: bool = False  # the model's own class adds the BOS and undoes the shift
    chat_block_length: int | None = None  # of the official script for its chat models
    block_causal_mark: str | None = None  # a word in the names of its block-causal checkpoints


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
    chat_block_length=32,
)

LLAMA = Layout(
    model_types=("a2d-llama",),
    options=_llama,
    fixed={"hidden_act": "silu"},
    block_causal_mark="bd3lm",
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
    block_causal_mark="dreamreasoner",
)

DQWEN3 = replace(
    QWEN3,
    model_types=("diffuqwen3",),
    family="dqwen",
    shifted=True,
    mask_token="<|fim_middle|>",
    starts_with_bos=True,
    bos_token="<|vision_start|>",
    aligns_itself=True,
    block_causal_mark=None,
)

ILLADA = replace(
    LLAMA,
    model_types=("illada",),
    mask_token="<[MASK]>",
    chat_block_length=LLADA.chat_block_length,
    block_causal_mark=None,
)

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
    chat_block_length=LLADA.chat_block_length,
)

# The keys are the config's `architectures`, since LLaDA-MoE has LLaDA's `model_type`.
LAYOUTS = {
    "LLaDAModelLM": LLADA,
    "DreamModel": DREAM,
    "ILLaDAForCausalLM": ILLADA,
    "LLaDAMoEModel": LLADA_MOE,
    "LLaDAMoEModelLM": LLADA_MOE,
    "A2DLlamaLMHeadModel": LLAMA,
    "A2DQwen2LMHeadModel": QWEN2,
    "A2DQwen3LMHeadModel": QWEN3,
    "DiffuQwen3": DQWEN3,
}

# Options that transformers reads from any model's config, and we implement at this value only.
FIXED_IN_ALL = {
    "is_causal": False,
    "layer_types": "full_attention",
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
}

# The class names of block-causal models start with one of these, in lower case.
BLOCK_CAUSAL = (
    "llada2",
    "sdar",
    "diffusiongemma",
    "nemotronlabsdiffusion",
    "fast_dllm_qwen",
    "dreamreasoner",
    "dreamforcausallm",  # DreamReasoner's, which has Dream's `model_type`
)

_WHY = "an answer can't see the examples after it, so Auto-ICL doesn't apply"


def architecture_of(config: Config) -> str | None:
    """Return the name of the class that saved the model, without the prefix that FSDP adds."""
    names = config.of_type("architectures", list, [])
    return str(names[0]).removeprefix("FSDP") if names else None


def layout_of_type(config: Config) -> Layout | None:
    """Return the layout for the config's `model_type`, or None.

    Two layouts that share a `model_type` are told apart by their key for the width.
    """
    fitting = [x for x in LAYOUTS.values() if config.get("model_type") in x.model_types]
    return max(fitting, key=lambda layout: layout.keys.width in config.values, default=None)


def layout_of(config: Config) -> Layout | None:
    """Return the layout of a diffusion model's config, or None for any other model."""
    architecture = architecture_of(config)
    return layout_of_type(config) if architecture is None else LAYOUTS.get(architecture)


def refuse_block_causal(config: Config, layout: Layout | None, names: Iterable[str]) -> None:
    """Raise if the model's class, or one of its hub ids and paths in `names`, is block-causal."""
    kind = str(architecture_of(config) or config.get("model_type"))
    if kind.lower().startswith(BLOCK_CAUSAL):
        raise ValueError(
            f"the model is a {kind}, which is not supported: it is block-causal; {_WHY}"
        )
    word = layout and layout.block_causal_mark
    for name in (*names, str(config.get("_name_or_path", ""))):
        if word and word in name.lower():
            raise ValueError(
                f"{name} has {word} in its name, which marks a block-causal model: {_WHY}; "
                "use a bidirectional one, such as an mdlm checkpoint or Dream-v0"
            )


def read_shape(layout: Layout, config: Config | Mapping[str, Any]) -> Shape:
    """Return the `Shape` that a config describes, or raise if our transformer can't run it."""
    if not isinstance(config, Config):
        config = Config(config)
    keys = layout.keys
    config.require({**layout.fixed, **FIXED_IN_ALL})
    width, heads = config.size(keys.width), config.size(keys.heads)
    theta, stretch = _read_rope(config)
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
        sliding=None,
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


def _read_rope(config: Config) -> tuple[float, Stretch | None]:
    """Return RoPE's theta and scaling, from the keys of transformers 4 or 5.

    Where a config has both kinds of key, the precedence is that of transformers 5.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    inner = config.of_type(key, dict, {})
    rope = Config(inner, f"{key} of {config.file}")
    if any(isinstance(value, dict) for value in inner.values()):
        raise ValueError(f"{config.file} has {key} by type of layer, which is not supported")
    rope.require({"partial_rotary_factor": 1})
    theta = (config if rope.get("rope_theta") is None else rope).number("rope_theta")

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return theta, None
    if kind == "linear":
        return theta, Stretch(rope.number("factor"))
    if kind == "llama3":
        context = rope.size(
            "original_max_position_embeddings", config.get("max_position_embeddings")
        )
        fast, slow = (context / rope.number(f"{end}_freq_factor") for end in ("high", "low"))
        if fast >= slow:
            raise ValueError(f"high_freq_factor in {rope.file} must exceed low_freq_factor")
        return theta, Stretch(rope.number("factor"), (fast, slow))
    raise ValueError(
        f"{config.file} has {key} of type {kind!r}; only default, linear and llama3 are supported"
    )
