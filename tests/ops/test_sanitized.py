"""The tests of the layers' CPU kernels once more, on a build with AddressSanitizer."""

import os
import re
import subprocess
import sys

import pybind11
import pytest

from dllm_fast.ops import backends, native
from tests.ops import sanitizer
from tests.support import ROOT

pytestmark = pytest.mark.slow
SUITE = [f"tests/ops/test_{name}.py" for name in ("attention_kernel", "rope_kernel", "rounding")]
# The tables say that the keys are all there, so only the sanitizer can see the read past their end.
OVERRUN = """
import os, sys, torch
from dllm_fast.ops.cpu_layers import AttentionRow, AttentionTables, Segment, attend
from tests.ops.cuda_shim import extension_at
sys.modules["dllm_fast._cpu"] = extension_at(os.environ["EXTENSION"])
tables = AttentionTables([AttentionRow(1, 0, [Segment(0, 0, range(9))])])
tables.tokens_read.clear()
attend(torch.ones(1, 1, 16), [torch.ones(8, 2, 1, 16)], tables)
"""


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    build = tmp_path_factory.mktemp("sanitized")
    settings = {
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS_RELEASE": " ".join(sanitizer.FLAGS),
        "CMAKE_PROJECT_INCLUDE": ROOT / "tests/ops/sanitized.cmake",
        "UNUSABLE_ISAS": ";".join(native.ISAS[backends.cpu_kernels().extension.best_isa() + 1 :]),
        "DLLM_FAST_CUDA": "OFF",
        "DLLM_FAST_PYTHON": "ON",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    cmake = os.path.join(os.path.dirname(sys.executable), "cmake")
    subprocess.run([cmake, "-S", ROOT, "-B", build, *definitions], check=True)
    subprocess.run([cmake, "--build", build], check=True)
    return next(build.glob("_cpu.*so"))


def test_no_kernel_reads_or_writes_out_of_bounds(extension):
    code, output = sanitizer.run_pytest(f"--cpu-extension={extension}", *SUITE)
    assert code == 0, output
    assert re.search(r"\d\d passed", output)


def test_the_sanitizer_catches_a_planted_overrun(extension):
    code, output = sanitizer.run(OVERRUN, EXTENSION=str(extension))
    assert code != 0
    assert "AddressSanitizer: heap-buffer-overflow" in output
