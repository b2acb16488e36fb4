"""The benchmarks for a GPU run at a toy size, and their checks catch a wrong result."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from benchmarks.catalog import BENCHMARKS, SETS
from benchmarks.kernels import bench, step
from benchmarks.kernels.gpu_code import dry_triton
from benchmarks.passes import packed, replays
from benchmarks.passes.floors import Pass
from benchmarks.routing import engine, long_answer
from benchmarks.shapes import LLADA_8B, random_model
from dllm_fast.models.forward import cuda_graphs
from dllm_fast.models.forward.attention.flash import FlashAttention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.ops import backends
from tests.engine.device import flash_on_the_cpu, graphed_twins
from tests.support import ROOT


def toy_figures(name):
    return list(BENCHMARKS[name].measure("cpu", **BENCHMARKS[name].toy))


@pytest.mark.slow
def test_the_engines_benchmark_has_its_targets_and_ends_with_its_one_profile(monkeypatch):
    order, profile, seconds = [], engine.profile, engine.seconds_of
    monkeypatch.setattr(engine, "profile", lambda **k: order.append("profile") or profile(**k))
    for module in (engine, long_answer):
        monkeypatch.setattr(module, "seconds_of", lambda x: order.append("time") or seconds(x))
    figures = toy_figures("engine")
    assert order.index("profile") == len(order) - 1
    assert [x.at_most for x in figures if "its floor" in x.baseline] == [1.3] * 4
    assert [x.at_most for x in figures if x.baseline == engine.PLAIN] == [1.15, 0.7, None, 0.45]


def test_a_floor_counts_the_bytes_of_a_pass():
    net = random_model(dataclasses.replace(LLADA_8B, layers=1), "meta", torch.bfloat16).forward
    weights = 4096 * (4 * 4096 + 3 * 12288 + 2 + 126464)
    assert Pass(5, 950, 32, 32).bytes(net) == 2 * (weights + 5 * 950 * 2 * 4096)


@pytest.mark.slow
def test_each_collects_without_the_packages_that_it_does_not_name():
    done = subprocess.run(
        [sys.executable, "-m", "tests.bare_machine"], cwd=ROOT, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for name, benchmark in BENCHMARKS.items():
        assert (f"{name} collects" in done.stdout.splitlines()) == bool(benchmark.gpu_seconds)
    assert "test_parity.py" in done.stdout


@pytest.mark.slow
def test_the_sweep_compiles_each_setting_and_names_the_fastest():
    with dry_triton(90) as launched, pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "SWEPT_WARPS", (1, 2))
        figures = list(step.sweep("cpu", (1, 2, 512)))
    warps = [x.metadata.num_warps for x in launched if x.name == "scan_kernel"]
    assert warps == [1, 2, 1, 2]
    fastest = min(figures[:6], key=lambda figure: figure.seconds)
    assert {figure.baseline for figure in figures[:6]} == {fastest.name}


def test_a_missing_cuda_backend_is_a_failure_only_where_nvcc_exists(monkeypatch):
    def never_built(name):
        raise ValueError("nvcc was not found when dllm-fast was built")

    monkeypatch.setattr(backends, "_load", never_built)
    monkeypatch.setattr(bench.shutil, "which", lambda program: None)
    assert bench.backends_on("cuda") == ["triton"]
    monkeypatch.setattr(bench.shutil, "which", lambda program: "/bin/nvcc")
    with pytest.raises(ValueError, match="nvcc was not found"):
        bench.backends_on("cuda")


def test_the_gpu_suite_and_the_build_take_eight_minutes_at_most():
    assert SETS["gpu-suite"][:2] == ["smoke", "replays"]
    assert sum(BENCHMARKS[name].gpu_seconds for name in SETS["gpu-suite"]) <= 400


def test_the_packed_benchmark_passes_the_packed_call_and_catches_a_wrong_one(monkeypatch):
    monkeypatch.setattr(packed, "has_flash", lambda *_: True)
    with flash_on_the_cpu():
        figures = {figure.name: figure for figure in toy_figures("packed")}
        assert 0 < figures["windows, deviation"].value < 0.02
        assert figures["elements before the slots"].value > BENCHMARKS["packed"].toy["beyond"]
        monkeypatch.setattr(FlashAttention, "_attend", lambda self, layer, q, *_: q)
        with pytest.raises(RuntimeError, match="is off by"):
            toy_figures("packed")


def test_the_replays_benchmark_passes_graphs_and_catches_one_layer_reading_anothers_keys(
    family, monkeypatch
):
    monkeypatch.setattr(cuda_graphs, "CAPTURE_SIZES", (128, 640))
    with graphed_twins(family, monkeypatch) as (_, graphed, recorders):
        monkeypatch.setattr(replays, "random_model", lambda *_: graphed)
        assert max(figure.value for figure in toy_figures("replays")) < 1e-4
        assert recorders[0].replays == 2 + 4
        monkeypatch.setattr(KVCache, "by_layer", lambda self, places: places.repeat(2, 1))
        with pytest.raises(RuntimeError, match="logits of windows are off"):
            toy_figures("replays")
