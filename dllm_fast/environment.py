"""Describes where a run is made: the versions, the hardware, and the ranks of `torchrun`."""

import ctypes
import datetime
import os
import platform
from importlib import metadata

import torch
import torch.distributed as dist

import dllm_fast

_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "dllm-fast": dllm_fast.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for name in ("transformers", "triton"):
        found[name] = next((d.version for d in metadata.distributions(name=name)), None)
    return found


def usable_device(device: torch.device | str | None) -> torch.device:
    """Return `device` with its index, or raise if it can't run a kernel.

    None means the current GPU, or the CPU on a machine that has no GPU.
    """
    asked = device
    if asked is None:
        asked = "cuda" if _has_gpu() else "cpu"
    try:
        probe = torch.zeros(1, device=asked)
        probe.item()  # "meta" holds no values
    except (RuntimeError, AssertionError, ImportError) as error:
        if device is not None:
            raise ValueError(f"device {device!r} can't be used: {error}") from error
        raise ValueError(
            f"this machine has a GPU that torch {torch.__version__} can't use: {error}\n"
            "Install a torch that suits the GPU and its driver, or run on the CPU with "
            'device="cpu" (--device cpu in a command).'
        ) from error
    return probe.device


def _has_gpu() -> bool:
    """Return whether there is a GPU that torch was built for, whether or not torch can use it.

    With a driver that is too old, CUDA is unavailable and yet torch counts the GPUs. With a broken
    driver it counts none, so the driver itself is asked whether it has simply found no device.
    """
    if torch.cuda.is_available() or torch.cuda.device_count():
        return True
    try:
        return bool(torch.version.cuda) and ctypes.CDLL("libcuda.so.1").cuInit(0) not in _NO_GPU
    except OSError:  # no driver is installed
        return False


def device_name(device: torch.device | str) -> str:
    """Return a GPU's name, or the CPU's name with the number of threads that torch uses."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def launched_with_others() -> bool:
    """Return whether this process is one of several ranks that `torchrun` started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def own_gpu() -> str:
    """Make this rank's GPU the current device, and return its name, such as "cuda:1"."""
    local = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(local)
    return f"cuda:{local}"


def join() -> None:
    """Join the process group of the other ranks.

    Gloo is enough, since ranks exchange only a few small objects. The timeout is long because one
    rank may finish hours before another.
    """
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
