"""Adapters, against PEFT's own unmerged forward."""

import copy
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import dllm_fast
from dllm_fast.analysis.flops import read_size
from dllm_fast.models.identity import differing_part
from tests.models.checkpoints import (
    IDS,
    bidirectional,
    copy_of,
    edit,
    logits_of,
    save_as,
    scramble,
    write_adapter,
)
from tests.support import FIXTURES, small, tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore:::peft.tuners.tuners_utils", "ignore:.*save_embedding_layers", "ignore:.*weight_tying"
)
Q = "model.layers.0.self_attn.q_proj"


def tune(net, base, folder, safe=True, embeddings="auto", **options):
    """Saves an adapter of `net`, which lies in `base`, and returns its logits."""
    before = net(IDS).logits
    net.name_or_path = str(base)
    tuned = peft.get_peft_model(net, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    scramble(p for p in tuned.parameters() if p.requires_grad)
    tuned.eval().save_pretrained(folder, safe_serialization=safe, save_embedding_layers=embeddings)
    after = tuned(IDS).logits
    assert not after.allclose(before, atol=0.01)
    return after


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules="all-linear"),
        dict(target_modules=["k_proj", "up_proj"], use_rslora=True, layers_to_transform=[1]),
        dict(
            target_modules=["q_proj", "v_proj"],
            rank_pattern={"v_proj": 2},
            alpha_pattern={"layers.1.self_attn.q_proj": 20, "^v_proj": 99},
        ),
        dict(target_modules=["q_proj"], bias="all", safe=False),
        dict(target_modules=["embed_tokens"]),
        dict(target_modules=["lm_head"]),
        dict(target_modules=["o_proj"], modules_to_save=["lm_head", "norm"]),
        dict(target_modules=["q_proj"], modules_to_save=["embed_tokens"], embeddings=True),
        dict(target_modules=["embed_tokens"], embeddings=False, ensure_weight_tying=True),
        dict(target_modules=["lm_head"], ensure_weight_tying=True),
        dict(
            target_modules=["embed_tokens"],
            rank_pattern={"embed_tokens": 2},
            ensure_weight_tying=True,
        ),
        dict(target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        dict(
            target_modules=["q_proj"],
            modules_to_save=["lm_head"],
            ensure_weight_tying=True,
            embeddings=True,
        ),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapters_folder_gives_pefts_logits(tmp_path, tied, options):
    net = bidirectional("qwen2", tie_word_embeddings=tied)
    base = save_as("A2DQwen2LMHeadModel", net, tmp_path / "base")
    wanted = tune(net, base, tmp_path / "adapter", **options)
    torch.testing.assert_close(logits_of(tmp_path / "adapter"), wanted, atol=2e-4, rtol=0)


def test_an_adapter_saved_by_transformers_or_from_a_compiled_model_is_the_same(tmp_path):
    net = bidirectional("qwen2")
    net.name_or_path = str(save_as("A2DQwen2LMHeadModel", net, tmp_path / "base"))
    net.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    net.eval().save_pretrained(folder := tmp_path / "adapter")
    torch.testing.assert_close(logits_of(folder), net(IDS).logits, atol=2e-4, rtol=0)
    file = folder / "adapter_model.safetensors"
    wrapped = {
        k.replace("model.", "model._orig_mod.", 2): v.clone() for k, v in load_file(file).items()
    }
    save_file(wrapped, file)
    torch.testing.assert_close(logits_of(folder), net(IDS).logits, atol=2e-4, rtol=0)


def test_base_replaces_the_one_that_an_adapter_names(tmp_path, cli):
    usual, base = write_adapter(tmp_path / "usual"), FIXTURES / "tiny-dream"
    lost = write_adapter(tmp_path / "lost", base_model_name_or_path="/their/disk", revision="v2")
    command = ["route", "q", "--gen-length=4", "--device=cpu", "--model"]
    cli(*command, lost, error="--base")
    assert cli(*command, lost, "--base", base) == cli(*command, usual)
    model = dllm_fast.load(lost, "cpu", base=base)
    assert model.fingerprint == dllm_fast.load(usual, "cpu").fingerprint
    beside = write_adapter(copy_of("llada", tmp_path))
    assert logits_of(beside, base=base).equal(logits_of(usual))
    with pytest.raises(ValueError, match="base is for a LoRA adapter"):
        dllm_fast.load(base, base=base)


def test_a_named_adapters_subfolder_is_pointed_out(tmp_path):
    write_adapter(tmp_path / "sums")
    with pytest.raises(ValueError, match=r"try .*sums$"):
        dllm_fast.load(tmp_path)


def test_an_adapter_beside_the_weights_is_merged_into_those(tmp_path):
    net = bidirectional("qwen3", head_dim=8)
    save_as("A2DQwen3LMHeadModel", net, tmp_path)
    wanted = tune(net, FIXTURES / "tiny-qwen3", tmp_path, target_modules="all-linear")
    torch.testing.assert_close(logits_of(tmp_path), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(
    ("kind", "targets"), [("bert", ["value", "word_embeddings"]), ("modernbert", ["Wqkv", "Wo"])]
)
def test_a_masked_lms_adapter_gives_pefts_logits(tmp_path, kind, targets, beside):
    net, base = small(kind, pad_token_id=0, intermediate_size=32), tmp_path / "base"
    net.save_pretrained(base)
    tiny("dream").tokenizer.save_pretrained(base)
    folder = base if beside else tmp_path / "adapter"
    wanted = tune(net, base, folder, target_modules=targets)
    torch.testing.assert_close(logits_of(folder), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llada", "model.transformer.blocks.1.up_proj"),
        ("llada", "model.transformer.ff_out"),
        ("llada-moe", "model.layers.0.mlp.experts.3.up_proj"),
    ],
)
def test_an_adapter_is_its_product_added_to_the_weight(tmp_path, family, name):
    weights = load_file(FIXTURES / f"tiny-{family}/model.safetensors")
    rows, columns = weights[f"{name}.weight"].shape
    a, b = torch.randn(2, columns), torch.randn(rows, 2)
    factors = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    base = str(FIXTURES / f"tiny-{family}")
    write_adapter(tmp_path / "a", factors, r=2, lora_alpha=0.5, base_model_name_or_path=base)
    merged = copy_of(family, tmp_path)
    weights[f"{name}.weight"] = weights[f"{name}.weight"] + b @ a / 4
    save_file(weights, merged / "model.safetensors")
    torch.testing.assert_close(logits_of(tmp_path / "a"), logits_of(merged), atol=1e-4, rtol=0)


def test_an_adapter_may_bring_a_config_and_its_own_tokenizer(tmp_path):
    shutil.copy(FIXTURES / "tiny-dream/config.json", write_adapter(tmp_path))
    tokenizer = copy.deepcopy(tiny("dream").tokenizer)
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path)
    assert dllm_fast.load(tmp_path, "cpu").tokenizer.chat_template == "{{ messages }}"


