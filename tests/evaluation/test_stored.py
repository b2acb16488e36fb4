"""The files of each format version in tests/stored keep opening, resuming and routing."""

import copy
import json
import shutil

import pytest

import dllm_fast
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.evaluation.schema import Graded
from dllm_fast.routing.settings import defaults
from tests.support import ROOT

RUN, CALIBRATION = ROOT / "tests/stored/run-v2", ROOT / "tests/stored/calibration-v2.json"
SAMPLER = dllm_fast.Sampler(cache="block", block_length=4, stop_early=True, seed=0)


def test_the_runs_traces_still_give_its_scores():
    run = read_run(RUN)
    assert len(run.scored) == 4
    for record in run.records:
        histories = run.histories(record).values()
        assert any(history.stopped for history in histories)
        for name, score in SCORES.items():
            stored = [placement[f"{name}_confidence"] for placement in record["placements"]]
            assert [1 - score.shortfall(h) for h in histories] == pytest.approx(stored)


def test_the_run_grows_and_the_calibration_routes(tmp_path):
    model, folder = dllm_fast.load("pocket", "cpu"), shutil.copytree(RUN, tmp_path / "run")
    run = evaluate(model, "cipher", limit=5, gen_length=16, sampler=SAMPLER, out=folder)
    assert len(run.scored) == 5
    settings, record = run.like() | dict(search=CALIBRATION, positions=None), run.records[0]
    winner = dllm_fast.route(model, record["input"], **settings).winner
    assert winner.text == record["placements"][winner.position]["text"]


def test_version_4_grows_under_the_choices_that_fast_made(tmp_path):
    folder = shutil.copytree(RUN.with_name("run-v4"), tmp_path / "run")
    model, asked = dllm_fast.load("pocket", "cpu"), dict(sampler=dllm_fast.Sampler(seed=0), shots=2)
    run = evaluate(model, "cipher", limit=3, fast=True, out=folder, **asked)
    assert (len(run.scored), run.settings["sampler"]["share_examples"]) == (3, True)
    calibration = dllm_fast.Calibration.load(RUN.with_name("calibration-v3.json"))
    settings = run.like() | dict(search=calibration, positions=None)
    assert dllm_fast.route(model, "BADCAFED", **settings).winner.finished
    with pytest.raises(ValueError, match="this calibration is for constraint None, not 'regex'"):
        dllm_fast.route(model, "BADCAFED", **settings | {"regex": "[A-N]+"})


def test_every_version_is_read_as_one_shape_of_plain_dicts():
    runs = [read_run(folder) for folder in sorted(ROOT.glob("tests/stored/run-*"))]
    keys = {frozenset(p) for run in runs for record in run.records for p in record["placements"]}
    assert keys == {frozenset(Graded.__annotations__)}
    assert len({frozenset(run.settings["sampler"]) for run in runs}) == 1
    oldest = runs[0].records[0]
    assert (oldest["shared"], oldest["placements"][0]["least_confidence"]) == (False, None)
    for run in runs:
        held = [run.manifest, run.records[0]["placements"]]
        assert json.loads(json.dumps(held)) == held


def test_a_setting_that_a_run_lacks_keeps_its_meaning_when_its_default_changes(monkeypatch):
    changed = defaults() | {"vote": "text"}
    changed["sampler"]["cache"] = "block"
    monkeypatch.setattr("dllm_fast.evaluation.schema.defaults", lambda: changed)
    settings = read_run(ROOT / "tests/stored/run-v1").settings
    assert (settings["vote"], settings["sampler"]["cache"]) == (None, None)


def test_a_placement_read_from_a_run_can_be_printed_and_compared():
    seen = []
    read_run(RUN, {"Spy": lambda placement: seen.append(placement) or 0})
    assert repr(seen[0]).startswith("Placement(position=0, text='FMJGADJM', finished=True, ")
    assert seen[0] == copy.copy(seen[0]) != seen[1]


@pytest.mark.filterwarnings("ignore:this run's rows brought")
def test_version_3_gives_its_model_examples_and_traces_back():
    seen = []
    run = read_run(RUN.with_name("run-v3"), {"Spy": lambda placement: seen.append(placement) or 0})
    assert run.manifest["columns"] == {"input_key": "plain", "output_key": "cipher"}
    model, record = dllm_fast.load(**run.manifest["loading"], device="cpu"), run.records[0]
    settings = run.like() | {"examples": record["examples"], "positions": None}
    live = dllm_fast.route(model, record["input"], **settings).placements
    for then, now in zip(seen[:3], live, strict=True):
        assert (then.text, then.input_ids) == (now.text, now.input_ids)
        assert then.trace == pytest.approx(now.trace, abs=1e-4)
