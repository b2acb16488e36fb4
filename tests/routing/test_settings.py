"""A setting that is declared once reaches every way in."""

import dataclasses
import inspect
import json

import pytest

from dllm_fast import Calibration, Sampler, route
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import read_run
from dllm_fast.routing.settings import FIELDS
from tests.support import MODEL, tiny


def test_every_setting_is_an_argument_and_a_flag(cli):
    flags, sampler = cli("route", "--help"), dataclasses.fields(Sampler)
    for field in FIELDS:
        assert inspect.signature(route).parameters[field.name].default == field.default
    for name in {field.name for field in (*FIELDS, *sampler)} - {"sampler"}:
        assert f"--{'blank' if name == 'blanks' else name.replace('_', '-')} " in flags


def test_an_unknown_setting_is_named():
    with pytest.raises(TypeError, match="'gen_len'"):
        route(tiny(), "q", gen_len=4)


def test_settings_reach_a_run_and_the_calibration_made_from_it(cli, tmp_path):
    flags = ["--cache=block", "--refresh-every=2", "--block-length=3", "--stop-early", "--stop=e"]
    flags += ["--score=answer", *MODEL]
    cli("eval", "cipher", "--limit=3", "--shots=2", "--out", tmp_path, *flags)
    cli("calibrate", "--run", tmp_path, "--coverage=0.5", "--out", tmp_path / "race.json")
    wanted = Sampler(cache="block", refresh_every=2, block_length=3, stop_early=True, seed=0)
    assert Calibration.load(tmp_path / "race.json").conditions.sampler == wanted

    run = read_run(tmp_path)
    histories = [run.histories(record) for record in run.records]
    assert any(history.stopped for query in histories for history in query.values())
    for record, query in zip(run.records, histories, strict=True):
        for name, score in SCORES.items():
            stored = [placement[f"{name}_confidence"] for placement in record["placements"]]
            assert [1 - score.shortfall(h) for h in query.values()] == pytest.approx(stored)
    methods = json.loads(cli("report", tmp_path, "--json"))["accuracy"]
    assert {score.method for score in SCORES.values()} <= methods.keys()
