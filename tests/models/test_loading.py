import json
import pickle
import re
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dllm_fast
from dllm_fast.models.checkpoints.layouts import LLADA, read_shape
from dllm_fast.models.checkpoints.tensors import slots
from dllm_fast.models.forward.transformer import Transformer
from tests.models.checkpoints import IDS, ROWS, copy_of, edit, logits_of, shard
from tests.ranks import spawn
from tests.scripted import saying
from tests.support import FIXTURES, small, tiny


def test_bfloat16_shards_load_as_the_same_weights(family, tmp_path):
    folder = copy_of(family, tmp_path)
    shard(folder, load_file(folder / "model.safetensors"), 3)
    model = dllm_fast.load(folder, "cpu")
    assert model.dtype == "bfloat16"
    whole = tiny(family).forward.state_dict()
    for name, weight in model.forward.state_dict().items():
        assert weight.equal(whole[name].bfloat16())


def loads_within(_, folder, quantize, least, most):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    dllm_fast.load(FIXTURES / "tiny-llada", "cpu", quantize=quantize)
    before = peak()
    dllm_fast.load(folder, "cpu", quantize=quantize)
    assert least < peak() - before < most


@pytest.mark.slow
def test_weights_stream_in_without_a_second_copy(tmp_path):
    folder = copy_of("llada", tmp_path, d_model=1024, n_layers=12, mlp_hidden_size=3072)
    with torch.device("meta"):
        net = Transformer(read_shape(LLADA, json.loads((folder / "config.json").read_text())))
    weights = {n: torch.ones(w.shape, dtype=torch.bfloat16) for n, w in slots(LLADA, net).items()}
    shard(folder, weights, 2)
    size = sum(weight.nbytes for weight in weights.values())
    for quantize, least, most in ((None, 0.8, 1.2), ("int8", 0.4, 0.9)):
        spawn(loads_within, (folder, quantize, least * size, most * size), 1)  # a peak of its own


