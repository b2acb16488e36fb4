"""One exact pass against transformers' bidirectional Qwen3, on the same random weights."""

from collections.abc import Iterator
from functools import partial

import torch
import transformers

from benchmarks.figures import Figure, speedup
from benchmarks.measure import medians
from benchmarks.shapes import SHAPES, fastest_dtype, random_model
from dllm_fast.models.checkpoints.layouts import QWEN3
from dllm_fast.models.checkpoints.tensors import slots
from dllm_fast.models.forward.transformer import Transformer

_MOST_DEVIATION = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # of the logits, by their norm


def their_model(net: Transformer) -> torch.nn.Module:
    shape = net.shape
    config = transformers.Qwen3Config(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        rms_norm_eps=shape.norm_eps,
        rope_theta=shape.rope_theta,
        tie_word_embeddings=shape.tied,
        is_causal=False,
        use_cache=False,
    )
    weights, dtype = slots(QWEN3, net), net.embedding.weight.dtype
    return transformers.Qwen3ForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype
    )


@torch.no_grad()
def measure(
    device: str, shape: str = "qwen3-0.6b", tokens: int = 300, gen_length: int = 32, rounds: int = 5
) -> Iterator[Figure]:
    """transformers is told to run its head on the answer alone, as ours does."""
    dtype = fastest_dtype(device)
    net, rounded = (random_model(SHAPES[shape], device, dtype, x).forward for x in (None, "w8a8"))
    ids = torch.randint(400, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    answer = torch.arange(tokens - gen_length, tokens, device=device)[None]
    theirs = partial(their_model(net).to(device), ids, logits_to_keep=gen_length)
    wanted = theirs().logits.float()
    deviation = float((net(ids, answer) - wanted).norm() / wanted.norm())
    if not deviation < _MOST_DEVIATION[dtype]:
        raise RuntimeError(f"our logits differ from transformers' by {deviation:.3g}")
    ours = {
        f"a pass of {tokens} tokens in {dtype}": partial(net, ids, answer),
        f"a pass of {tokens} tokens in w8a8": partial(rounded, ids, answer),
    }
    baseline = f"transformers in {dtype}"
    seconds = medians(ours | {baseline: theirs}, device, rounds)
    for name in ours:
        yield speedup(seconds, name, baseline)
