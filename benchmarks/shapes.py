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

LLADA_8B = Shape(4096, 32, 32, 32, 12288, 126464, 1e-5, 5e5, False, True, False)
DREAM_7B = Shape(3584, 28, 28, 4, 18944, 152064, 1e-6, 1e6, True, False, True)
QWEN3_06B = Shape(
    1024, 28, 16, 8, 3072, 151936, 1e-6, 1e6, False, False, head_dim=128, qk_norm=True, tied=True
)
TOY = dataclasses.replace(LLADA_8B, width=64, layers=2, heads=2, kv_heads=2, mlp=192, vocab=512)
TWO_LAYERS = dataclasses.replace(LLADA_8B, layers=2, vocab=512)  # and next to no head
SHAPES = {
    "llada-8b": LLADA_8B,
    "dream-7b": DREAM_7B,
    "qwen3-0.6b": QWEN3_06B,
    # A sixteenth of LLaDA's width and vocabulary, for a CPU.
    "small": dataclasses.replace(TOY, width=256, layers=32, mlp=768, vocab=7904),
    "toy": TOY,
}
TASKS = {"gsm8k": (950, 256), "sudoku": (250, 24), "toy": (40, 4)}  # tokens in all, and G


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
    """A prompt whose rows are `tokens` long with their answer."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(400, (tokens - gen_length,), generator=generator)
    query, *examples = (piece.tolist() for piece in ids.tensor_split(shots + 1))
    return Prompt(query, examples)
