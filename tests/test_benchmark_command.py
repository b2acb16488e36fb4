"""`python -m benchmarks` picks benchmarks, keeps their failures apart, and stores their figures."""

import dataclasses
import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.__main__ import main, plan
from benchmarks.catalog import BENCHMARKS
from benchmarks.figures import Figure, speedup, time_ratio
from benchmarks.runner import Job, Result, ResultsFile, run, table
from dllm_fast import environment
from tests.scripted_benchmark import scripted
from tests.support import ROOT


def test_a_figure_stands_beside_its_baseline_and_its_target():
    seconds = {"ours": 0.002, "theirs": 1.5}
    cells = "ours", "750x as fast (2 ms)", "theirs (1.5 s)", "at least 1,000: MISSED"
    assert speedup(seconds, "ours", "theirs", at_least=1000).cells() == cells
    assert time_ratio(seconds, "ours", "theirs", at_most=0.002).met
    assert Figure("faults", 0, at_most=0).to_dict() == dict(
        name="faults", value=0, at_most=0, met=True
    )


def test_the_list_and_the_manual_name_every_benchmark(capsys):
    assert main(["--list"]) == 0
    assert re.findall(r"^  (\S+) ", capsys.readouterr().out, re.MULTILINE) == list(BENCHMARKS)
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert [name for name in BENCHMARKS if not re.search(rf"[` ]{name}`", page)] == []


@pytest.mark.slow
def test_the_command_prints_one_table_and_stores_it(tmp_path, capsys):
    out = tmp_path / "new" / "figures.json"
    assert main(["--toy", "--only", "smoke", "sweep", "--out", str(out)]) == 0
    stored = json.loads(out.read_text())["benchmarks"]
    assert list(stored) == ["smoke", "sweep"]
    assert stored["smoke"]["versions"]["torch"] == torch.__version__
    title, _, _, smoke, sweep = capsys.readouterr().out.splitlines()
    assert title.startswith(stored["smoke"]["machine"])
    assert f"commit {stored['smoke']['commit']}; toy sizes" in title
    assert re.match(r"smoke +the cpu backend +agrees +the reference", smoke)
    assert re.match(r"sweep +it needs a GPU +skipped", sweep)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "rival"], "no benchmark named 'rival'"),
        (["--only", "rivals", "--model", "mine"], "--model is only for overhead, "),
        (["--model", "mine", "--shape", "dream-7b"], "give only one"),
        (["--queries", "0"], "must be a positive whole number"),
        (["--only", "sharing", "--data", "nowhere"], "nowhere is not a folder"),
        (["--toy", "--device", "cuda"], "--toy runs on the CPU"),
        (["--out", "mine.json"], "mine.json exists and is no file of benchmark results"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(
    arguments, cause, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text('{"mine": 1}')
    with pytest.raises(SystemExit):
        main(arguments)
    assert cause in capsys.readouterr().err
    assert Path("mine.json").read_text() == '{"mine": 1}'


def test_a_gpu_gets_its_own_sizes_and_limits_and_a_cpu_benchmark_stays_on_the_cpu(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(environment, "device_name", str.upper)
    chosen = [BENCHMARKS[name] for name in ("long-answer", "attention", "engine")]
    title, jobs = plan(chosen, "cuda", False, {"shape": "dream-7b"}, tmp_path)
    assert re.fullmatch(r"CUDA; .*; attention on CPU", title)
    assert [(job.measure.args, job.measure.keywords, job.seconds) for job in jobs] == [
        (("cuda",), {"shape": "dream-7b"}, 180),
        (("cpu",), {}, None),
        (("cuda",), {"shape": "dream-7b"}, 135),
    ]


def test_what_cannot_run_is_skipped_with_its_reason(tmp_path):
    lacking = dataclasses.replace(BENCHMARKS["smoke"], needs=["json", "not_a_package"])
    _, jobs = plan(
        [lacking, BENCHMARKS["engine"], BENCHMARKS["sharing"]], "cpu", False, {}, tmp_path
    )
    assert [row[1:3] for row in table("", run(jobs)).rows] == [
        ("not_a_package can't be imported", "skipped"),
        ("it needs a GPU", "skipped"),
        ("it needs --data", "skipped"),
    ]


@pytest.mark.slow
def test_a_benchmark_that_fails_keeps_its_figures_and_spoils_no_other(tmp_path, capsys):
    ends = ["hangs", "raises", "dies", "finishes"]
    jobs = [Job(end, partial(scripted, end), {}, 3 if end == "hangs" else 60) for end in ends]
    rows = table("", run(jobs, ResultsFile(tmp_path))).rows
    stored = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert "ZeroDivisionError" in stored["raises"]["failure"]
    assert "exit code 9" in stored["dies"]["failure"]
    assert "past its limit of 3 s" in stored["hangs"]["failure"]
    assert stored["finishes"]["failure"] is None
    for result in stored.values():
        assert result["figures"] == [{"name": "speed", "value": 2.0, "at_least": 3, "met": False}]
    progress = capsys.readouterr().err
    assert int(re.search(r"finishes \(at most (\d+) s", progress)[1]) > 60  # what the others left
    assert ("raises", "ZeroDivisionError", "FAILED", "", "") in rows
    assert rows[-1] == ("finishes", "speed", "2", "", "at least 3: MISSED")


def test_a_later_run_replaces_only_the_results_that_it_measures_again(tmp_path):
    out = tmp_path / "figures.json"
    for name, machine, skipped in (("a", 1, None), ("b", 1, None), ("b", 2, None), ("a", 3, "no")):
        ResultsFile(out).save(Result(Job(name, list, {"machine": machine}, skipped=skipped)))
    stored = json.loads(out.read_text())["benchmarks"]
    assert {name: result["machine"] for name, result in stored.items()} == {"a": 1, "b": 2}
