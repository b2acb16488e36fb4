"""A Hugging Face masked LM's checkpoint to a `Model`. transformers reads it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

from dllm_fast.models import identity
from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.huggingface import adapt
from dllm_fast.models.checkpoints.origin import Origin
from dllm_fast.models.checkpoints.weights import locate
from dllm_fast.models.forward import modernbert
from dllm_fast.models.model import Model


def load_masked_lm(origin: Origin, device: torch.device, dtype: torch.dtype | None) -> Model:
    base, words = origin.base, origin.with_tokenizer
    files = origin.weight_files()
    net = _read_net(origin, files, dtype)
    if origin.adapter:
        origin.adapter.merge_into(net)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        words.name, revision=words.revision, trust_remote_code=False
    )
    model = adapt(net.to(device).requires_grad_(False), tokenizer)
    forward = modernbert.LeanModernBert(net) if modernbert.fits(net) else model.forward
    weights = identity.of_folder(base.folder, _shards(base.folder))
    known = identity.fingerprint(weights, origin.config.values, tokenizer)
    return dataclasses.replace(model, forward=forward, fingerprint=known)


def _read_net(origin: Origin, files: list[Path], dtype: torch.dtype | None) -> Any:
    base = origin.base
    kind = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    builder = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(kind)]
    # Shown the folder, transformers would apply an adapter in it, but only if PEFT is installed.
    beside = origin.adapter and base is origin.named
    net, report = builder.from_pretrained(
        None if beside else base.folder,
        config=kind,
        state_dict={name: x.read() for name, x in locate(files).items()} if beside else None,
        dtype=dtype or "auto",
        # Naming the attention keeps config.json from naming a kernel on the hub.
        attn_implementation="sdpa" if builder._supports_sdpa else "eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{base.name} has no weights for {missing[0]}, so it is no whole masked LM"
        )
    return net


def _shards(folder: Path) -> list[Path]:
    """The files that an index names, which stored fingerprints count."""
    indexes = sorted(folder.glob("*.index.json"))[:1]  # safetensors sorts first, and goes first
    maps = (Config.read(index).of_type("weight_map", dict) for index in indexes)
    return [path for files in maps for name in files.values() if (path := folder / name).exists()]
