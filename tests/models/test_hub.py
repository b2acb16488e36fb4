"""What is downloaded, from a mirror on the loopback address that serves files and no listing."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from safetensors.torch import load_file

import dllm_fast
from tests.models.checkpoints import IDS, ROWS, copy_of, logits_of, shard, write_adapter
from tests.support import FIXTURES, tiny


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, body = self.server, b""
        name, revision, file = re.fullmatch("/(.*)/resolve/(.*?)/(.*)", self.path).groups()
        hub.asked.append(file)
        if (commit := hub.commits.get((name, revision))) is None:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif file in hub.failing:
            status, headers = hub.failing[file], {}
        elif (path := hub.folders[commit] / file).is_file():
            body = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
            hub.fetched.add(file)
        else:
            status, headers = 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Files)
        self.commits, self.folders, self.failing, self.asked, self.fetched = {}, {}, {}, [], set()

    def push(self, name, folder, branch="main"):
        commit = f"{len(self.folders):040}"
        self.folders[commit] = folder
        self.commits |= {(name, branch): commit, (name, commit): commit}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=[0.005], daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_hub_id_is_the_model_of_its_folder(hub, family):
    hub.push("some/model", FIXTURES / f"tiny-{family}")
    model = dllm_fast.load("some/model", "cpu")
    assert (model.name, model.fingerprint) == ("some/model", tiny(family).fingerprint)
    hub.asked.clear()
    dllm_fast.load("some/model", "cpu")
    assert hub.asked == ["config.json"]  # for the branch's commit; the cache knows the rest


def test_a_file_that_the_hub_fails_on_is_not_taken_for_absent(hub, recwarn):
    hub.push("some/model", FIXTURES / "tiny-llada")
    hub.failing = {"merges.txt": 404, "vocab.json": 403}  # as a plain web server has it
    dllm_fast.load("some/model", "cpu")
    assert not recwarn
    hub.failing = {"merges.txt": 507}
    with pytest.raises(ValueError, match=r"no answer for its merges\.txt.*HF_HUB_OFFLINE=1"):
        dllm_fast.load("some/model", "cpu")


def test_a_cached_adapter_loads_while_the_hub_fails(hub, tmp_path):
    hub.push("some/adapter", write_adapter(tmp_path / "adapter"))
    logits = logits_of("some/adapter")
    hub.failing = dict.fromkeys(hub.asked, 507)
    assert logits_of("some/adapter").equal(logits)


def test_a_repository_with_no_config_is_refused(hub, tmp_path):
    hub.push("some/model-GGUF", tmp_path)
    with pytest.raises(ValueError, match="is in GGUF"):
        dllm_fast.load("some/model-GGUF")


def test_only_the_files_that_are_needed_are_fetched(hub, tmp_path):
    folder = copy_of("llada", tmp_path)
    shard(folder, load_file(folder / "model.safetensors"), 2)
    shutil.copytree(FIXTURES / "tiny-llada", folder / "checkpoint-500")
    for spare in ("modeling.py", "pytorch_model.bin", "optimizer.safetensors", "train.json"):
        (folder / spare).touch()
    hub.push("some/model", folder)
    dllm_fast.load("some/model", "cpu")
    assert hub.fetched == {
        *("config.json", "generation_config.json", "model.safetensors.index.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
        *("model-0.safetensors", "model-1.safetensors"),
    }


def test_a_revision_picks_the_model(hub, cli):
    hub.push("some/model", FIXTURES / "tiny-llada")
    hub.push("some/model", FIXTURES / "tiny-dream", "v2")
    assert logits_of("some/model", revision="v2").equal(tiny("dream").forward(IDS, ROWS))
    command = ["route", "q", "--gen-length=4", "--device=cpu", "--model"]
    assert cli(*command, "some/model", "--revision=v2") == cli(*command, FIXTURES / "tiny-dream")
    cli(*command, "some/model", "--revision=v3", error="Revision Not Found")


def test_an_adapter_fetches_its_base_at_the_revision_that_it_names(hub, tmp_path):
    hub.push("some/base", FIXTURES / "tiny-llada")
    hub.push("some/base", FIXTURES / "tiny-dream", "v2")
    remote = write_adapter(tmp_path / "a", base_model_name_or_path="some/base", revision="v2")
    hub.push("some/adapter", remote, "tuned")
    logits = logits_of("some/adapter", revision="tuned")
    assert logits.equal(logits_of(write_adapter(tmp_path / "b")))
    assert not logits.allclose(tiny("dream").forward(IDS, ROWS), atol=0.01)


@pytest.mark.parametrize(
    ("name", "architecture", "kind", "cause"),
    [
        ("a/b", "LLaDA2MoeModelLM", "llada2_moe", "LLaDA2MoeModelLM, .* block-causal"),
        ("a/b", "SDARForCausalLM", "sdar", "SDARForCausalLM, .* block-causal"),
        ("a/b", "Fast_dLLM_QwenForCausalLM", "Fast_dLLM_Qwen", "block-causal"),
        ("a/Qwen3-0.6B-diffusion-bd3lm-v0.1", "A2DQwen3LMHeadModel", "a2d-qwen3", "block-causal"),
        ("a/b", "DreamForCausalLM", "Dream", "DreamForCausalLM, .* block-causal"),
        ("a/DreamReasoner-8B", "DreamModel", "Dream", "has dreamreasoner in its name"),
        ("a/b", "LlamaForCausalLM", "llama", "LlamaForCausalLM, which is not supported"),
        ("a/b", "RobertaForCausalLM", "roberta", "RobertaForCausalLM, which is not supported"),
    ],
)
def test_what_cannot_be_routed_is_refused_before_its_weights(
    hub, tmp_path, name, architecture, kind, cause
):
    (folder := tmp_path / "repository").mkdir()
    config = {"architectures": [architecture], "model_type": kind}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    hub.push(name, folder)
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(name)
    assert hub.fetched == {"config.json"}


def test_offline_a_cache_needs_only_the_files_that_the_model_does(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "ab" * 20
    snapshot = shutil.copytree(FIXTURES / "tiny-llada", repository / "snapshots" / commit)
    listed = [*(file.name for file in snapshot.iterdir()), "merges.txt"]
    tree = {
        "format_version": 1,
        "files": {name: {"size": 1, "blob_id": "0" * 40} for name in listed},
    }
    for name, text in (("refs/main", commit), (f"trees/{commit}.json", json.dumps(tree))):
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"merges\.txt"):
        huggingface_hub.snapshot_download("some/model")
    for revision in (None, commit):
        assert logits_of("some/model", revision=revision).equal(tiny().forward(IDS, ROWS))
    with pytest.raises(ValueError, match="'some/other' is no folder"):
        dllm_fast.load("some/other")
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no weights.*out of reach"):
        dllm_fast.load("some/model")


def test_a_block_causal_fine_tune_is_known_by_its_path(tmp_path):
    with pytest.raises(ValueError, match="has bd3lm in its name"):
        dllm_fast.load(copy_of("qwen3", tmp_path / "bd3lm" / "alpaca"))
