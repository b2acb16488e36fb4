"""Both GPU backends compile for sm_80 and sm_90 with no spills and wide loads. It needs no GPU."""

import itertools
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from dllm_fast.ops import triton_kernels, triton_ops
from dllm_fast.ops.step import DTYPES, ORDERS, Rule, Step
from tests.support import ROOT

architectures = pytest.mark.parametrize("arch", [80, 90])
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
WIDE_LOAD = r"LDG(STS)?\.E[.\w]*\.128"


def dump(path, *flags):
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *flags, path], text=True)


def assert_lean(cubin):
    """No kernel has a stack, local memory or a float atomic. Returns each one's disassembly."""
    usage = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump(cubin, "-res-usage"))
    kernels = dict(re.findall(r"Function : (\w+)(.*?)\.{10}", dump(cubin, "-sass"), re.S))
    assert usage == [("0", "0")] * len(kernels)
    assert kernels
    for sass in kernels.values():
        assert not re.search(r"\b(STL|LDL|ATOM[GS]?|RED|REDG)\b", sass)
    return kernels


@architectures
def test_every_triton_specialisation(arch, monkeypatch, tmp_path):
    """The real launchers run against a driver that only compiles, so their arguments count too."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel, aligned

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for dtype, order, aligned in itertools.product(DTYPES, ORDERS, (True, False)):
        logits = torch.empty(2, 3, 126464 + (not aligned), dtype=dtype)[..., not aligned :]
        tokens, trace = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 3)
        triton_ops.confidence(logits, trace, tokens)
        # None of these may cost a compilation in the middle of a decode.
        for k, step, rule in ((1, 0, Rule(order)), (tokens[:, 0], 16, Rule(order, 1, 0.5, 16))):
            triton_ops.unmask_step(logits, Step(tokens, tokens, trace, k, step, rule))

    names = [kernel.name for kernel, _ in compiled.values()]
    counts = {name: names.count(name) for name in dir(triton_kernels) if name.endswith("_kernel")}
    assert counts == {"scan_kernel": 18, "unmask_kernel": 9, "confidence_kernel": 1}
    for kernel, aligned in compiled.values():
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        sass = assert_lean(tmp_path / "kernel.cubin")[kernel.name]
        if kernel.name == "scan_kernel" and aligned:
            assert re.search(WIDE_LOAD, sass)


@needs_nvcc
@architectures
def test_every_cuda_instantiation(arch, tmp_path):
    flags = ["-std=c++17", "-O3", "-cubin", f"-arch=sm_{arch}", "-Werror=all-warnings"]
    flags += ["-Ikernels", "-Ikernels/include", "-o", tmp_path / "ops.cubin"]
    subprocess.run(["nvcc", *flags, "kernels/cuda/ops.cu"], cwd=ROOT, check=True)
    kernels = assert_lean(tmp_path / "ops.cubin")
    scans = [sass for name, sass in kernels.items() if "scan_kernel" in name]
    assert (len(scans), len(kernels)) == (9, 19)
    assert all(len(re.findall(WIDE_LOAD, sass)) >= 4 for sass in scans)


@needs_nvcc
def test_the_extension_holds_both_architectures_ptx_and_its_own_runtime():
    from dllm_fast import _cuda

    assert set(re.findall(r"(sm_\d+)\.cubin", dump(_cuda.__file__, "-lelf"))) >= {"sm_80", "sm_90"}
    assert "sm_90.ptx" in dump(_cuda.__file__, "-lptx")
    assert not re.search(
        "cudart|torch", subprocess.check_output(["ldd", _cuda.__file__], text=True)
    )
