"""The arithmetic of one forward pass, from a model's config.json alone."""

from dataclasses import dataclass

import transformers

from dllm_fast.models.checkpoint import LAYOUTS, read_shape


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocab: int
    layer_weights: int

    def flops(self, tokens: int, gen_length: int) -> int:
        """Two a weight and token, 4 x width a pair of tokens, and the head on the answer."""
        layer = 2 * self.layer_weights * tokens + 4 * self.width * tokens**2
        return self.layers * layer + 2 * self.width * self.vocab * gen_length


def read_size(model: str) -> Size:
    """Of a hub id or a folder. No weights and no code are fetched."""
    try:
        config, _ = transformers.PreTrainedConfig.get_config_dict(model)
        if layout := LAYOUTS.get(next(iter(config.get("architectures") or ()), "")):
            shape = read_shape(layout, config)
            weights = shape.width * (2 * shape.width + 2 * shape.kv_width + 3 * shape.mlp)
            return Size(shape.width, shape.layers, shape.vocab, weights)
        other = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        width = other.hidden_size  # BERT's proportions: 4 squares in attention, and 8 in the MLP
        return Size(width, other.num_hidden_layers, other.vocab_size, 12 * width**2)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"can't read the size of {model!r} from its config.json: {cause}"
        ) from error
