"""The arithmetic of one forward pass, from a model's config.json alone."""

from dataclasses import dataclass

import transformers

from dllm_fast.models.checkpoints import lora
from dllm_fast.models.checkpoints.layouts import layout_of, read_shape
from dllm_fast.models.checkpoints.sources import Source


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocab: int
    layer_weights: int  # that one token meets
    q_width: int

    def flops(self, tokens: int, gen_length: int) -> int:
        """Two a weight and token, 4 x q_width a pair of tokens, and the head on the answer."""
        layer = 2 * self.layer_weights * tokens + 4 * self.q_width * tokens**2
        return self.layers * layer + 2 * self.width * self.vocab * gen_length


def read_size(model: str, revision: str | None = None) -> Size:
    """Of a hub id or a folder, or of an adapter's base. No weights and no code are fetched."""
    try:
        source = Source(model, revision)
        if source.has(lora.CONFIG) and not source.has("config.json"):
            source = lora.base_of(source)
        config = source.read("config.json")
        if layout := layout_of(config):
            shape = read_shape(layout, config)
            mlp = 3 * shape.mlp * max(1, shape.active_experts) + shape.experts
            weights = shape.width * (2 * shape.q_width + 2 * shape.kv_width + mlp)
            return Size(shape.width, shape.layers, shape.vocab, weights, shape.q_width)
        other = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        width = other.hidden_size  # BERT's proportions: 4 squares in attention, and 8 in the MLP
        return Size(width, other.num_hidden_layers, other.vocab_size, 12 * width**2, width)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"can't read the size of {model!r} from its config.json: {cause}"
        ) from error
