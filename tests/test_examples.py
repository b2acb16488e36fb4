import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("your_model", "Rome\nRome\n"),
        ("your_loop", "FDEADCBE\n"),
        ("your_sampler", "Rome.\n"),
        ("your_order", "FDEADCBE\n"),
    ],
)
def test_python(name, output, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == output


@pytest.mark.slow
def test_cpp_builds_against_the_installed_cmake_package(tmp_path):
    """Unoptimised, which is much quicker to build. The ops tests run the optimised kernels."""
    kernels, prefix, example = (tmp_path / name for name in ("kernels", "prefix", "example"))
    for arguments in (
        ["-S", ROOT, "-B", kernels, "-DDLLM_FAST_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None"],
        ["--build", kernels, "--parallel"],
        ["--install", kernels, "--prefix", prefix],
        ["-S", ROOT / "examples/cpp", "-B", example, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", example],
    ):
        subprocess.run([Path(sys.executable).with_name("cmake"), *arguments], check=True)
    assert subprocess.check_output(example / "unmask", text=True).splitlines() == [
        "token 0 at step 2, p = 0.475",  # e / (e + 3)
        "token 2 at step 0, p = 0.980",
        "token 1 at step 1, p = 0.870",
    ]
