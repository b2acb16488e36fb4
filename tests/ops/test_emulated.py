"""The conformance suite on the GPU kernels' own source, with no GPU, a process for each run."""

import os
import re
import subprocess
import sys

import pytest

from tests.ops import cuda_shim, sanitizer
from tests.support import ROOT

pytestmark = pytest.mark.slow
SUITE = ["tests/ops", "tests/decoding/test_parity.py", "tests/decoding/test_pitfalls.py"]
# These take no `backend`, and their imports take seconds under AddressSanitizer.
SUITE += [f"--ignore=tests/ops/test_{name}.py" for name in ("interface", "gpu_code")]


def assert_all_passed(code, output):
    assert code == 0, output
    assert re.search(r"\d\d passed", output)
    assert "skipped" not in output


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    return cuda_shim.build(tmp_path_factory.mktemp("shim"))


def test_triton_conforms_in_its_interpreter():
    command = [sys.executable, "-m", "pytest", "-xqs", "--emulate=triton", *SUITE]
    command += ["-p", "no:cacheprovider", "--disable-plugin-autoload"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, capture_output=True, timeout=900
    )
    assert_all_passed(done.returncode, done.stdout[-6000:] + done.stderr[:6000])


def test_cuda_conforms_on_the_host_under_asan(extension):
    assert_all_passed(*sanitizer.run_pytest(f"--emulate={extension}", *SUITE))


@pytest.mark.parametrize(
    ("fault", "test", "symptom"),
    [
        ("missing barrier", "vocabularies_around", "AssertionError"),
        ("overrun", "whole_number_of_tiles", "AddressSanitizer: heap-buffer-overflow"),
    ],
    ids=["missing barrier", "overrun"],
)
def test_the_shim_catches_a_planted_fault(extension, fault, test, symptom):
    selection = "tests/ops/test_confidence.py", "-k", test
    code, output = sanitizer.run_pytest(f"--emulate={extension}", *selection, SHIM_FAULT=fault)
    assert code != 0
    assert symptom in output
