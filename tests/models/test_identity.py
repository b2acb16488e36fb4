"""Runs and calibrations know their model by all that decides its answers."""

import copy
import json
import shutil
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import save_file

import dllm_fast
from dllm_fast import Calibration, Router, calibrate
from dllm_fast.analysis.grouping import families
from dllm_fast.cli.like import same_model
from dllm_fast.cli.options import ModelOptions
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.models.identity import differing_part, of_files, of_tensors
from tests.analysis.runs import make_run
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
        ("generation_config.json", dict(eos_token_id=[7]), "end tokens"),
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


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("model.safetensors", save_file),
        ("pytorch_model.bin", torch.save),
        ("pytorch_model.bin", partial(torch.save, _use_new_zipfile_serialization=False)),
    ],
)
def test_a_change_to_any_tensor_is_seen(tmp_path, name, save):
    tensors = {"a": torch.ones(2**20), "b": torch.ones(3), "c": torch.ones(8000)}
    tensors |= {"d": torch.ones(2**20), "empty": torch.ones(0)}

    def digest():
        save(tensors, tmp_path / name)
        return of_tensors([tmp_path / name])

    seen = [digest()]
    assert digest() == seen[0]
    for tensor, where in (("a", slice(None)), ("b", 1), ("c", 5432), ("d", slice(None))):
        tensors[tensor][where] = 2
        seen.append(digest())
    assert len(set(seen)) == 5


def test_a_tensor_between_the_samples_of_its_file_stops_a_resume(tmp_path):
    folder = shutil.copytree(ROOT / "dllm_fast/models/pocket", tmp_path / "model")
    how = dict(limit=1, shots=1, steps=1, out=tmp_path / "run")
    evaluate(dllm_fast.load(folder, "cpu"), "cipher", **how)
    path = folder / "model.safetensors"
    sampled, content = of_files([path]), bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for name in (name for name in header if "norm" in name):
        changed = content.copy()
        changed[start + header[name]["data_offsets"][0]] ^= 1
        path.write_bytes(changed)
        if of_files([path]) == sampled:
            break
    else:
        pytest.fail("every norm lies in a sample of the file")
    with pytest.raises(ValueError, match="differs in its weights"):
        evaluate(dllm_fast.load(folder, "cpu"), "cipher", **how)


@pytest.mark.filterwarnings("error:the run measured")
def test_an_earlier_releases_run_is_of_the_same_model_as_a_new_one():
    old = read_run(ROOT / "tests/stored/run-v4")
    new = same_model(old, ModelOptions(device="cpu")).fingerprint
    other = new.replace("+tensors:", "+tensors:0")
    runs = [make_run([[True]], fingerprint=x) for x in (old.settings["fingerprint"], new, new)]
    assert [len(family) for family in families(runs, ())] == [3]
    assert len(families([*runs, make_run([[True]], fingerprint=other)], ())) == 2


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
