"""Reports, mostly on the committed run: twelve capitals, small enough to count."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
from scipy import stats

from dllm_fast import Calibration
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import read_run
from dllm_fast.evaluation.statistics import mcnemar, paired, wilson
from tests.support import MODEL, ROOT, jsonl

STORED = ROOT / "tests/stored/run-v1"


def test_version_1_keeps_opening(cli):
    summary = json.loads(cli("report", STORED, "--json"))
    right = {"Vanilla": 8, "Prefix": 4, "Random": 5, "Best static": 8, "Oracle": 8, "Vote": 4}
    right |= {"Position 0": 4, "Position 1": 3, "Position 2": 8}
    right |= {"Auto-ICL": 4, "Decoded confidence": 5}
    assert summary["accuracy"] == pytest.approx({name: n / 12 for name, n in right.items()})
    assert summary["interval"].keys() == right.keys()
    assert summary["against_vanilla"]["p_value"] == 2 / 2**4
    assert summary["average_confidence"] == pytest.approx([0.710, 0.733, 0.650], abs=1e-3)
    run = read_run(STORED)
    for record in run.records:
        scores = [1 - SCORES["average"].shortfall(h) for h in run.histories(record).values()]
        assert scores == pytest.approx([p["average_confidence"] for p in record["placements"]])


def test_a_stored_run_calibrates_and_reports_with_no_torch(cli, tmp_path):
    cli("calibrate", "--run", STORED, "--out", tmp_path / "race.json")
    assert Calibration.load(tmp_path / "race.json").queries == 12
    program = "import sys; sys.modules['torch'] = None; from dllm_fast.cli import main; main()"
    assert b"Oracle" in subprocess.check_output([sys.executable, "-c", program, "report", STORED])


def test_names_are_no_formula_or_markup(cli, tmp_path):
    manifest = shutil.copytree(STORED, tmp_path / "run") / "manifest.json"
    manifest.write_text(manifest.read_text().replace("answerdotai/ModernBERT-base", "=A1|<b>"))
    rows = list(csv.DictReader(cli("report", manifest.parent, "--csv").splitlines()))
    assert {row["model"] for row in rows} == {"'=A1|<b>"}
    assert float(rows[0]["accuracy"]) == 8 / 12
    assert r"=A1\|\<b\>" in cli("report", manifest.parent, "--markdown")


def test_a_newer_format_and_a_stray_folder_are_named(cli, tmp_path):
    cli("report", tmp_path, error="is not a run")
    (tmp_path / "manifest.json").write_text('{"format": "dllm-fast run", "version": 99}')
    cli("report", tmp_path, error="upgrade dllm-fast")


@pytest.mark.parametrize(
    ("options", "methods"),
    [
        (["--search", "best_first"], {"Auto-ICL"}),
        (["--search", "beam", "--keep", 1], {"Routed (beam)"}),
        (["--positions", "1,4"], {"Vanilla", "Position 1", "Position 4", "Routed (shortlist)"}),
    ],
)
@pytest.mark.slow
def test_a_cheaper_search_reports_only_what_it_can_know(cli, tmp_path, options, methods):
    data = jsonl(tmp_path / "sums.jsonl", [{"input": n, "output": 2 * n} for n in range(16)])
    cli("eval", "custom", "--data", data, *MODEL, "--out", tmp_path, *options)
    finished = [[p["finished"] for p in r["placements"]] for r in read_run(tmp_path).records]
    always = {f"Position {p}" for p in (1, 2, 3) if all(each[p] for each in finished)}
    assert not all(map(all, finished))
    assert json.loads(cli("report", tmp_path, "--json"))["accuracy"].keys() == methods | always


@pytest.mark.parametrize(("right", "n"), [(0, 5), (8, 12), (200, 200), (925, 1319)])
def test_intervals_and_tests_equal_scipys(right, n):
    test = stats.binomtest(right, n)
    assert wilson(right / n, n) == pytest.approx(test.proportion_ci(method="wilson"), abs=1e-12)
    assert mcnemar(right, n - right) == pytest.approx(test.pvalue)


def test_a_paired_difference_worked_out_on_paper():
    found = paired([1] * 6 + [0] * 2 + [1] * 10, [0] * 6 + [1] * 2 + [1] * 10)
    half = 1.96 * (9 - 16 / 20) ** 0.5 / 20
    assert found["interval"] == pytest.approx((0.2 - half, 0.2 + half), abs=1e-4)
    assert (found["difference"], found["p_value"]) == (4 / 18, 2 * (1 + 8 + 28) / 256)


def test_a_report_names_the_sampler_where_it_is_not_the_default(cli):
    run = STORED.with_name("run-v2")
    (line,) = (line for line in cli("report", run).splitlines() if line.startswith("Sampler"))
    stored = json.loads(cli("report", run, "--json"))["sampler"]
    assert {name for name in stored if name in line} == {"block_length", "cache", "stop_early"}
