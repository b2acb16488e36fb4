"""Every stage of the GPU suite runs at a toy size, and no stage's failure reaches another."""

import dataclasses
import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks import engine, gpu_suite, packed, replays, step
from benchmarks.floors import Pass
from benchmarks.gpu_code import dry_triton
from benchmarks.shapes import LLADA_8B, random_model
from benchmarks.stages import Stage, run
from dllm_fast.models.forward import cuda_graphs
from dllm_fast.models.forward.attention.flash import FlashAttention
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.ops import backends
from tests.engine.device import flash_on_the_cpu, graphed_twins
from tests.scripted_stages import scripted
from tests.support import ROOT


def toy_figures(name):
    (stage,) = (stage for stage in gpu_suite.STAGES if stage.name == name)
    return {figure.name: figure for figure in gpu_suite.toy(stage).figures("cpu")}


def distinct_stages():
    """At a toy size, stages that differ only in their arguments are the same."""
    names = {s.figures.keywords["function"]: s.name for s in reversed(gpu_suite.STAGES)}
    tested_elsewhere = {"sweep", "routing-llada-sudoku", *(x.name for x in gpu_suite.DEFAULT)}
    return [name for name in reversed(names.values()) if name not in tested_elsewhere]


@pytest.mark.slow
@pytest.mark.parametrize("name", distinct_stages())
def test_a_stage_gives_figures_that_can_be_saved(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # a rival's
    figures = toy_figures(name)
    assert figures
    for figure in figures.values():
        assert json.loads(json.dumps(figure.to_dict(), allow_nan=False))["value"] == figure.value
        assert ("(target: " in str(figure)) == (figure.met is not None)


@pytest.mark.slow
def test_the_engine_stage_has_its_targets_and_ends_with_its_one_profile(monkeypatch):
    order, profile, seconds = [], engine.profile, engine._seconds
    monkeypatch.setattr(engine, "profile", lambda **k: order.append("profile") or profile(**k))
    monkeypatch.setattr(engine, "_seconds", lambda work: order.append("time") or seconds(work))
    figures = toy_figures("engine")
    assert order.index("profile") == len(order) - 1
    json.dumps([figure.to_dict() for figure in figures.values()], allow_nan=False)
    assert [x.at_most for name, x in figures.items() if "its floor" in name] == [1.3] * 4
    assert [x.at_most for name, x in figures.items() if f"over {engine.PLAIN}" in name] == [
        1.15,
        0.7,
        None,
        0.45,
    ]


def test_a_floor_counts_the_bytes_of_a_pass():
    net = random_model(dataclasses.replace(LLADA_8B, layers=1), "meta", torch.bfloat16).forward
    weights = 4096 * (4 * 4096 + 3 * 12288 + 2 + 126464)
    assert Pass(5, 950, 32, 32).bytes(net) == 2 * (weights + 5 * 950 * 2 * 4096)


@pytest.mark.slow
def test_every_stage_collects_without_the_packages_that_it_does_not_name():
    done = subprocess.run(
        [sys.executable, "-m", "tests.bare_machine"], cwd=ROOT, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for stage in gpu_suite.STAGES:
        assert f"{stage.name} collects" in done.stdout
    assert "test_parity.py" in done.stdout


@pytest.mark.slow
def test_routing_reports_each_methods_passes_and_its_targets():
    figures = toy_figures("routing-llada-sudoku")
    rows = [figure.value for figure in figures.values() if isinstance(figure.value, dict)]
    # Random weights give fixed costs only, and no agreement.
    assert [(row["passes"], row["same_placement"]) for row in rows[:6]] == [
        (n, None) for n in (4, 25, 4, 25, 9, 13)
    ]
    assert sum(figure.met is not None for figure in figures.values()) == 4


@pytest.mark.slow
def test_the_sweep_compiles_each_setting_and_names_the_fastest():
    with dry_triton(90) as launched, pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "SWEPT_WARPS", (1, 2))
        figures = list(step.sweep("cpu", (1, 2, 512)))
    warps = [x.metadata.num_warps for x in launched if x.name == "scan_kernel"]
    assert warps == [1, 2, 1, 2]
    fastest = min(figures[:6], key=lambda figure: figure.value)
    assert figures[6].value in fastest.name


@pytest.mark.slow
def test_the_command_runs_only_the_stages_that_it_is_given(tmp_path, capsys):
    out = tmp_path / "new" / "gpu.json"
    assert gpu_suite.main(["--toy", "--only", "smoke", "--out", str(out)]) == 0
    report = json.loads(out.read_text())
    assert report["machine"]["torch"] == torch.__version__
    assert list(report["stages"]) == ["smoke"]
    assert "cpu agrees with the reference: true" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stage_that_fails_keeps_its_figures_and_spoils_no_other(tmp_path, capsys):
    out, ends = tmp_path / "gpu.json", ["hangs", "raises", "dies", "finishes"]
    stages = [Stage(end, 3 if end == "hangs" else 60, partial(scripted, end=end)) for end in ends]
    assert run(stages, "cpu", out, {"device": "A"}) == 3
    results = json.loads(out.read_text())["stages"]
    assert "ZeroDivisionError" in results["raises"]["failure"]
    assert "exit code 9" in results["dies"]["failure"]
    assert "past its limit of 3 s" in results["hangs"]["failure"]
    assert results["finishes"]["failure"] is None
    for result in results.values():
        assert result["figures"]["speed"] == {"value": 2.0, "at_least": 3, "met": False}
    printed = capsys.readouterr().out
    assert "speed: 2 (target: at least 3; MISSED)" in printed
    assert int(re.search(r"finishes \(at most (\d+) s", printed)[1]) > 60  # what the others left
    assert "| raises | ZeroDivisionError |  | FAILED |" in printed
    assert printed.endswith("| finishes | speed | 2 | at least 3; MISSED |\n\n")

    for device, kept in (("A", ends), ("B", ends[-1:])):
        assert run(stages[-1:], "cpu", out, {"device": device}) == 0
        assert list(json.loads(out.read_text())["stages"]) == kept


def test_a_missing_cuda_backend_is_a_failure_only_where_nvcc_exists(monkeypatch):
    def never_built(name):
        raise ValueError("nvcc was not found when dllm-fast was built")

    monkeypatch.setattr(backends, "_load", never_built)
    monkeypatch.setattr(step.shutil, "which", lambda program: None)
    assert step.backends_on("cuda") == ["triton"]
    monkeypatch.setattr(step.shutil, "which", lambda program: "/bin/nvcc")
    with pytest.raises(ValueError, match="nvcc was not found"):
        step.backends_on("cuda")


def test_a_stage_without_its_package_is_skipped_by_name_and_a_folder_is_written_into(
    tmp_path, capsys
):
    assert run([Stage("a", 9, pytest.fail, ["json", "not_a_package"])], "cpu", tmp_path, {}) == 0
    assert "a is skipped: not_a_package can't be imported" in capsys.readouterr().out
    assert (
        "not_a_package" in json.loads((tmp_path / "gpu.json").read_text())["stages"]["a"]["skipped"]
    )


def test_the_default_stages_and_the_build_take_eight_minutes_at_most():
    assert [stage.name for stage in gpu_suite.DEFAULT[:2]] == ["smoke", "replays"]
    assert sum(stage.seconds for stage in gpu_suite.DEFAULT) <= 400


def test_the_packed_stage_passes_the_packed_call_and_catches_a_wrong_one(monkeypatch):
    monkeypatch.setattr(packed, "has_flash", lambda *_: True)
    with flash_on_the_cpu():
        figures = toy_figures("packed")
        assert 0 < figures["windows, deviation from float32 SDPA"].value < 0.02
        assert figures["elements before the slots"].value > gpu_suite.TOY["beyond"]
        monkeypatch.setattr(FlashAttention, "_attend", lambda self, layer, q, *_: q)
        with pytest.raises(RuntimeError, match="is off by"):
            toy_figures("packed")


def test_the_replays_stage_passes_graphs_and_catches_one_layer_reading_anothers_keys(
    family, monkeypatch
):
    monkeypatch.setattr(cuda_graphs, "CAPTURE_SIZES", (128, 640))
    with graphed_twins(family, monkeypatch) as (_, graphed, recorders):
        monkeypatch.setattr(replays, "random_model", lambda *_: graphed)
        assert max(figure.value for figure in toy_figures("replays").values()) < 1e-4
        assert recorders[0].replays == 2 + 4
        monkeypatch.setattr(KVCache, "by_layer", lambda self, places: places.repeat(2, 1))
        with pytest.raises(RuntimeError, match="logits of windows are off"):
            toy_figures("replays")
