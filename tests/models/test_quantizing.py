"""Eight-bit models, against rounding written out by hand."""

import copy
import dataclasses
import math
import pickle
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import dllm_fast
from benchmarks.passes.floors import weight_bytes
from benchmarks.shapes import SHAPES, TOY, random_model
from dllm_fast.diagnostics.model_check import check_up
from dllm_fast.models.checkpoints import loading, tensors
from dllm_fast.models.forward import onednn
from dllm_fast.models.forward.block import Block
from dllm_fast.models.forward.cpu_blocks import CpuBlock, W8A8Block
from dllm_fast.models.forward.fp8 import Fp8Linear
from dllm_fast.models.forward.preparing import unpack
from dllm_fast.models.forward.w8a8 import W8A8Linear, activation_top
from dllm_fast.models.identity import differing_part
from dllm_fast.ops.step import DTYPES
from tests.models.checkpoints import IDS, ROWS, copy_of, logits_of, write_adapter
from tests.ops.oracle import noise, rotated
from tests.support import FIXTURES, MODEL, needs_gpu, small, tiny, with_cache

kinds = pytest.mark.parametrize("kind", ["int8", "w8a8", "fp8"])


def rounded(x, kind, top=127):
    """Each row, to what eight bits and one scale can hold."""
    x = rotated(x).float() if kind == "w8a8" else x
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
    inputs = x if kind == "int8" else rounded(x, kind, activation_top(x.device))
    wanted = inputs @ rounded(plain.weight, kind).T + plain.bias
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


@pytest.mark.parametrize("kind", ["int8", "w8a8"])
def test_int8_products_do_not_overflow_float16(kind):
    model = dllm_fast.load(FIXTURES / "tiny-llada", "cpu", "float16", quantize=kind)
    x = torch.full((1, 160), 300.0)
    found = model.forward.blocks[0].down(x.half())
    assert distance(found, tiny().forward.blocks[0].down(x)) < 0.02


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp8_gives_the_bits_of_torchao(dtype):
    from torchao import quantization as ao
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    weight, x, bias = (noise(n, n, 64).to(dtype) for n in (64, 9, 1))
    theirs = ao.Float8Tensor.from_hp(
        weight, mm_config=Float8MMConfig(), act_quant_kwargs=QuantizeTensorToFloat8Kwargs()
    )
    layer = Fp8Linear(weight, bias[0])
    assert layer(x).equal(torch.nn.functional.linear(x, theirs, bias[0]))
    assert layer(0 * x).equal(bias.expand(9, -1))


@pytest.mark.parametrize("name", ["llada", "qwen3"])  # Qwen3's head is tied to its embedding
def test_on_a_cpu_w8a8_rounds_the_head_and_leaves_the_embedding(name):
    plain = tiny(name).forward
    net = dllm_fast.load(FIXTURES / f"tiny-{name}", "cpu", quantize="w8a8").forward
    x = noise(0, 9, plain.shape.width)
    wanted = rounded(x, "w8a8", activation_top(x.device)) @ rounded(plain.head.weight, "w8a8").T
    assert distance(net.head(x), wanted) < distance(plain.head(x), wanted) / 5
    assert net.embedding.weight.equal(plain.embedding.weight)


def test_w8a8_keeps_the_small_channels_beside_a_few_large_ones():
    weight, x = noise(0, 48, 1024), noise(1, 40, 1024)
    x[:, ::300] *= 100
    weight[:, ::300] = 0  # so that the answer is all in the small ones
    steps = x.abs().amax(1, keepdim=True) / activation_top(x.device)
    unrotated = distance((x / steps).round() * steps @ weight.T, x @ weight.T)
    plain = W8A8Linear(weight, None)
    for layer in (plain, onednn.PackedW8A8(plain)):
        assert distance(layer(x), x @ weight.T) < unrotated / 4


