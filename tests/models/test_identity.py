"""Runs and calibrations know their model by all that decides its answers."""

import copy
import json
import shutil

import peft
import pytest

import dllm_fast
from dllm_fast import Calibration, Router, calibrate
from dllm_fast.cli.options import ModelOptions
from dllm_fast.evaluation import read_run
from dllm_fast.models.identity import differing_part, of_files
from tests.scripted import EXAMPLES
from tests.support import FIXTURES, MODERNBERT, ROOT, small, tiny

PROMPT = dllm_fast.Prompt([5], [[6]])


def calibrated(model):
    return calibrate(model, [PROMPT], gen_length=2, coverage=0.5)


def use(calibration, model):
    return Router(model, PROMPT, 2, search=calibration)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resharded(family, tmp_path):
    folder = shutil.copytree(FIXTURES / f"tiny-{family}", tmp_path / family)
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index = {"weight_map": {"all": "part-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("file", "change", "part"),
    [
        ("config.json", dict(rope_theta=1e4), "config"),
        ("tokenizer_config.json", dict(chat_template="{{ messages }}"), "tokenizer"),
        ("tokenizer.json", dict(normalizer={"type": "Lowercase"}), "tokenizer"),
        ("config.json", dict(transformers_version="9.0"), None),
    ],
)
def test_a_run_knows_its_config_and_tokenizer(cli, tmp_path, file, change, part):
    folder = shutil.copytree(FIXTURES / "tiny-llada", tmp_path / "model")
    command = [
        "eval",
        "cipher",
        "--model",
        folder,
        "--limit=1",
        "--steps=1",
        "--out",
        tmp_path / "r",
    ]
    cli(*command)
    edit(folder / file, **change)
    ModelOptions.load.cache_clear()  # as in a new process
    cli(*command, error=part and f"differs in its {part}")


def test_shards_of_any_name_count(tmp_path):
    folder = resharded("llada", tmp_path)
    calibration = calibrated(dllm_fast.load(folder, "cpu"))
    with pytest.raises(ValueError, match="differs in its"):
        use(calibration, dllm_fast.load(resharded("dream", tmp_path), "cpu"))
    with (folder / "part-1.safetensors").open("r+b") as file:
        file.seek(400_000)
        file.write(bytes(8))
    with pytest.raises(ValueError, match="differs in its weights"):
        use(calibration, dllm_fast.load(folder, "cpu"))


def test_an_adapted_model_differs_from_its_lora_and_not_from_itself():
    def adapted(net):
        return dllm_fast.adapt(net, tiny("dream").tokenizer)

    base = calibrated(adapted(small("bert")))
    assert not use(base, adapted(small("bert"))).done
    config = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    lora = peft.get_peft_model(small("bert"), config)
    for other in (lora, copy.deepcopy(lora).merge_and_unload()):
        with pytest.raises(ValueError, match="differs in its weights"):
            use(base, adapted(other))
    tuned = calibrated(adapted(lora))
    with lora.disable_adapter(), pytest.raises(ValueError, match="differs in its weights"):
        use(tuned, adapted(lora))


def test_a_calibration_knows_its_dtype():
    with pytest.raises(ValueError, match="dtype 'float32', not 'bfloat16'"):
        use(calibrated(tiny()), dllm_fast.load(FIXTURES / "tiny-llada", "cpu", "bfloat16"))


def test_version_1_fingerprints_fit_the_models_that_made_them(tmp_path):
    stored = Calibration.load(ROOT / "tests/stored/calibration-v1.json")
    with pytest.raises(ValueError, match="differs in its weights"):
        dllm_fast.route(tiny("dream"), "q", EXAMPLES, 8, search=stored)
    model, nothing = dllm_fast.load(resharded("llada", tmp_path), "cpu"), of_files([])
    assert nothing == "e3b0c44298fc1c14"  # what version 1 made of shards with other names
    assert differing_part("llada", nothing, model.name, model.fingerprint) is None
    assert differing_part("dream", nothing, model.name, model.fingerprint) == "name"
    assert differing_part("llada", "", model.name, model.fingerprint) is None  # from `adapt`


def test_a_version_1_run_opens_with_the_values_that_newer_settings_had_then():
    folder = ROOT / "tests/stored/run-v1"
    stored = json.loads((folder / "manifest.json").read_text())["settings"]
    run = read_run(folder)
    assert len(run.scored) == 12
    lacking = dict(fast=False, vote=None, choices=None, blanks=None, schema=None, regex=None)
    sampler_lacking = dict(cache=None, refresh_every=None, stop_early=False, share_examples=False)
    assert not lacking.keys() & stored
    assert not sampler_lacking.keys() & stored["sampler"]
    assert lacking.items() <= run.settings.items()
    assert (stored["sampler"] | sampler_lacking).items() <= run.settings["sampler"].items()


def test_the_stored_run_knows_the_real_model_that_made_it(modernbert):
    then = read_run(ROOT / "tests/stored/run-v1").settings
    assert then["model"] == MODERNBERT
    assert (
        differing_part(then["model"], then["fingerprint"], "moved", modernbert.fingerprint) is None
    )
