"""`route --like` repeats how a run's model was loaded, and the names of its columns."""

import dataclasses
import json
import shutil

import pytest

import dllm_fast
from dllm_fast.cli.like import same_model
from dllm_fast.cli.options import ModelOptions
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.models import identity
from tests.analysis.runs import make_run
from tests.support import FIXTURES, jsonl, tiny

ROWS = [{"q": f"{i} + {i}", "a": 2 * i} for i in range(3)]
SMALL = dict(data=ROWS, input_key="q", output_key="a", shots=1, gen_length=2)

pytestmark = pytest.mark.filterwarnings("error:the run measured")


def test_a_folder_its_dtype_and_the_columns_are_found_from_elsewhere(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    run = evaluate(dllm_fast.load("tiny-dream", "cpu", "bfloat16"), out=tmp_path / "run", **SMALL)
    monkeypatch.chdir(tmp_path)
    record, like = run.records[0], ["route", "--like", "run", "--device=cpu", "--queries"]
    (tmp_path / "lines.txt").write_text(record["input"])
    for queries in (
        [jsonl(tmp_path / "same.jsonl", [{"q": record["input"], "input": "not this"}])],
        [jsonl(tmp_path / "other.jsonl", [{"input": record["input"]}]), "--input-key=input"],
        ["lines.txt"],
    ):
        line = json.loads(cli(*like, *queries))
        wanted = record["placements"][1]["average_confidence"]
        assert line["placements"][1]["average_confidence"] == pytest.approx(wanted, abs=2e-3)
    with pytest.raises(UserWarning, match="differs in its dtype"):
        cli(*like, "lines.txt", "--dtype=float32")


def test_a_model_that_moved_is_named_and_a_resumed_run_follows_it(cli, tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-llada", tmp_path / "model")
    evaluate(dllm_fast.load(folder, "cpu"), out=tmp_path / "run", **SMALL)
    shutil.rmtree(folder)
    like = ["route", "1 + 1", "--like", tmp_path / "run", "--device=cpu"]
    cli(*like, error="say where it is with --model")
    named = cli(*like, "--model", FIXTURES / "tiny-llada")
    evaluate(tiny(), out=tmp_path / "run", **SMALL)
    assert cli(*like) == named
    cli(*like, "--shots=0", error="--like brings its own")


STORED = dict(name="org/adapter", revision="abc", base="/b", dtype="float16", quantize="w8a8")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, STORED),
        ({"revision": "v2"}, STORED | {"revision": "v2"}),
        ({"model": "mine"}, STORED | {"name": "mine", "revision": None, "base": None}),
    ],
)
def test_each_argument_of_load_is_repeated_unless_it_is_given(monkeypatch, given, wanted):
    run = make_run([[True]], fingerprint=tiny().fingerprint)
    run.manifest["loading"], asked = STORED, []
    monkeypatch.setattr(ModelOptions, "load", lambda self: asked.append(self) or tiny())
    same_model(run, ModelOptions(**given))
    assert {key: getattr(asked[0], key.replace("name", "model")) for key in wanted} == wanted


def test_a_model_says_how_to_load_it_again():
    model = dllm_fast.load("pocket", "cpu", quantize="w8a8")
    assert model.loading == {"name": "pocket", "dtype": "float32", "quantize": "w8a8"}
    assert dllm_fast.load(**model.loading, device="cpu").fingerprint == model.fingerprint


def test_an_older_runs_quantisation_is_read_from_its_fingerprint():
    run = make_run([[True]], fingerprint="f0" + identity.part("quantization", "int8"))
    assert run.manifest["loading"] == {"name": "toy", "dtype": "float32", "quantize": "int8"}


def test_a_model_that_was_built_in_python_is_asked_for(cli, tmp_path):
    evaluate(dataclasses.replace(tiny(), name="", loading={}), out=tmp_path, **SMALL)
    assert "name" not in read_run(tmp_path).manifest["loading"]
    cli("route", "x", "--like", tmp_path, error="was built in Python; name one with --model")


def test_a_model_that_changed_in_its_place_is_used_only_if_it_is_named():
    run = make_run([[True]], fingerprint="f0")
    run.manifest["loading"] = {"name": str(FIXTURES / "tiny-llada")}
    with pytest.raises(ValueError, match=r"differs in its weights.*--model to use it anyway"):
        same_model(run, ModelOptions(device="cpu"))
    with pytest.warns(UserWarning, match="its verdict may not hold"):
        same_model(run, ModelOptions(model=str(FIXTURES / "tiny-llada"), device="cpu"))
