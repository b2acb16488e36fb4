"""Our pass on a CPU against transformers' own bidirectional Qwen3, on the same random weights."""

import argparse

import torch
import transformers

from benchmarks.measure import medians
from benchmarks.shapes import QWEN3_06B, random_model
from dllm_fast.models.checkpoints.layouts import QWEN3
from dllm_fast.models.checkpoints.tensors import slots
from dllm_fast.models.forward.transformer import Transformer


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
def measure(net: Transformer, tokens: int, gen_length: int, rounds: int) -> dict[str, float]:
    """transformers as the samplers call it, and with its head told to run on the answer alone."""
    theirs = their_model(net)
    ids = torch.randint(400, (1, tokens), generator=torch.Generator().manual_seed(0))
    answer, logits = torch.arange(tokens - gen_length, tokens)[None], {}
    works = {
        "ours": lambda: logits.update(ours=net(ids, answer)),
        "whole": lambda: theirs(ids),
        "kept": lambda: logits.update(kept=theirs(ids, logits_to_keep=gen_length).logits),
    }
    seconds = medians(works, "cpu", rounds)
    return {
        "seconds": seconds["ours"],
        "speedup": seconds["whole"] / seconds["ours"],
        "speedup_over_logits_to_keep": seconds["kept"] / seconds["ours"],
        "logit_error": float((logits["ours"] - logits["kept"]).norm() / logits["kept"].norm()),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--gen-length", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    net = random_model(QWEN3_06B, "cpu", getattr(torch, options.dtype)).forward
    for name, value in measure(net, options.tokens, options.gen_length, options.rounds).items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
