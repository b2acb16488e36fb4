"""Checkpoints to test on: changed copies of the fixtures, and transformers' own models."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file

import dllm_fast
from tests.support import FIXTURES, small, tiny

IDS = torch.randint(3, 400, (2, 12), generator=torch.Generator().manual_seed(0))
ROWS = torch.arange(12).expand(2, -1)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_of(family, tmp_path, **config):
    folder = shutil.copytree(FIXTURES / f"tiny-{family}", tmp_path / "model")
    edit(folder / "config.json", **config)
    return folder


def shard(folder, weights, shards):
    """Round robin, so that every layer spans several files."""
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        part = {name: weights[name].bfloat16().clone() for name in files if files[name] == file}
        save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def logits_of(name, **options):
    return dllm_fast.load(name, "cpu", **options).forward(IDS, ROWS)


def scramble(parameters):
    """So that no norm is all ones, and no bias or LoRA factor all zeros."""
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)


def bidirectional(kind, **options):
    """transformers' own Llama, Qwen2 or Qwen3, with no causal mask."""
    options = dict(intermediate_size=48, num_key_value_heads=1, is_causal=False) | options
    net = small(kind, transformers.AutoModelForCausalLM, **options)
    scramble(net.parameters())
    return net


def save_as(architecture, net, folder, **options):
    net.save_pretrained(folder, **options)
    tiny("qwen3").tokenizer.save_pretrained(folder)
    edit(folder / "config.json", architectures=[architecture])
    return folder


def write_adapter(folder, tensors=None, **options):
    """For tiny-dream. By default it adds 0.02 to each weight of the first layer's queries."""
    name = "model.layers.0.self_attn.q_proj"
    ones = {f"{name}.lora_A.weight": torch.ones(1, 64), f"{name}.lora_B.weight": torch.ones(64, 1)}
    folder.mkdir(exist_ok=True)
    tensors = {
        f"base_model.model.{k}": v for k, v in (ones if tensors is None else tensors).items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=1, lora_alpha=0.02, target_modules=["q_proj"])
    config["base_model_name_or_path"] = str(FIXTURES / "tiny-dream")
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return folder
