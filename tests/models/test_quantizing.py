"""Eight-bit models, against rounding written out by hand."""

import dataclasses
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import dllm_fast
from benchmarks import quantized, quantized_accuracy
from benchmarks.shapes import SHAPES, TOY, random_model
from dllm_fast.models.checkpoints import tensors
from dllm_fast.models.forward.w8a8 import cpu_weight_top
from tests.models.checkpoints import IDS, ROWS, copy_of, logits_of, write_adapter
from tests.support import FIXTURES, MODEL, small, tiny, with_cache

kinds = pytest.mark.parametrize("kind", ["int8", "w8a8", "fp8"])


def rounded(x, kind, top=127):
    """Each row, to what eight bits and one scale can hold."""
    largest = x.abs().amax(-1, keepdim=True)
    if kind == "int8":
        return (x / largest * 127.5).round().clamp(-128, 127) * largest / 127.5
    if kind == "w8a8":
        return (x / largest * top).round() * largest / top
    return (x / (largest / 448)).to(torch.float8_e4m3fn).float() * largest / 448


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@kinds
def test_a_product_rounds_the_weights_and_except_in_int8_each_token_too(kind):
    plain = tiny("dream").forward.blocks[0].qkv
    layer = dllm_fast.load(FIXTURES / "tiny-dream", "cpu", quantize=kind).forward.blocks[0].qkv
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    x *= 10.0 ** torch.arange(-4, 5)[:, None]
    weight = rounded(plain.weight, kind, cpu_weight_top())
    wanted = (x if kind == "int8" else rounded(x, kind)) @ weight.T + plain.bias
    assert distance(layer(x), wanted) < distance(plain(x), wanted) / 5
    torch.testing.assert_close(layer(x)[3:4], layer(x[3:4]))
    torch.testing.assert_close(layer(0 * x)[0], plain.bias.data)


@pytest.mark.parametrize("name", ["llada", "qwen3", "llada-moe"])
def test_an_int8_model_is_that_of_the_rounded_weights(name, tmp_path):
    folder, weights = (
        copy_of(name, tmp_path),
        load_file(FIXTURES / f"tiny-{name}/model.safetensors"),
    )
    for key, weight in weights.items():
        if weight.ndim == 2 and any(map(str.isdigit, key)) and "mlp.gate." not in key:
            weights[key] = rounded(weight, "int8")
    save_file(weights, folder / "model.safetensors")
    wanted, found = logits_of(folder), logits_of(FIXTURES / f"tiny-{name}", quantize="int8")
    assert distance(found, wanted) < distance(tiny(name).forward(IDS, ROWS), wanted) / 3


def test_int8_products_do_not_overflow_float16():
    model = dllm_fast.load(FIXTURES / "tiny-llada", "cpu", "float16", quantize="int8")
    x = torch.full((1, 160), 300.0)
    found = model.forward.blocks[0].down(x.half())
    assert distance(found, tiny().forward.blocks[0].down(x)) < 0.02


def test_one_block_at_most_is_ever_resident_in_full(monkeypatch):
    nets, resident, quantize = [], [], tensors.quantize_block

    class Kept(tensors.Transformer):
        def __init__(self, shape):
            super().__init__(shape)
            nets.append(self)

    def counted(block, kind):
        weights = [x.qkv.weight for x in nets[0].blocks]
        resident.append(sum(type(w) is torch.nn.Parameter and not w.is_meta for w in weights))
        quantize(block, kind)

    monkeypatch.setattr(tensors, "Transformer", Kept)
    monkeypatch.setattr(tensors, "quantize_block", counted)
    dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize="int8")
    assert resident == [1, 1, 1]


def test_int8_brings_llada_under_9_gib():
    one_block = dataclasses.replace(SHAPES["llada-8b"], layers=1)
    net = random_model(one_block, "meta", torch.bfloat16, "int8").forward
    total = quantized.weight_bytes(net) + 31 * quantized.weight_bytes(net.blocks[0])
    assert 8 < total / 2**30 < 9


def test_an_adapter_is_merged_before_the_weights_are_rounded(tmp_path):
    tuned, base = (
        logits_of(write_adapter(tmp_path, lora_alpha=0.5)),
        tiny("dream").forward(IDS, ROWS),
    )
    assert distance(logits_of(tmp_path, quantize="int8"), tuned) < distance(base, tuned) / 3


@kinds
def test_a_quantised_model_pickles_and_takes_a_cache(kind):
    net = dllm_fast.load(FIXTURES / "tiny-llada", "cpu", "bfloat16", quantize=kind).forward
    cached = with_cache(pickle.loads(pickle.dumps(net)), *IDS.shape)
    for window in (None, ROWS):
        torch.testing.assert_close(cached(IDS, ROWS, window, range(2)), net(IDS, ROWS))


def test_a_run_knows_its_quantisation(cli, tmp_path):
    command = ["eval", "cipher", *MODEL, "--limit=1", "--steps=1", "--out", tmp_path]
    cli(*command, "--quantize=int8")
    cli(*command, error="differs in its quantization")
    cli(*command, "--quantize=fp8", error="differs in its quantization")


def test_what_cannot_be_quantised_is_named(tmp_path, monkeypatch):
    small("bert").save_pretrained(tmp_path)
    for folder, cause in [
        (tmp_path, "quantize is for diffusion models"),
        (FIXTURES / "tiny-llada-moe", "mixture of experts; use 'int8'"),
        (FIXTURES / "tiny-qwen3", "divide by 16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dllm_fast.load(folder, "cpu", quantize="fp8")
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(ImportError, match="'quantize' extra"):
        dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize="int8")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gold answers")
def test_the_accuracy_benchmark_at_toy_size(tmp_path):
    name = str(FIXTURES / "tiny-llada")
    exact, _, fp8 = quantized_accuracy.measure(name, tmp_path, 1, steps=1).rows
    assert exact == ("float32", *["0.0% (100.0%)"] * 3)  # random weights answer nothing
    assert fp8[1:] != exact[1:]  # and rounding changes what they say


def test_the_benchmark_at_toy_size():
    found = quantized.measure(TOY, 40, 4, "cpu", rounds=1)
    assert 0 < found["int8"]["logit_error"] < found["fp8"]["logit_error"] < 0.2
    assert found["fp8"]["weights_gib"] < found["bfloat16"]["weights_gib"]
