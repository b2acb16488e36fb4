import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import dllm_fast
from dllm_fast.models.checkpoint import LLADA, read_shape, slots
from dllm_fast.models.transformer import Transformer
from tests.support import FIXTURES, tiny


def copy_of(family, tmp_path, **config):
    folder = shutil.copytree(FIXTURES / f"tiny-{family}", tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def shard(folder, weights, shards):
    """Round robin, so that every layer spans several files."""
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        part = {name: weights[name].bfloat16().clone() for name in files if files[name] == file}
        save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_bfloat16_shards_load_as_the_same_weights(family, tmp_path):
    folder = copy_of(family, tmp_path)
    shard(folder, load_file(folder / "model.safetensors"), 3)
    model = dllm_fast.load(folder, "cpu")
    assert model.dtype == "bfloat16"
    whole = tiny(family).forward.state_dict()
    for name, weight in model.forward.state_dict().items():
        assert weight.equal(whole[name].bfloat16())


def test_weights_stream_in_without_a_second_copy(tmp_path):
    folder = copy_of("llada", tmp_path, d_model=1024, n_layers=12, mlp_hidden_size=3072)
    with torch.device("meta"):
        net = Transformer(read_shape(LLADA, json.loads((folder / "config.json").read_text())))
    weights = {n: torch.ones(w.shape, dtype=torch.bfloat16) for n, w in slots(LLADA, net).items()}
    shard(folder, weights, 2)
    program = f"""
import re, dllm_fast
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
dllm_fast.load({str(FIXTURES / "tiny-llada")!r}, "cpu")
before = peak()
dllm_fast.load({str(folder)!r}, "cpu")
print(peak() - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", program]))
    assert 0.8 < grown / sum(weight.nbytes for weight in weights.values()) < 1.2


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("LLaDAMoEModel", "llada"),
        ("LLaDA2MoeModelLM", "llada2_moe"),
        ("LlamaForCausalLM", "llama"),
        ("RobertaForCausalLM", "roberta"),
    ],
)
def test_other_architectures_are_refused_on_their_config_alone(
    architecture, kind, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": [architecture], "model_type": kind})
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: tmp_path / file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", pytest.fail)
    with pytest.raises(ValueError, match=f"{architecture}, which is not supported"):
        dllm_fast.load("some/model")


def test_a_hub_id_fetches_no_code(family, monkeypatch):
    folder, patterns = FIXTURES / f"tiny-{family}", []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: folder / file)
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda _, allow_patterns: patterns.extend(allow_patterns) or folder,
    )
    model = dllm_fast.load("some/model", "cpu")
    assert (model.name, model.fingerprint) == ("some/model", tiny(family).fingerprint)
    files = ["model-1.safetensors", "merges.txt", "modeling.py", "pytorch_model.bin"]
    fetched = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=patterns)
    assert list(fetched) == files[:2]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (dict(alibi=True), "alibi=True"),
        (dict(n_layers=4), "no tensor model.transformer.blocks.3"),
        (dict(n_layers=2), "unexpected tensor model.transformer.blocks.2"),
        (dict(mlp_hidden_size=128), "config.json makes it"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(copy_of("llada", tmp_path, **config))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", "model.safetensors is missing or damaged"),
        ("config.json", "config.json is not a JSON object"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_a_cut_off_file_is_named(tmp_path, file, cause):
    path = copy_of("llada", tmp_path) / file
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(path.parent)


@pytest.mark.parametrize(
    ("options", "cause"), [(dict(dtype="int8"), "dtype 'int8'"), (dict(device="gpu"), "'gpu'")]
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(FIXTURES / "tiny-llada", **options)


def test_an_empty_folder_is_no_model(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        dllm_fast.load(tmp_path)
