"""Every stage of the GPU suite runs at a toy size, and no stage's failure reaches another."""

import json
from functools import partial

import pytest
import torch

from benchmarks import engine, gpu_suite, step
from benchmarks.gpu_code import dry_triton
from benchmarks.stages import Stage, run
from dllm_fast.models.forward.arena import Attention
from dllm_fast.ops import backends
from tests.engine.device import flash_on_the_cpu
from tests.scripted_stages import scripted


def toy_figures(name):
    (stage,) = (stage for stage in gpu_suite.STAGES if stage.name == name)
    return {figure.name: figure for figure in gpu_suite.toy(stage).figures("cpu")}


def distinct_stages():
    """At a toy size, stages that differ only in their arguments are the same."""
    names = {getattr(s.figures, "func", s.figures): s.name for s in reversed(gpu_suite.STAGES)}
    tested_elsewhere = {"smoke", "sweep", "routing-llada-sudoku"}
    return [name for name in reversed(names.values()) if name not in tested_elsewhere]


@pytest.mark.slow
@pytest.mark.parametrize("name", distinct_stages())
def test_a_stage_gives_figures_that_can_be_saved(name):
    figures = toy_figures(name)
    assert figures
    for figure in figures.values():
        assert json.loads(json.dumps(figure.to_dict(), allow_nan=False))["value"] == figure.value
        assert ("(target: " in str(figure)) == (figure.met is not None)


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
    out, ends = tmp_path / "gpu.json", ["raises", "dies", "hangs", "finishes"]
    stages = [Stage(end, 3 if end == "hangs" else 60, partial(scripted, end=end)) for end in ends]
    assert run(stages, "cpu", out, {"device": "A"}) == 3
    results = json.loads(out.read_text())["stages"]
    assert "ZeroDivisionError" in results["raises"]["failure"]
    assert "exit code 9" in results["dies"]["failure"]
    assert "past its limit of 3 s" in results["hangs"]["failure"]
    assert results["finishes"]["failure"] is None
    for result in results.values():
        assert result["figures"]["speed"] == {"value": 2.0, "at_least": 3, "met": False}
    assert "speed: 2 (target: at least 3; MISSED)" in capsys.readouterr().out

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


def test_the_first_five_minutes_are_the_engines():
    first = {stage.name: stage.seconds for stage in gpu_suite.STAGES[:4]}
    assert first.keys() == {"smoke", "packed", "bandwidth", "engine"}
    assert sum(first.values()) <= 300


def test_the_packed_stage_passes_the_packed_call_and_catches_a_wrong_one(monkeypatch):
    monkeypatch.setattr(engine, "has_flash", lambda *_: True)
    with flash_on_the_cpu():
        assert 0 < toy_figures("packed")["windows, deviation from float32 SDPA"].value < 0.02
        monkeypatch.setattr(Attention, "_packed", lambda self, layer, q, *_: q)
        with pytest.raises(RuntimeError, match="is off by"):
            toy_figures("packed")