@pytest.mark.parametrize("width", [64, 100])
def test_in_w8a8_no_row_affects_another_packed_or_not(width):
    weight, x = noise(0, 48, width), noise(1, 99, width)
    x[0], x[1] = 1e20, math.nan
    plain = W8A8Linear(weight, None)
    for layer in (plain, onednn.PackedW8A8(plain)):
        assert layer(x)[7:8].equal(layer(x[7:8]))
        assert distance(layer(x)[2:], x[2:] @ weight.T) < 0.02
        assert layer(x)[1].isnan().all()
        narrow = layer(x[2:].bfloat16())
        assert narrow.dtype == torch.bfloat16
        assert distance(narrow, x[2:] @ weight.T) < 0.02


@pytest.mark.slow
def test_w8a8_is_right_without_vnni_even_if_it_was_rounded_with_it(monkeypatch):
    layer = onednn.PackedW8A8(W8A8Linear(torch.ones(64, 64), None))
    program = """
import pickle, sys, torch
layer = pickle.load(sys.stdin.buffer)
for form in (layer, layer.unpacked()):
    torch.testing.assert_close(form(torch.ones(40, 64)), torch.full((40, 64), 64.0))
"""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(layer), check=True)


@pytest.mark.parametrize("rows", [1, 16, 32, 160])
@pytest.mark.parametrize("linear", [W8A8Linear, Fp8Linear])
def test_on_a_gpu_eight_bits_read_nothing_back_and_suit_cublas(linear, rows):
    """Fake tensors hold no values, so a graph could capture whatever runs on them."""
    products = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._int_mm.default:
                products.append((len(args[0]) > 16, args[0].stride(), args[1].stride()))
            if func is torch.ops.aten._scaled_mm.default:
                by_rows = (args[2].shape, args[3].shape) == ((rows, 1), (1, 48))
                products.append((by_rows, args[0].stride(), args[1].stride()))
            return func(*args, **kwargs or {})

    with FakeTensorMode(), Products():
        weight, x = (torch.empty(n, 64, dtype=torch.bfloat16, device="cuda") for n in (48, rows))
        y = linear(weight, None)(x)
    assert (y.shape, y.dtype, y.device.type) == ((rows, 48), torch.bfloat16, "cuda")
    assert products == [(True, (64, 1), (1, 64))]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_graph_replays_w8a8(device):
    weight, x = (torch.randn(n, 64, device=device) for n in (48, 32))
    layer, graph = W8A8Linear(weight, None), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert distance(y, x @ weight.T) < 0.02


@pytest.mark.parametrize(("width", "octave", "shapes"), [(512, 16, 160), (128, 8, 88)])
def test_onednn_meets_few_shapes_however_many_row_counts_there_are(width, octave, shapes):
    counts = [len(onednn._padded(torch.empty(rows, 0, width))) for rows in range(1, 8193)]
    assert len(set(counts)) == shapes
    assert all(rows <= count <= rows * (1 + 1 / octave) for rows, count in enumerate(counts, 1))


@pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="no CPU support for bfloat16"
)
@pytest.mark.parametrize("amx", [False, True])
def test_bfloat16_is_packed_without_a_copy_except_for_amx(amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    net = dllm_fast.load(FIXTURES / "tiny-dream", "cpu", "bfloat16").forward
    plain = [name for name, x in net.named_parameters() if x.ndim == 2]
    assert len(plain) == (2 + 4 * net.shape.layers if amx else 1)
    ids, rows = IDS.repeat(3, 1)[:, 1:], ROWS.repeat(3, 1)[:, :11]  # 66 tokens, so they are padded
    found = net(ids, rows).float()
    unpack(net)
    for block in net.blocks:
        block.__class__ = CpuBlock  # so that only the products differ
    assert distance(found, net(ids, rows).float()) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llada", "dream", "qwen3"])
def test_in_16_bits_the_cpu_block_is_as_close_to_float32_as_the_plain_one(name, dtype):
    net = dllm_fast.load(FIXTURES / f"tiny-{name}", "cpu", dtype).forward
    unpack(plain := copy.deepcopy(net))
    x, (rope, *_) = noise(0, 67, net.shape.width).to(dtype), net.ropes(torch.arange(67))
    wanted = copy.deepcopy(plain.blocks[0]).float().project(x.float(), rope)
    fused, unfused = (each.blocks[0].project(x, rope) for each in (net, plain))
    for ours, theirs, exact in zip(fused, unfused, wanted, strict=True):
        assert distance(ours, exact) < 1.05 * distance(theirs, exact)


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
    total = weight_bytes(net) + 31 * weight_bytes(net.blocks[0])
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


@pytest.mark.parametrize("kind", ["w8a8", "fp8"])
def test_the_doctor_passes_a_model_whose_activations_are_rounded(kind):
    eager = next(check_up(dllm_fast.load("pocket", "cpu", quantize=kind)))
    assert (eager.mode, eager.fault) == ("eager", None)


def test_a_compiled_model_keeps_its_head_and_is_another_model():
    packed, compiled = (
        dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize="w8a8", compile=compile)
        for compile in (False, True)
    )
    assert compiled.forward.head.weight.equal(tiny().forward.head.weight)
    assert packed.fingerprint != compiled.fingerprint


