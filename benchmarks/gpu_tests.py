"""Runs the tests that are marked `gpu`, in three parts. pytest's own output streams through."""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.kernels.bench import backends_on

ROOT = Path(__file__).parents[1]
_ON_A_GPU = re.compile(r"needs_gpu|needs_cuda|gpu_backends|def test_\w+\([^)]*\bbackend\b")


def _run(device: str, selection: Sequence[str]) -> Iterator[Figure]:
    backends_on(device)  # or a missing CUDA backend would only be skipped
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    subprocess.run([*command, "--continue-on-collection-errors", *selection], cwd=ROOT, check=True)
    yield Figure("the tests", "passed")


# No other files are collected, since they may import packages that the machine lacks.
_FILES = [
    str(file.relative_to(ROOT))
    for file in sorted(ROOT.glob("tests/*/test_*.py"))
    if _ON_A_GPU.search(file.read_text())
]
_OPS = [file for file in _FILES if file.startswith("tests/ops")]
_MODELS = ["tests/models/test_pocket.py", "tests/models/test_families.py"]
_OTHERS = [file for file in _FILES if file not in (*_OPS, *_MODELS)]

conformance = partial(_run, selection=["-m", "gpu", *_OPS])
decoding = partial(_run, selection=["-m", "gpu", *_OTHERS])
models = partial(_run, selection=["-m", "gpu", *_MODELS])
