"""Both GPU backends as far as a machine with no GPU can take them: compiled and disassembled."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from dllm_fast.ops import backends, triton_ops
from dllm_fast.ops.triton_kernels import draw, finish, scan

KERNELS = (
    scan.scan_kernel,
    draw.draw_kernel,
    finish.unmask_kernel,
    finish.sample_kernel,
    finish.log_probability_kernel,
)
WIDE_LOAD = r"LDG(STS)?\.E[.\w]*\.128"


@contextlib.contextmanager
def dry_triton(
    arch: int, launch: Callable[..., None] = lambda *arguments: None
) -> Iterator[list[CompiledKernel]]:
    """Backend "triton" takes CPU tensors, and does all but the driver's launch, for sm_`arch`.

    `launch` is called in the driver's place. Yields the binaries that it has launched, each once.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    launched: list[CompiledKernel] = []

    def load_backend(name: str) -> tuple[backends.Backend, tuple[str, ...]]:
        return triton_ops, ("cpu",)

    def load(binary: CompiledKernel) -> None:
        if binary._run is None:
            binary._run = launch
            launched.append(binary)

    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.object(triton.runtime.driver, "_active", driver))
        patch(mock.patch.object(CompiledKernel, "_init_handles", load))
        patch(mock.patch.object(backends, "_load", load_backend))
        for kernel in KERNELS:
            patch(mock.patch.dict(kernel.binaries, clear=True))
            patch(mock.patch.dict(kernel.jitted.device_caches, clear=True))
        yield launched


@functools.cache
def dump(binary: bytes | str | Path, *flags: str) -> str:
    """What cuobjdump says of a cubin, or of a file that holds some."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        if isinstance(binary, bytes):
            Path(file.name).write_bytes(binary)
            binary = file.name
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, binary]
        return subprocess.check_output(command, text=True)


def disassemble(binary: bytes | str | Path, *flags: str) -> dict[str, str]:
    """Each kernel's machine code, by its name."""
    return dict(re.findall(r"Function : (\w+)(.*?)\.{10}", dump(binary, "-sass", *flags), re.S))