def refusal(folder, **options):
    with pytest.raises(ValueError, match=r"^[^\n]+$") as error:
        dllm_fast.load(folder, "cpu", **options)
    return str(error.value).replace(f"{folder}/", "")


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llada", dict(alibi=True), "config.json has alibi=True"),
        ("llada", dict(n_layers=4), "no tensor model.transformer.blocks.3"),
        ("llada", dict(n_layers=2), "unexpected tensor model.transformer.blocks.2"),
        ("llada", dict(mlp_hidden_size=128), "config.json makes it"),
        ("llada", dict(mask_token_id=448), "mask_token_id in config.json must be an integer from"),
        ("llada", dict(mask_token_id="405"), "mask_token_id in config.json"),
        ("llada", dict(eos_token_id=[401, 448]), "eos_token_id in config.json"),
        ("llada", dict(eos_token_id=-1), "eos_token_id in config.json"),
        ("llada", dict(d_model=None), "d_model in config.json"),
        ("llada", dict(n_heads="4"), "n_heads in config.json"),
        ("llada", dict(n_heads=0), "n_heads in config.json"),
        ("llada", dict(n_heads=12), "d_model and n_heads in config.json"),
        ("llada", dict(n_kv_heads=3), "n_kv_heads in config.json"),
        ("llada", dict(rms_norm_eps="1e-5"), "rms_norm_eps in config.json"),
        ("llada", dict(max_sequence_length="4k"), "max_sequence_length in config.json"),
        ("llada", dict(architectures="LLaDAModelLM"), "architectures in config.json"),
        ("dream", dict(rope_theta=None), "rope_theta in config.json"),
        ("dream", dict(rope_scaling={"type": "yarn", "factor": 4}), "rope_scaling of type 'yarn'"),
        ("dream", dict(rope_parameters={"rope_type": "dynamic"}), "rope_parameters of type 'dyn"),
        ("dream", dict(rope_parameters={"rope_type": "linear"}), "factor in rope_parameters of"),
        ("dream", dict(rope_parameters={"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("dream", dict(rope_parameters={"full_attention": {}}), "by type of layer"),
        ("dream", dict(partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        ("dream", dict(use_sliding_window=True), "use_sliding_window=True"),
        ("qwen3", dict(layer_types=["full_attention", "sliding_attention"]), "layer_types="),
        ("qwen3", dict(is_causal=True), "is_causal=True"),
        ("qwen3", dict(hidden_act="gelu"), "hidden_act='gelu'"),
        ("qwen3", dict(tie_word_embeddings="no"), "tie_word_embeddings in config.json"),
        ("qwen3", dict(tie_word_embeddings=False), "no tensor lm_head.weight"),
        ("qwen3", dict(vocab_size=404, eos_token_id=1), "the mask token's id in the tokenizer"),
        ("llada-moe", dict(moe_layer_freq=[0, 1]), "moe_layer_freq=[0, 1]"),
        ("llada-moe", dict(norm_topk_prob=True), "norm_topk_prob=True"),
        ("llada-moe", dict(num_experts_per_tok=9), "num_experts_per_tok in config.json"),
        ("llada", dict(quantization_config={"quant_method": "gptq"}), "quantised with gptq"),
        ("dream", dict(quantization_config={"quant_method": "awq"}), "quantised with awq"),
        ("dream", dict(quantization_config={"load_in_4bit": True}), "with bitsandbytes"),
        ("dream", dict(quantization={"bits": 4}), "quantised with MLX"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, family, config, cause):
    assert cause in refusal(copy_of(family, tmp_path, **config))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "mo', "is not a JSON object"),
        ("[]", "is not a JSON object"),
        ("{}", "must be a dict, got None"),
        ('{"weight_map": {"a": null}}', "must give the file of each tensor"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, text, cause):
    folder = copy_of("llada", tmp_path)
    shard(folder, load_file(folder / "model.safetensors"), 2)
    (folder / "model.safetensors.index.json").write_text(text)
    assert f"model.safetensors.index.json {cause}" in refusal(folder)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors", "config.json"])
def test_a_missing_file_is_named(tmp_path, family, file):
    folder = copy_of(family, tmp_path)
    (folder / file).unlink()
    assert f"no {file}" in refusal(folder)


@pytest.mark.parametrize(
    ("suffix", "dtype", "cause"),
    [
        ("qweight", torch.int32, "quantised with GPTQ or AWQ"),
        ("weight", torch.float8_e4m3fn, "quantised to torch.float8_e4m3fn"),
        ("weight", torch.int8, "quantised to torch.int8"),
    ],
)
def test_quantised_tensors_are_named_though_the_config_is_silent(tmp_path, suffix, dtype, cause):
    folder, name = copy_of("llada", tmp_path), "model.transformer.blocks.0.q_proj"
    weights = load_file(FIXTURES / "tiny-llada/model.safetensors")
    weights[f"{name}.{suffix}"] = weights.pop(f"{name}.weight").to(dtype)
    save_file(weights, folder / "model.safetensors")
    assert cause in refusal(folder)


def test_gguf_is_named(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/model-Q4_K_M.gguf").touch()
    assert "is in GGUF" in refusal(tmp_path / "a")


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_load_as_the_same_model(family, tmp_path, shards):
    folder = copy_of(family, tmp_path)
    (folder / "model.safetensors").unlink()
    weights = load_file(FIXTURES / f"tiny-{family}/model.safetensors")
    files = dict.fromkeys(weights, "pytorch_model.bin")
    if shards > 1:
        files = {name: f"pytorch_model-{i % shards}.bin" for i, name in enumerate(weights)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({name: weights[name] for name in files if files[name] == file}, folder / file)
    assert logits_of(folder).equal(tiny(family).forward(IDS, ROWS))


def test_a_bin_file_is_read_as_tensors_only(tmp_path):
    folder = copy_of("llada", tmp_path)
    (folder / "model.safetensors").unlink()
    path = folder / "pytorch_model.bin"
    torch.save({"weight": Fraction(1, 2)}, path)
    assert "pytorch_model.bin holds more than tensors" in refusal(folder)
    path.write_bytes(path.read_bytes()[:200])
    assert "pytorch_model.bin is missing or damaged" in refusal(folder)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_auto_is_the_configs_dtype_or_else_the_weights(tmp_path, key):
    folder = copy_of("llada", tmp_path)
    assert dllm_fast.load(folder, "cpu", "auto").dtype == "float32"
    edit(folder / "config.json", **{key: "bfloat16"})
    assert dllm_fast.load(folder, "cpu", "auto").dtype == "bfloat16"


def test_every_token_that_ends_an_answer_ends_the_text(tmp_path):
    """DiffuCoder ends with its padding, and LLaDA-MoE's turns with a token of its own."""
    folder = copy_of("dream", tmp_path)
    edit(folder / "generation_config.json", eos_token_id=[400, 7])
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
    tokenizer.add_tokens(["<|role_end|>", "<|dlm_pad|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").unlink()  # it names the old padding
    model = dllm_fast.load(folder, "cpu")
    a, b, *ends = tokenizer.convert_tokens_to_ids(
        ["a", "b", "<|padding|>", "<|role_end|>", "<|dlm_pad|>", "<|im_end|>"]
    )
    for end in (400, 7, *ends):
        assert dllm_fast.decode(saying(model, [a, end, b]), "q", gen_length=3).text == "a"
    assert model.eos_ids[0] == 400  # the one that ban_eos bans


@pytest.mark.parametrize("kind", ["llada", "dream", "qwen3", "llada-moe", "bert", "modernbert"])
def test_a_loaded_model_pickles(kind, tmp_path):
    if "bert" in kind:
        small(kind, pad_token_id=0, intermediate_size=32).save_pretrained(tmp_path)
        tiny("dream").tokenizer.save_pretrained(tmp_path)
    model = dllm_fast.load(tmp_path, "cpu") if "bert" in kind else tiny(kind)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.forward(IDS, ROWS).equal(model.forward(IDS, ROWS))
    assert copy.tokenizer("a b").input_ids == model.tokenizer("a b").input_ids


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", "model.safetensors is missing or damaged"),
        ("config.json", "config.json is not a JSON object"),
        ("tokenizer.json", "tokenizer"),
        ("tokenizer_config.json", "tokenizer_config.json is not a JSON object"),
    ],
)
def test_a_cut_off_file_is_named(tmp_path, file, cause):
    path = copy_of("llada", tmp_path) / file
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(path.parent)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(dtype="int8"), "dtype 'int8'"),
        (dict(device="gpu"), "'gpu'"),
        (dict(quantize="int4"), "quantize 'int4'"),
        (dict(revision="main"), "is for a hub id"),
        (dict(revision=3), "revision must be"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(FIXTURES / "tiny-llada", **options)


def test_an_empty_folder_is_no_model(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        dllm_fast.load(tmp_path)