def test_a_moved_model_never_hands_a_cpu_kernel_what_it_cannot_read():
    def loaded(**options):
        return dllm_fast.load(FIXTURES / "tiny-qwen3", "cpu", "float16", **options).forward

    on_meta = IDS.to("meta"), ROWS.to("meta")
    assert loaded().to("meta")(*on_meta).is_meta
    assert distance(loaded().double()(IDS, ROWS), tiny("qwen3").forward(IDS, ROWS)) < 0.01
    with pytest.raises(ValueError, match=r"loaded on a CPU can't run in torch\.float16 on meta"):
        loaded(quantize="w8a8").to("meta")(*on_meta)


def test_a_run_knows_its_quantisation(cli, tmp_path):
    command = ["eval", "cipher", *MODEL, "--limit=1", "--steps=1", "--out", tmp_path]
    cli(*command, "--quantize=w8a8")
    cli(*command, error="differs in its quantization")
    cli(*command, "--quantize=fp8", error="differs in its quantization")
    manifest = tmp_path / "manifest.json"  # as it was stored before w8a8 rotated its inputs
    manifest.write_text(re.sub(r"\+rounding:\w+", "", manifest.read_text()))
    cli(*command, "--quantize=w8a8", error="differs in its w8a8 rounding")


def test_w8a8_with_seven_bit_activations_is_another_model(monkeypatch):
    def fingerprint(top):
        monkeypatch.setattr(loading, "activation_top", lambda device: top)
        return dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize="w8a8").fingerprint

    assert "VNNI" in differing_part("", fingerprint(127), "", fingerprint(63))


def test_what_cannot_be_quantised_is_named(tmp_path, monkeypatch):
    small("bert").save_pretrained(tmp_path)
    for folder, cause in [
        (tmp_path, "quantize is for diffusion models"),
        (FIXTURES / "tiny-llada-moe", "mixture of experts; use 'int8'"),
        (FIXTURES / "tiny-qwen3", "divide by 16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dllm_fast.load(folder, "cpu", quantize="fp8")
    with pytest.raises(ValueError, match="mixture of experts; use 'int8'"):
        dllm_fast.load(FIXTURES / "tiny-llada-moe", "cpu", quantize="w8a8")
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    for kind in ("w8a8", "fp8"):
        dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize=kind)
    with pytest.raises(ImportError, match="'quantize' extra"):
        dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize="int8")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_a_packed_block_is_the_plain_one_with_its_norms_and_gate_fused(biased, dtype):
    shape = dataclasses.replace(TOY, mlp=100, qkv_bias=biased, out_bias=biased, mlp_bias=biased)
    net = random_model(shape, "cpu", dtype, "w8a8").forward
    packed = net.blocks[0]
    for norm in (packed.attention_norm, packed.mlp_norm):
        norm.weight.copy_(5 * noise(0, 64))
    unpack(plain := copy.deepcopy(packed))
    assert (type(packed), type(plain)) == (W8A8Block, Block)
    x, attended = (noise(1, 2, 67, 64) / 8).to(dtype)
    most = 2e-3 if dtype == torch.float32 else 0.04  # a last bit can tip a rounding to int8
    rope = net.ropes(torch.arange(67))[0]
    assert max(map(distance, packed.project(x, rope), plain.project(x, rope))) < most
    assert distance(packed.mix(x, attended), plain.mix(x, attended)) < most
