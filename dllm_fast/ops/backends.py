"""Picks the implementation of the ops. A backend that can't run is an error, never a fallback."""

import functools
import importlib
from types import ModuleType
from typing import Protocol, cast

import torch
from torch import Tensor

from dllm_fast.checks import check_choice
from dllm_fast.ops import native, reference
from dllm_fast.ops.step import Samples, Sampling, Step

BACKENDS = ("torch", "cpu", "triton", "cuda")
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}  # by device type; any other gets "torch"


class Backend(Protocol):
    """What implements the ops. Each method writes its results into tensors that it is given.

    Logits are [B, G, V] with a contiguous vocabulary, and B and G are positive. The backends are
    `native.Cpu`, `native.Cuda`, and the modules `triton_ops` and `reference`.
    """

    def sample(self, logits: Tensor, sampling: Sampling, step: int | Tensor, out: Samples) -> None:
        """Write contiguous [B, G] results. `sampling.rank_tempered` is set if any row draws."""

    def log_probability(self, logits: Tensor, tokens: Tensor, out: Tensor) -> None:
        """Write log p of `tokens` to `out`, both contiguous [B, G, K]. A bad id gets NaN."""

    def unmask_step(self, logits: Tensor, step: Step) -> None: ...


def _import(backend: str, module: str, cause: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"backend {backend!r} can't run: {cause} ({error})") from error


@functools.cache
def _load(name: str) -> tuple[Backend, tuple[str, ...]]:
    """Import a backend, and return it with the device types whose tensors it reads."""
    if name == "cpu":
        extension = _import(name, "dllm_fast._cpu", "it was not built; install with pip")
        return native.Cpu(extension, extension.best_isa()), ("cpu",)
    if name == "cuda":
        cause = (
            "nvcc was not found when dllm-fast was built, or was older than 11.8; "
            "reinstall with a recent nvcc on PATH"
        )
        return native.Cuda(_import(name, "dllm_fast._cuda", cause)), ("cuda",)
    cause = "it needs Triton, which runs on Linux only; choose backend 'cuda' or 'torch'"
    module = _import(name, "dllm_fast.ops.triton_ops", cause)
    return module, ("cpu", "cuda") if module.INTERPRETED else ("cuda",)


def cpu_kernels() -> native.Cpu:
    """Return the CPU backend, whose extension also holds the kernels of `cpu_layers`."""
    return cast(native.Cpu, _load("cpu")[0])


def get_backend(name: str | None, device: torch.device) -> Backend:
    """Return the backend of this name, or the device's default if `name` is None."""
    if name is None:
        name = _DEFAULTS.get(device.type, "torch")
    check_choice("backend", name, BACKENDS)
    if name == "torch":
        return reference
    backend, devices = _load(name)
    if device.type not in devices:
        raise ValueError(
            f"backend {name!r} needs {devices[0].upper()} tensors, but these are on {device}"
        )
    return backend
