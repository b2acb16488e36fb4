"""The versions and hardware that a result was measured on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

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
