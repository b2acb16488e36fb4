"""Where a run is made: the versions, the hardware, and the other processes of `torchrun`."""

import datetime
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import dllm_fast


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


def device_name(device: torch.device | str) -> str:
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = named[1] if named else platform.machine()
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def launched_with_others() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def own_gpu() -> str:
    """Make this rank's GPU the current one, and name it."""
    local = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(local)
    return f"cuda:{local}"


def join() -> None:
    """Ranks exchange only a few small objects, and one may finish hours before another."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
