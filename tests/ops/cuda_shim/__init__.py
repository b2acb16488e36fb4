"""Build the real `_cuda` extension against cuda_runtime.h here, and run it on CPU tensors."""

import functools
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11

from dllm_fast.ops import backends, native

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
GXX = ["g++", "-std=c++17", "-fPIC", "-fcf-protection=none", "-fsanitize=address", "-g1"]


def compile_binding(out):
    includes = [ROOT / "kernels/include", pybind11.get_include(), sysconfig.get_path("include")]
    flags = [f"-I{folder}" for folder in includes]
    subprocess.run([*GXX, *flags, "-c", ROOT / "csrc/cuda.cpp", "-o", out], check=True)
    return out


def link(kernels, binding, out):
    flags = ["-O1", "-shared", f"-I{HERE}", f"-I{kernels}", f"-I{kernels}/include"]
    subprocess.run([*GXX, *flags, binding, "-xc++", kernels / "cuda/ops.cu", "-o", out], check=True)
    return out


def sanitized_environment():
    """With ASan preloaded, torch's own allocations get red zones."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:malloc_context_size=0:detect_stack_use_after_return=0"
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}


@functools.cache
def _extension(path):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", path))


def install(path, monkeypatch):
    extension, load = _extension(path), backends._load
    extension.__spec__.loader.exec_module(extension)
    host = native.Cuda(extension), ("cpu",)
    monkeypatch.setattr(backends, "_load", lambda name: host if name == "cuda" else load(name))
    monkeypatch.setattr(native, "_stream", lambda logits: 0)
