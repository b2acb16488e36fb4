"""Route on a model that you have already loaded: first from Hugging Face, then any function."""

from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoTokenizer

import dllm_fast

NAME = "answerdotai/ModernBERT-base"
net, tokenizer = AutoModelForMaskedLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
capitals = [("France", "Paris"), ("Japan", "Tokyo"), ("Egypt", "Cairo")]

adapted = dllm_fast.adapt(net, tokenizer)  # `net` may be quantised, or wrapped with LoRA
print(dllm_fast.route(adapted, "Italy", capitals, gen_length=1).text)


def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
    """[B, L] and [B, G] to the logits at those positions, [B, G, V]."""
    hidden = net.model(input_ids).last_hidden_state
    return net.decoder(net.head(hidden.take_along_dim(positions[..., None], 1)))


def ids(text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


# With token ids in and out, routing needs no tokenizer.
own = dllm_fast.Model(mask_id=tokenizer.mask_token_id, forward=forward)
prompt = dllm_fast.Prompt(
    opening=ids("[CLS]"),
    examples=[ids(f"Q: {country}\nA: {capital}\n\n") for country, capital in capitals],
    query=ids("Q: Italy\nA:"),
    after=ids("\n\n"),
    closing=ids("[SEP]"),
)
result = dllm_fast.route(own, prompt, gen_length=1)
print(tokenizer.decode(result.placements[result.position].tokens).strip())
