"""The compiled block: how it rounds, and how few graphs it needs."""

import dataclasses
import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

import dllm_fast
from benchmarks.shapes import TOY, random_model
from dllm_fast.models.forward import compiling, w8a8
from dllm_fast.models.forward.block import Block
from dllm_fast.models.forward.fp8 import Fp8Linear
from dllm_fast.models.forward.preparing import unpack
from dllm_fast.models.forward.w8a8 import W8A8Linear
from tests.models import dry_inductor
from tests.support import FIXTURES, needs_gpu, tiny, with_cache

pytestmark = pytest.mark.slow
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@devices
def test_one_compiled_block_serves_every_layer_and_length_and_cache(device):
    torch._dynamo.reset()
    counters.clear()
    compiled = dllm_fast.load(FIXTURES / "tiny-dream", device, compile=True).forward
    for batch, length, answer in ((5, 40, 8), (3, 77, 8), (2, 16, 16), (4, 130, 5)):
        ids = torch.arange(batch * length, device=device).view(batch, length) % 400
        rows = torch.arange(answer, device=device).repeat(batch, 1)
        wanted = tiny("dream", device).forward(ids, rows)
        torch.testing.assert_close(compiled(ids, rows), wanted, atol=1e-3, rtol=0)
    with torch.inference_mode():
        compiled(ids.clone(), rows.clone())
    cached = with_cache(compiled, 4, 130)
    for window in (None, rows):
        torch.testing.assert_close(cached(ids, rows, window, range(4)), wanted, atol=1e-3, rtol=0)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # the halves before and after attention


@devices
def test_bfloat16_rounds_as_it_does_uncompiled(device):
    block = random_model(TOY, device, torch.bfloat16).forward.blocks[0]
    unpack(block)
    generator = torch.Generator(device).manual_seed(0)
    x, attended = torch.randn(2, 300, TOY.width, generator=generator, device=device).bfloat16()
    for half, second in ((Block.mix, attended), (Block.project, attended.float().view(300, 2, 32))):
        with torch.no_grad():
            results = compiling.compile_rowwise(half)(block, x, second), half(block, x, second)
        for compiled, eager in zip(*map(tree_leaves, results), strict=True):
            assert (compiled != eager).float().mean() < 0.01  # by default it is over 0.1


@devices
@pytest.mark.parametrize(
    ("name", "quantize"),
    [("qwen3", "int8"), ("llada", "fp8"), ("dream", "w8a8"), ("llada-moe", "int8")],
)
def test_head_norms_experts_and_eight_bits_compile_whole(device, name, quantize, monkeypatch):
    if device == "cuda" and quantize == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no GPU with FP8")
    compile = torch.compile
    if device == "cpu":  # tracing is what can fail here; Inductor would take half a minute
        monkeypatch.setattr(
            torch, "compile", lambda f, options, **k: compile(f, backend="aot_eager", **k)
        )
    folder = FIXTURES / f"tiny-{name}"
    compiled, eager = (
        dllm_fast.load(folder, device, "bfloat16", compile=flag, quantize=quantize).forward
        for flag in (True, False)
    )
    unpack(eager)  # the layers that are compiled; test_quantizing.py has the packed ones
    eager.head = compiled.head  # which is never compiled, and which only packing rounds
    for length in (16, 23):
        ids = torch.arange(2 * length, device=device).view(2, length)
        found, wanted = (net(ids, ids[:, :4] % length).float() for net in (compiled, eager))
        assert (found - wanted).norm() <= (0.05 if device == "cuda" else 0.01) * wanted.norm()


@pytest.mark.parametrize(
    ("linear", "product", "conversion"),
    [(Fp8Linear, "_scaled_mm", "e4m3x2"), (W8A8Linear, "_int_mm", "cvt.rni.f32.f32")],
    ids=["fp8", "w8a8"],
)
def test_for_an_h100_all_of_a_layer_but_its_product_is_fused(
    linear, product, conversion, tmp_path, monkeypatch
):
    monkeypatch.setattr(w8a8, "activation_top", lambda device: w8a8.TOP)
    sources, weight = dry_inductor.record_sources(monkeypatch), torch.ones(48, 128).bfloat16()
    layer, run = (
        linear(weight, torch.ones(48).bfloat16()),
        compiling.compile_rowwise(linear.forward),
    )
    with torch.no_grad():
        for rows in (40, 64):
            run(layer, weight.new_ones(rows, 128))
    (source,) = sources
    assert re.findall(r"extern_kernels\.(\w+)", source) == [product]
    kernels = list(dry_inductor.binaries(source, tmp_path))
    assert len(kernels) <= (1 if linear is Fp8Linear else 3)
    assert any(conversion in kernel.asm["ptx"] for kernel in kernels)


@torch._dynamo.config.patch(recompile_limit=2)  # monkeypatch would undo it by deleting it
def test_many_models_in_one_process_all_stay_compiled(monkeypatch):
    graphs, compile = [], torch.compile

    def counted(function, options, **settings):  # Dynamo has the limit; Inductor only takes time
        return compile(function, backend=lambda g, _: graphs.append(g) or g.forward, **settings)

    monkeypatch.setattr(torch, "compile", counted)
    for mlp in (8, 16, 24):
        net = random_model(dataclasses.replace(TOY, mlp=mlp), "cpu", torch.bfloat16).forward
        unpack(net)  # `load` packs only a model that it doesn't compile
        net.compiled = True
        for batch, length in ((2, 9), (1, 5), (3, 7)):
            ids = torch.zeros(batch, length, dtype=torch.int64)
            net(ids, ids[:, :1])
    assert len(graphs) == 3 * 3  # both halves, and the second again for a lone row
