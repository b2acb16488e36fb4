"""The files of format version 2 in tests/stored keep opening, resuming and routing."""

import shutil

import pytest

import dllm_fast
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import evaluate, read_run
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
