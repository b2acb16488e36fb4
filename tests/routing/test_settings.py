"""A setting that is declared once reaches every way in."""

import inspect
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import dllm_fast
from dllm_fast import Calibration, Sampler, route
from dllm_fast.declare import values_of
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import read_run
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import FIELDS, NAMES, SAMPLER_FIELDS, SAMPLER_NAMES
from tests.support import MODEL, ROOT, tiny

WORDING = ("template", "blanks", "separator", "instruction", "stop", "chat")
CALLS = {  # how each starts, and the settings that it leaves out
    "route(model, 'q'": (route, ()),
    "decode(model, 'q'": (dllm_fast.decode, ("search", "positions", "vote")),
    "route_many(model, ['q']": (dllm_fast.route_many, ()),
    "Router(model, Prompt([1])": (dllm_fast.Router, (*WORDING, "fast", "choices", "weigh")),
    "Engine(model).submit('q'": (dllm_fast.Engine.submit, ()),
    "calibrate(model, ['q']": (dllm_fast.calibrate, ("search", "vote", "choices", "weigh")),
    "evaluation.evaluate(model, out='o'": (dllm_fast.evaluation.evaluate, ()),
}


def test_every_setting_is_a_real_keyword_and_a_flag(cli):
    for call, left_out in list(CALLS.values())[:5]:
        own = inspect.unwrap(call.__init__ if inspect.isclass(call) else call)
        assert not hasattr(own, "__signature__")
        defaults = {name: p.default for name, p in inspect.signature(own).parameters.items()}
        wanted = {field.name: field.default for field in FIELDS if field.name not in left_out}
        assert {name: defaults[name] for name in NAMES & defaults.keys()} == wanted
    flags = cli("route", "--help")
    for name in (NAMES | SAMPLER_NAMES) - {"sampler"}:
        assert f"--{'blank' if name == 'blanks' else name.replace('_', '-')} " in flags


@pytest.mark.slow
def test_a_users_mypy_checks_every_setting_of_every_call(tmp_path):
    lines, wanted = ["from dllm_fast import *", "model = load('pocket')"], []
    for start, (_, left_out) in CALLS.items():
        fields = [field for field in FIELDS if field.name not in left_out]
        lines.append(f"{start}, {', '.join(f'{f.name}={f.default!r}' for f in fields)})")
        for fault, code in (
            *((f"{f.name}=1.5", "arg-type") for f in fields),
            ("serach=1", "call-arg"),
        ):
            lines.append(f"{start}, {fault})")
            wanted.append((str(len(lines)), code))
    (tmp_path / "user.py").write_text("\n".join(lines))
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir", os.devnull, "user.py"]
    own = os.environ | {"MYPYPATH": str(ROOT), "PYTHONPATH": ""}
    out = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True).stdout
    assert re.findall(r"^user.py:(\d+): error: .*\[([\w-]+)\]$", out, re.MULTILINE) == wanted


@pytest.mark.parametrize("start", [start for start in CALLS if "Engine" not in start])
@pytest.mark.parametrize(
    ("typo", "advice"),
    [("gen_len", "did you mean 'gen_length'"), ("temperature", r"write sampler=Sampler\(temp")],
)
def test_a_typos_error_names_the_call_and_the_nearest_setting(start, typo, advice):
    names = {name: getattr(dllm_fast, name) for name in dllm_fast.__all__} | {"model": tiny()}
    with pytest.raises(
        TypeError, match=rf"^{CALLS[start][0].__name__}\(\) takes no '{typo}'; {advice}"
    ):
        eval(f"{start}, {typo}=4)", names)


@pytest.mark.parametrize("name", [f.name for f in (*FIELDS, *SAMPLER_FIELDS) if f.type is bool])
def test_a_boolean_setting_takes_no_text(name):
    kind = Sampler if name in SAMPLER_NAMES else Options
    assert getattr(kind(**{name: np.True_}), name)
    with pytest.raises(ValueError, match=f"{name} must be True or False, got 'no'"):
        kind(**{name: "no"})


def test_settings_reach_a_run_and_the_calibration_made_from_it(cli, tmp_path):
    flags = ["--cache=block", "--refresh-every=2", "--block-length=3", "--stop-early", "--stop=e"]
    flags += ["--score=answer", *MODEL]
    cli("eval", "cipher", "--limit=3", "--shots=2", "--out", tmp_path, *flags)
    cli("calibrate", "--run", tmp_path, "--coverage=0.5", "--out", tmp_path / "race.json")
    wanted = Sampler(cache="block", refresh_every=2, block_length=3, stop_early=True, seed=0)
    stored = Calibration.load(tmp_path / "race.json").conditions.sampler
    assert values_of(stored, Sampler) == values_of(wanted, Sampler)

    run = read_run(tmp_path)
    histories = [run.histories(record) for record in run.records]
    assert any(history.stopped for query in histories for history in query.values())
    for record, query in zip(run.records, histories, strict=True):
        for name, score in SCORES.items():
            stored = [placement[f"{name}_confidence"] for placement in record["placements"]]
            assert [1 - score.shortfall(h) for h in query.values()] == pytest.approx(stored)
    methods = json.loads(cli("report", tmp_path, "--json"))["accuracy"]
    assert {score.method for score in SCORES.values()} <= methods.keys()
