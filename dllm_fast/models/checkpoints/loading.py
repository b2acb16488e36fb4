"""Loads a `Model` from a hub id or a folder. No code is ever fetched."""

import dataclasses
import os

import torch

from dllm_fast.checks import check_choice
from dllm_fast.environment import usable_device
from dllm_fast.models import identity
from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.diffusion import load_diffusion
from dllm_fast.models.checkpoints.huggingface import load_masked_lm
from dllm_fast.models.checkpoints.origin import Origin
from dllm_fast.models.forward.quantizing import QUANTIZATIONS
from dllm_fast.models.forward.w8a8 import activation_top
from dllm_fast.models.model import POCKET, Model
from dllm_fast.notices import announce, hush_torchao
from dllm_fast.ops.rounding import ROTATED

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    compile: bool | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a masked-diffusion LM or any Hugging Face masked LM, or a LoRA adapter of either.

    Args:
        name: A hub id, a folder, or "pocket" for the small model that comes with the package.
        device: By default the current CUDA device, or the CPU if there is no GPU. A GPU that
            torch can't use, such as one with an old driver, is an error.
        dtype: float32, bfloat16, float16, or "auto" for the one that config.json names. By
            default the checkpoint's own.
        compile: Whether to compile a diffusion model's block. By default, on a GPU.
        quantize: Eight bits for a diffusion model or ModernBERT, which can change answers. "w8a8"
            multiplies in int8, for speed. "fp8" does so in FP8, on a recent GPU. "int8" only saves
            memory, and needs the `quantize` extra.
        revision: A branch, tag or commit of a hub id.
        base: The hub id or folder of an adapter's base model, in place of the one that it names.

    >>> load("answerdotai/ModernBERT-base", device="cpu").max_length
    8192
    """
    name = os.fspath(name)
    target = usable_device(device)
    if dtype is not None:
        dtype = str(dtype).removeprefix("torch.")
        check_choice("dtype", dtype, (*_DTYPES, "auto"))
    if quantize is not None:
        check_choice("quantize", quantize, QUANTIZATIONS)
    if not isinstance(revision, str | None):
        raise ValueError(f"revision must be a branch, tag or commit as text, got {revision!r}")

    with announce(f"Loading {name}"), hush_torchao():
        origin = Origin.of(name, revision, None if base is None else os.fspath(base))
        model = _read(origin, target, dtype, compile, quantize)
    # The packaged model is recorded by its name, since its folder differs between installations.
    packaged = name == POCKET and origin.named.name != name
    arguments = {
        "name": name if packaged else origin.named.full_name,
        "revision": origin.named.revision,
        "base": None if base is None else origin.base.full_name,
        "dtype": model.dtype,
        "quantize": quantize,
    }
    given = {key: value for key, value in arguments.items() if value}
    return dataclasses.replace(model, loading=given)


def _read(
    origin: Origin,
    device: torch.device,
    dtype: str | None,
    compile: bool | None,
    quantize: str | None,
) -> Model:
    precision = _precision(dtype, origin.config)
    if origin.layout:
        model = load_diffusion(origin, origin.layout, device, precision, compile, quantize)
    elif compile:
        raise ValueError(
            f"compile=True is for diffusion models, and {origin.named.name} is a masked LM"
        )
    else:
        model = load_masked_lm(origin, device, precision, quantize)
    fingerprint = model.fingerprint
    fingerprint += identity.part("tensors", identity.of_tensors(origin.weight_files()))
    fingerprint += identity.part("ends", model.eos_ids)  # generation_config.json has a say in them
    if origin.adapter:
        fingerprint += origin.adapter.fingerprint()
    if quantize:
        fingerprint += identity.part("quantization", quantize)
    if quantize == "w8a8":
        rounding = {"rotated": ROTATED, "top": activation_top(device)}
        head = {"head": True} if device.type == "cpu" and not compile else {}
        fingerprint += identity.part("rounding", rounding | head)
    return dataclasses.replace(model, name=origin.named.label, fingerprint=fingerprint)


def _precision(dtype: str | None, config: Config) -> torch.dtype | None:
    """Return the dtype to load in, or None to keep the dtype of the stored weights."""
    if dtype == "auto":
        dtype = config.get("dtype", config.get("torch_dtype"))
        if dtype is not None:
            check_choice(f"dtype in {config.file}:", dtype, _DTYPES)
    return None if dtype is None else getattr(torch, dtype)
