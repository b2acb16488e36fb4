"""Counts the FLOPs of a forward pass from a model's sizes, which its config.json gives."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from dllm_fast.models.checkpoints import lora
from dllm_fast.models.checkpoints.layouts import layout_of, read_shape
from dllm_fast.models.checkpoints.sources import Source
from dllm_fast.models.forward.shape import Shape


@dataclass(frozen=True)
class Size:
    """The sizes of a transformer that its FLOPs depend on."""

    layers: int
    q_width: int  # the channels of all query heads together
    # The weights that one token is multiplied by:
    qkv_weights: int  # in one layer, before attention
    mix_weights: int  # in one layer, after attention: the output projection and the MLP
    head_weights: int

    @classmethod
    def of(cls, shape: Shape) -> Self:
        """Return the sizes of our own transformer. Only a token's active experts count."""
        qkv = shape.width * (shape.q_width + 2 * shape.kv_width)
        mlp = 3 * shape.width * shape.mlp * max(1, shape.active_experts)
        router = shape.width * shape.experts
        mix = shape.q_width * shape.width + mlp + router
        return cls(shape.layers, shape.q_width, qkv, mix, shape.width * shape.vocab)


class Flops(NamedTuple):
    """The FLOPs of one row of a pass, in two parts that may run in different types."""

    weights: int  # the products with the layers' and the head's weights
    attention: int

    @property
    def total(self) -> int:
        return self.weights + self.attention


def count_flops(
    size: Size, tokens: int, wanted: int, computed: int | None = None, trimmed: bool = True
) -> Flops:
    """Return the FLOPs of the matrix products in one row of a forward pass.

    A weight costs 2 FLOPs for each token, and attention 4 x `q_width` for each pair of tokens.

    Args:
        size: The model's sizes.
        tokens: The length of the row. Every token is counted as attending to the whole row.
        wanted: How many tokens get logits.
        computed: How many tokens go through the layers, if a KV cache holds the others.
        trimmed: Whether the last layer stops after the keys and values of the tokens that get no
            logits, as our own transformer does.
    """
    computed = tokens if computed is None else computed
    projected = size.layers * computed  # tokens, summed over the layers
    mixed = projected - (computed - wanted if trimmed else 0)
    weights = projected * size.qkv_weights + mixed * size.mix_weights + wanted * size.head_weights
    return Flops(2 * weights, 4 * size.q_width * mixed * tokens)


def read_size(model: str, revision: str | None = None) -> Size:
    """Read the sizes of the model at a hub id or in a folder, or those of an adapter's base.

    No weights and no code are fetched.
    """
    import transformers  # here, since the GPU suite counts FLOPs on machines that lack it

    try:
        source = Source(model, revision)
        if source.has(lora.CONFIG) and not source.has("config.json"):
            source = lora.base_of(source)
        config = source.read("config.json")
        if layout := layout_of(config):
            return Size.of(read_shape(layout, config))
        other = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        width = other.hidden_size
        # BERT's proportions: 3 squares of the width before attention, 1 after it and 8 in the MLP.
        return Size(
            other.num_hidden_layers, width, 3 * width**2, 9 * width**2, width * other.vocab_size
        )
    except (OSError, ValueError, KeyError, AttributeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"can't read the size of {model!r} from its config.json: {cause}"
        ) from error
