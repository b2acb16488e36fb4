"""A hub id or a folder to a `Model`. No code is ever fetched."""

import dataclasses
import json
import os
from pathlib import Path

import huggingface_hub
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from dllm_fast.checks import check_choice
from dllm_fast.models import identity, modernbert
from dllm_fast.models.checkpoint import (
    LAYOUTS,
    Config,
    Layout,
    locate,
    read_shape,
    read_transformer,
)
from dllm_fast.models.huggingface import adapt
from dllm_fast.models.model import Model
from dllm_fast.models.onednn import pack_linears
from dllm_fast.models.tokens import end_ids

_POCKET = Path(__file__).with_name("pocket")
_DTYPES = ("float32", "bfloat16", "float16")


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    compile: bool | None = None,
) -> Model:
    """Load LLaDA, Dream or any Hugging Face masked LM.

    Args:
        name: A hub id, a folder, or "pocket" for the small model that comes with the package.
        device: By default the current CUDA device if there is one, else the CPU.
        dtype: float32, bfloat16 or float16. By default the checkpoint's own.
        compile: Whether to compile LLaDA's or Dream's block. By default, on a GPU.

    >>> load("answerdotai/ModernBERT-base", device="cpu").max_length
    8192
    """
    name, target = os.fspath(name), _device(device)
    if name == _POCKET.name and not os.path.isdir(name):
        name = str(_POCKET)
    if dtype is not None:
        dtype = str(dtype).removeprefix("torch.")
        check_choice("dtype", dtype, _DTYPES)
    precision = None if dtype is None else getattr(torch, dtype)

    config_path = _fetch_config(name)
    try:
        config = json.loads(config_path.read_bytes())
        architecture = next(iter(config.get("architectures") or ()), config.get("model_type"))
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{config_path} is not a JSON object: {error}") from error

    if layout := LAYOUTS.get(architecture):
        compiled = target.type == "cuda" if compile is None else compile
        model = _load_diffusion(name, layout, config, target, precision, compiled)
    elif _is_masked_lm(architecture, config):
        if compile:
            raise ValueError(f"compile=True is for LLaDA and Dream, and {name} is {architecture}")
        model = _load_masked_lm(name, target, precision)
    else:
        raise ValueError(
            f"{name} is a {architecture}, which is not supported; "
            f"use LLaDA or Dream ({', '.join(LAYOUTS)}) or a Hugging Face masked LM"
        )
    label = Path(name).resolve().name if os.path.isdir(name) else name
    folder = config_path.parent
    weights = identity.of_folder(folder, locate(folder).values() if layout else _shards(folder))
    known = identity.fingerprint(weights, config, model.tokenizer)
    return dataclasses.replace(model, name=label, fingerprint=known)


def _shards(folder: Path) -> list[Path]:
    """The files that transformers reads, where an index names them."""
    indexes = sorted(folder.glob("*.index.json"))[:1]  # safetensors sorts first, and goes first
    maps = (json.loads(index.read_bytes())["weight_map"] for index in indexes)
    return [path for files in maps for name in files.values() if (path := folder / name).exists()]


def _device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.item()  # "meta" holds no values
        return probe.device  # "cuda" has become "cuda:0"
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {device!r} can't be used: {error}") from error


def _fetch_config(name: str) -> Path:
    if os.path.isdir(name):
        if not (path := Path(name, "config.json")).is_file():
            raise ValueError(f"{name} has no config.json, so it is not a model's folder")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"model {name!r} is no folder, and the hub gave: {cause}") from error


def _is_masked_lm(architecture: str | None, config: Config) -> bool:
    causal = config.get("is_decoder") or str(architecture).endswith("ForCausalLM")
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not causal


def _load_diffusion(
    name: str,
    layout: Layout,
    config: Config,
    device: torch.device,
    dtype: torch.dtype | None,
    compiled: bool,
) -> Model:
    try:
        shape = read_shape(layout, config)
        mask_id, context = config["mask_token_id"], config[layout.context_key]
    except KeyError as error:
        raise ValueError(f"the config.json of {name} has no {error}") from error
    folder = Path(name)
    if not folder.is_dir():
        files = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    if not any((folder / file).exists() for file in ("tokenizer.json", "vocab.json")):
        raise ValueError(f"{name} has no tokenizer: neither tokenizer.json nor vocab.json")

    try:
        tokenizer = getattr(transformers, layout.tokenizer_class).from_pretrained(folder)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"the tokenizer of {name} is damaged ({error}); fetch it again") from error
    net = read_transformer(folder, layout, shape, device, dtype)
    net.compiled = compiled
    if not compiled:
        pack_linears(net)
    return Model(
        mask_id=mask_id,
        forward=net,
        tokenizer=tokenizer,
        device=device,
        eos_ids=end_ids(tokenizer, config.get("eos_token_id")),
        opening_ids=(tokenizer.bos_token_id,) if layout.starts_with_bos else (),
        max_length=context,
        trained_length=layout.trained_length,
        family=layout.family,
        dtype=str(net.embedding.weight.dtype).removeprefix("torch."),
    )


def _load_masked_lm(name: str, device: torch.device, dtype: torch.dtype | None) -> Model:
    # Naming the attention keeps config.json from naming a kernel on the hub.
    kind = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    sdpa = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(kind)]._supports_sdpa
    net, report = transformers.AutoModelForMaskedLM.from_pretrained(
        name,
        dtype=dtype or "auto",
        attn_implementation="sdpa" if sdpa else "eager",
        trust_remote_code=False,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} has no weights for {missing[0]}, so it is no whole masked LM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = adapt(net.to(device).requires_grad_(False), tokenizer)
    if modernbert.fits(net):
        return dataclasses.replace(model, forward=modernbert.LeanModernBert(net))
    return model
