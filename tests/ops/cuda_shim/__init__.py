"""Build the real `_cuda` extension against cuda_runtime.h here, and run it on CPU tensors."""

import functools
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

from dllm_fast.ops import backends, native
from tests.ops import sanitizer

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
GXX = ["g++", "-std=c++17", "-fPIC", "-fcf-protection=none", f"-I{ROOT}/kernels/include"]


def build(folder):
    """The extension's path. Only the kernels are optimised and sanitised."""
    import pybind11  # a machine that only runs the GPU suite may not have it

    binding, extension = folder / "binding.o", folder / "_cuda.so"
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*GXX, *includes, "-c", ROOT / "csrc/cuda.cpp", "-o", binding], check=True)
    flags = [*sanitizer.FLAGS, "-shared", f"-I{HERE}", f"-I{ROOT}/kernels"]
    sources = [binding, "-xc++", ROOT / "kernels/cuda/ops.cu"]
    subprocess.run([*GXX, *flags, *sources, "-o", extension], check=True)
    return extension


@functools.cache
def extension_at(path):
    spec = importlib.util.spec_from_file_location(Path(path).name.split(".")[0], path)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def install(path, monkeypatch):
    extension, load = extension_at(path), backends._load
    host = native.Cuda(extension), ("cpu",)
    monkeypatch.setattr(backends, "_load", lambda name: host if name == "cuda" else load(name))
    monkeypatch.setattr(native, "_stream", lambda logits: 0)
