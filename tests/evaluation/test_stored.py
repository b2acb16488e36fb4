"""The files of each format version in tests/stored keep opening and routing."""

import copy
import dataclasses
import json
import shutil

import pytest

import dllm_fast
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.evaluation.schema import StoredPlacement
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.settings import defaults
from tests.support import ROOT

RUN, CALIBRATION = ROOT / "tests/stored/run-v2", ROOT / "tests/stored/calibration-v2.json"


def test_the_runs_traces_still_give_its_scores():
    run = read_run(RUN)
    assert len(run.scored) == 4
    for record in run.records:
        histories = run.histories(record).values()
        assert any(history.stopped for history in histories)
        for name, score in SCORES.items():
            stored = [placement[f"{name}_confidence"] for placement in record["placements"]]
            assert [1 - score.shortfall(h) for h in histories] == pytest.approx(stored)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_earlier_releases_run_is_not_resumed_and_not_changed(version, tmp_path):
    stored = RUN.with_name(f"run-v{version}")
    folder = shutil.copytree(stored, tmp_path / "run")
    with pytest.raises(ValueError, match=r"another release.*report still opens it.*another folder"):
        evaluate(dllm_fast.load("pocket", "cpu"), "cipher", limit=5, out=folder)
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in stored.iterdir())


def test_version_2_of_a_run_and_a_calibration_routes():
    model, run = dllm_fast.load("pocket", "cpu"), read_run(RUN)
    settings, record = run.like() | dict(search=CALIBRATION, positions=None), run.records[0]
    winner = dllm_fast.route(model, record["input"], **settings).winner
    assert winner.text == record["placements"][winner.position]["text"]


def test_version_4_routes_under_the_choices_that_fast_made():
    model, run = dllm_fast.load("pocket", "cpu"), read_run(RUN.with_name("run-v4"))
    assert run.like()["sampler"].share_examples
    calibration = dllm_fast.Calibration.load(RUN.with_name("calibration-v3.json"))
    settings = run.like() | dict(search=calibration, positions=None)
    assert dllm_fast.route(model, "BADCAFED", **settings).winner.finished
    with pytest.raises(ValueError, match="this calibration is for constraint None, not 'regex'"):
        dllm_fast.route(model, "BADCAFED", **settings | {"regex": "[A-N]+"})


def test_version_5_keeps_why_an_answer_lost():
    run = read_run(RUN.with_name("run-v5"))
    for record in run.records:
        first, winner = record["placements"][0], record["placements"][record["position"]]
        assert (first["text"], first["flaw"], winner["flaw"]) == ("[1,4]", "invalid", None)
        assert first["parse_error"]
    result = dllm_fast.route(dllm_fast.load("pocket", "cpu"), "7", **run.like())
    assert len(result.parsed) == 2


def test_every_version_is_read_as_one_shape_of_plain_dicts():
    runs = [read_run(folder) for folder in sorted(ROOT.glob("tests/stored/run-*"))]
    keys = {frozenset(p) for run in runs for record in run.records for p in record["placements"]}
    assert keys == {frozenset(StoredPlacement.__annotations__)}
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
    wording = {name: settings.pop(name) for name in ("examples", *vars(Wording()))}
    prompt = dllm_fast.Prompt.from_text(model, record["input"], **wording)
    closed = dataclasses.replace(prompt, _trim=0)  # its rows ended with the separator
    live = dllm_fast.route(model, closed, **settings).placements
    for then, now in zip(seen[:3], live, strict=True):
        assert (then.text, then.input_ids) == (now.text, now.input_ids)
        assert then.trace == pytest.approx(now.trace, abs=1e-4)
