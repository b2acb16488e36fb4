"""The conformance suite on the GPU kernels' own source, with no GPU, a process for each run."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.ops import cuda_shim
from tests.support import ROOT

SUITE = ["tests/ops", "tests/decoding/test_parity.py", "tests/decoding/test_pitfalls.py"]


def conformance(emulate, environment, *selection):
    command = [sys.executable, "-m", "pytest", "-xqs", f"--emulate={emulate}", *selection]
    command += ["-p", "no:cacheprovider", "--disable-plugin-autoload"]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, capture_output=True, timeout=900
    )
    return done.returncode, done.stdout[-6000:] + done.stderr[:6000]


def assert_all_passed(code, output):
    assert code == 0, output
    assert re.search(r"\d\d passed", output)
    assert "skipped" not in output


@pytest.fixture(scope="module")
def binding(tmp_path_factory):
    return cuda_shim.compile_binding(tmp_path_factory.mktemp("shim") / "binding.o")


def test_triton_conforms_in_its_interpreter():
    assert_all_passed(*conformance("triton", os.environ | {"TRITON_INTERPRET": "1"}, *SUITE))


def test_cuda_conforms_on_the_host_under_asan(binding, tmp_path):
    extension = cuda_shim.link(ROOT / "kernels", binding, tmp_path / "_cuda.so")
    assert_all_passed(*conformance(extension, cuda_shim.sanitized_environment(), *SUITE))


@pytest.mark.parametrize(
    ("sound", "planted", "symptom"),
    [
        ("__syncthreads();", "", "AssertionError"),
        ("tile + kTile <= end && ", "", "AddressSanitizer: heap-buffer-overflow"),
    ],
    ids=["missing barrier", "overrun"],
)
def test_the_shim_catches_a_planted_fault(binding, tmp_path, sound, planted, symptom):
    kernels = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    source = (kernels / "cuda/scan.cuh").read_text()
    assert source.count(sound) == 1
    (kernels / "cuda/scan.cuh").write_text(source.replace(sound, planted))
    extension = cuda_shim.link(kernels, binding, tmp_path / "_cuda.so")
    code, output = conformance(
        extension, cuda_shim.sanitized_environment(), "tests/ops/test_confidence.py"
    )
    assert code != 0
    assert symptom in output
