"""Both GPU backends compile for sm_80 and sm_90 with no spills and wide loads. It needs no GPU."""

import collections
import itertools
import re
import shutil
import subprocess

import pytest
import torch

from benchmarks.kernels import instructions
from benchmarks.kernels.gpu_code import WIDE_LOAD, disassemble, dry_triton, dump
from dllm_fast import ops
from dllm_fast.ops.step import DTYPES, ORDERS
from tests.support import ROOT

architectures = pytest.mark.parametrize("arch", [80, 90])
KERNELS = dict(scan=18, draw=3, unmask=3, sample=1, probability=3)
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def assert_no_spills(binary, kernels, *flags):
    usage = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump(binary, "-res-usage", *flags))
    assert usage == [("0", "0")] * kernels


def assert_lean(name, code, atomic, wide_load):
    assert not re.search(atomic, code)
    if "scan_kernel" in name or "draw_kernel" in name:
        assert len(re.findall(wide_load, code)) >= 4


def census(names):
    return collections.Counter(
        re.search("(scan|draw|unmask|sample|probability)_k", n)[1] for n in names
    )


@pytest.mark.slow
@architectures
def test_every_triton_specialisation(arch):
    """The real launchers run against a driver that only compiles, so their arguments count too."""
    with dry_triton(arch) as launched:
        for dtype, order, unaligned in itertools.product(DTYPES, ORDERS, (0, 1)):
            logits = torch.empty(2, 3, 126464 + unaligned, dtype=dtype)[..., unaligned:]
            tokens, when = torch.zeros(2, 2, 3, dtype=torch.int64)
            ops.confidence(logits, "triton")
            ops.log_probability(logits, tokens, "triton")
            each = dict(temperature=torch.ones(2), top_p=torch.ones(2), top_k=torch.ones(2).long())
            for settings in ({}, dict(entropy=True), dict(temperature=1, top_k_first=True), each):
                ops.sample(logits, backend="triton", **settings)
            # Only guidance may cost a compilation of its own.
            for settings in (
                {},
                dict(k=torch.ones(2).long(), step=16, block_length=1, threshold=0.5, mask_id=16),
                dict(temperature=1, top_k=1),
                dict(top_p=0.5, seed=2**40, offset=1),
                dict(threshold=torch.ones(2), **each),
                dict(unconditional=logits, guidance=1),
            ):
                ops.unmask_step(logits, tokens, when, order=order, backend="triton", **settings)
        assert census(x.name for x in launched) == KERNELS
        # And so may a fourth id.
        for dtype in (torch.float32, torch.bfloat16):
            ops.unmask_step(
                logits.to(dtype), tokens, when, top_k=1, banned=range(8), backend="triton"
            )
    for binary in launched:
        assert_no_spills(binary.asm["cubin"], 1)
        assert_lean(binary.name, binary.asm["ptx"], r"\s(atom|red)\.", r"ld\.global\S*\.v4\.b32")


def test_a_later_triton_launch_hands_the_driver_what_the_first_did():
    """The first goes through Triton's own search for a binary; later ones skip it."""
    calls, logits = [], torch.empty(2, 3, 9000, dtype=torch.bfloat16)
    tokens, when, trace = *torch.zeros(2, 2, 3, dtype=torch.int64), torch.zeros(2, 3)
    with dry_triton(90, lambda *arguments: calls.append(arguments)):
        for _ in range(2):
            ops.unmask_step(logits, tokens, when, 2, 5, mask_id=7, trace=trace, backend="triton")

    def plain(x):
        if isinstance(x, torch.Tensor):
            return x.shape, x.dtype
        return x if isinstance(x, int | float | tuple) else type(x)

    seen = [list(map(plain, call)) for call in calls]
    assert len(seen) == 4
    assert seen[:2] == seen[2:]


@needs_nvcc
@pytest.mark.slow
@architectures
def test_every_cuda_instantiation(arch):
    from dllm_fast import _cuda

    kernels = disassemble(_cuda.__file__, "-arch", f"sm_{arch}")
    assert census(kernels) == KERNELS
    assert_no_spills(_cuda.__file__, len(kernels), "-arch", f"sm_{arch}")
    for name, sass in kernels.items():
        assert_lean(name, sass, r"\b(ATOM[GS]?|RED|REDG)\b", WIDE_LOAD)


@needs_nvcc
def test_nvcc_has_no_warning(tmp_path):
    flags = ["-std=c++17", "-ptx", "-fdevice-syntax-only", "-Werror=all-warnings"]
    flags += ["-Ikernels", "-Ikernels/include", "-o", tmp_path / "ops.ptx"]
    assert subprocess.run(["nvcc", *flags, "kernels/cuda/ops.cu"], cwd=ROOT).returncode == 0


@needs_nvcc
def test_the_extension_holds_ptx_and_its_own_runtime():
    from dllm_fast import _cuda

    assert "sm_90.ptx" in dump(_cuda.__file__, "-lptx")
    assert not re.search(
        "cudart|torch", subprocess.check_output(["ldd", _cuda.__file__], text=True)
    )


def test_instructions_are_counted_along_the_path_of_a_plain_tile():
    program = [
        "MOV R1, R2",
        "@P0 BRA 0x40",  # the loop's head, and its way to the slow path
        "LDG.E.128 R4, [R2]",
        "BRA 0x60",
        "LDG.E.U16 R4, [R2]",
        "LDG.E.U16 R5, [R2+0x2]",
        "@P1 BRA 0x10",
        "STG.E [R2], R4",
        "EXIT",
    ]
    sass = "\n".join(f"/*{16 * i:04x}*/ {text} ;" for i, text in enumerate(program))
    assert instructions.per_logit(sass, tiles=3) == (1 + 3 * 4 + 1) / (3 * 32)


@pytest.mark.slow
def test_the_scan_has_few_enough_instructions_to_keep_up_with_memory():
    for counts in instructions.all_counts().values():
        assert list(counts) == ["confidence", "margin", "entropy"]
        assert 8 < min(counts.values()) <= max(counts.values()) <= instructions.TARGET