def test_an_adapter_has_its_bases_size(tmp_path):
    assert read_size(str(write_adapter(tmp_path))) == read_size(str(FIXTURES / "tiny-dream"))


def test_an_adapter_is_part_of_the_identity_wherever_it_lies(tmp_path):
    def difference(first, second):
        return differing_part("a", first.fingerprint, "b", dllm_fast.load(second).fingerprint)

    tuned = dllm_fast.load(write_adapter(tmp_path / "adapter"))
    assert difference(tiny("dream"), tmp_path / "adapter") == "adapter"
    assert difference(tuned, write_adapter(copy_of("dream", tmp_path))) is None
    edit(tmp_path / "adapter/adapter_config.json", lora_alpha=2)
    assert difference(tuned, tmp_path / "adapter") == "adapter"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(peft_type="IA3"), "peft_type='IA3'"),
        (dict(use_dora=True), "use_dora=True"),
        (dict(lora_bias=True), "lora_bias=True"),
        (dict(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (dict(layer_replication=[[0, 2]]), "layer_replication="),
        (dict(trainable_token_indices=[0]), "trainable_token_indices="),
        (dict(invented_next_year=3), "invented_next_year=3"),
        (dict(lora_alpha="16"), "lora_alpha in"),
        (dict(alpha_pattern={"(": 2}), "alpha_pattern in"),
        (dict(base_model_name_or_path=None), "base_model_name_or_path in"),
        (dict(base_model_name_or_path="/no/such/base"), "base_model_name_or_path in .*such/base"),
        (dict(base_model_name_or_path=str(FIXTURES / "tiny-llada")), f"changes {Q}.weight, which"),
        (dict(tensors={}), "holds no tensors"),
        (dict(tensors={f"{Q}.lora_A.weight": torch.ones(1, 64)}), "only one of"),
        (dict(tensors={f"{Q}.lora_{x}.weight": torch.ones(1, 1) for x in "AB"}), r"\[1, 1\], but"),
        (dict(tensors={f"{Q}.lora_{x}.weight": torch.ones(2, 3) for x in "AB"}), "unlike ranks"),
        (dict(tensors={"lm_head.weight": torch.ones(450, 64)}), r"\[450, 64\].*resized, merge"),
        (dict(tensors={f"{Q}.lora_{x}.weight": torch.ones(0) for x in "AB"}), "shard.*gather"),
    ],
)
def test_what_we_cannot_merge_is_named(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        dllm_fast.load(write_adapter(tmp_path, **options), "cpu")


def test_an_adapter_needs_its_tensors_and_a_plain_base(tmp_path):
    first = write_adapter(tmp_path / "first")
    with pytest.raises(ValueError, match="has an adapter too"):
        dllm_fast.load(write_adapter(tmp_path / "second", base_model_name_or_path=str(first)))
    with pytest.raises(ValueError, match="whose base is itself"):
        dllm_fast.load(write_adapter(first, base_model_name_or_path=str(first)))
    (first / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"neither adapter_model\.safetensors nor"):
        dllm_fast.load(first)
