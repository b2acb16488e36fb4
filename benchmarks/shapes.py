"""The true shapes of the models and tasks, for benchmarks that run without their weights."""

import dataclasses

import torch

from benchmarks.plain import PlainTransformer
from dllm_fast import Model, Prompt
from dllm_fast.models.checkpoints.layouts import DREAM, LLADA, LLADA_MOE, QWEN3
from dllm_fast.models.checkpoints.tensors import slots
from dllm_fast.models.forward.preparing import prepare
from dllm_fast.models.forward.quantizing import quantize_block
from dllm_fast.models.forward.transformer import Shape, Transformer

MODERNBERT = "answerdotai/ModernBERT-base"  # the real weights that a CPU can run
LLADA_8B = Shape(4096, 32, 32, 32, 12288, 126464, 1e-5, 5e5, False, True, False)
DREAM_7B = Shape(3584, 28, 28, 4, 18944, 152064, 1e-6, 1e6, True, False, True)
QWEN3_06B = Shape(
    1024, 28, 16, 8, 3072, 151936, 1e-6, 1e6, False, False, head_dim=128, qk_norm=True, tied=True
)
TOY = dataclasses.replace(LLADA_8B, width=64, layers=2, heads=2, kv_heads=2, mlp=192, vocab=512)
SHAPES = {
    "llada-8b": LLADA_8B,
    "dream-7b": DREAM_7B,
    "qwen3-0.6b": QWEN3_06B,
    # An eighth of LLaDA's width, depth and vocabulary, for work that would take a CPU hours.
    "llada-eighth": dataclasses.replace(
        LLADA_8B, width=512, layers=4, heads=4, kv_heads=4, mlp=1536, vocab=LLADA_8B.vocab // 8
    ),
    "toy": TOY,
    "toy-qwen3": dataclasses.replace(QWEN3_06B, width=64, layers=2, mlp=192, vocab=512),
}
TASKS = {"gsm8k": (950, 256), "sudoku": (250, 24), "toy": (40, 4)}  # tokens in all, and G


def fastest_dtype(device: str) -> torch.dtype:
    """Return bfloat16, except on a CPU that would have to emulate it."""
    emulated = device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.float32 if emulated else torch.bfloat16


def random_model(
    shape: Shape, device: torch.device | str, dtype: torch.dtype, quantize: str | None = None
) -> Model:
    with torch.device("meta"):
        net = Transformer(shape)
    torch.manual_seed(0)
    weights = {
        name: torch.normal(float("norm" in name), 0.02, x.shape, device=device, dtype=dtype)
        for name, x in net.state_dict().items()
    }
    net.load_state_dict(weights, assign=True)
    del weights
    if shape.tied:
        net.head.weight = net.embedding.weight
    if quantize:
        net.quantization = quantize
        for block in net.blocks:
            quantize_block(block, quantize)
    prepare(net, None)  # as `load` does
    family = "dream" if shape.shifted else "llada"
    return Model(mask_id=shape.vocab - 1, forward=net, device=device, family=family)


def plain_twin(net: Transformer) -> PlainTransformer:
    shape = net.shape
    layout = (
        DREAM
        if shape.shifted
        else LLADA_MOE
        if shape.experts
        else QWEN3
        if shape.qk_norm
        else LLADA
    )
    return PlainTransformer(layout, shape, slots(layout, net))


def random_prompt(tokens: int, gen_length: int, shots: int = 4) -> Prompt:
    """Return a prompt whose rows are `tokens` long with their answer."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(400, (tokens - gen_length,), generator=generator)
    query, *examples = (piece.tolist() for piece in ids.tensor_split(shots + 1))
    return Prompt(query, examples)


def few_shot_prompt(tokens: int, gen_length: int, query: int) -> Prompt:
    """Return a prompt like `random_prompt`'s, with four examples and a query of `query` tokens."""
    ids = random_prompt(tokens, gen_length, shots=0).query
    return Prompt(ids[:query], [ids[query + k :: 4] for k in range(4)])
