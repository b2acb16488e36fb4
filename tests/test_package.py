"""What a user gets: a wheel built from the sdist, in a new environment with no extras."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.support import FIXTURES, ROOT, expected, prompt_of


def link_requirements(name, folder, extras=()):
    """Those of the installed `name`, and theirs. Installing and compiling them takes a minute."""
    for wanted in map(Requirement, distribution(name).requires or ()):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": x}) for x in ("", *extras)):
            found = distribution(wanted.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(found.locate_file(top))
            link_requirements(wanted.name, folder, wanted.extras)


@pytest.mark.slow
def test_a_wheel_from_the_sdist_routes_outside_the_checkout(tmp_path):
    def run(*command, check=True):
        environment = os.environ | {"DLLM_FAST_CUDA": "OFF", "PYTHONPATH": ""}
        environment["CMAKE_BUILD_TYPE"] = "None"  # the other tests run the optimised build
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    # The wheel's build runs the same setup.py with nothing but the declared requirements.
    run(sys.executable, "-m", "build", "--sdist", "-nx", "--outdir", "dist", ROOT)
    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", sdist)
    (wheel,) = tmp_path.glob("dist/*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {"dllm_fast/py.typed", "dllm_fast/analysis/page.html"} <= set(files)
    assert all(name.startswith("dllm_fast") for name in files)

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    link_requirements("dllm-fast", *tmp_path.glob("env/lib/*/site-packages"))
    run(sys.executable, "-m", "pip", "--python=env", "install", "--no-index", "--no-compile", wheel)
    case = expected("llada")["routes"][0]
    program = f"""
import dllm_fast
model = dllm_fast.load({str(FIXTURES / "tiny-llada")!r}, "cpu")
result = dllm_fast.route(model, dllm_fast.{prompt_of("llada", case)!r}, (), {case["gen_length"]})
assert dllm_fast.load("pocket", "cpu").tokenizer.chat_template
print(dllm_fast.__file__, result.placements[0].tokens)
"""
    where, tokens = run("env/bin/python", "-c", program).stdout.split(" ", 1)
    assert where.startswith(str(tmp_path))
    assert tokens == f"{case['placements'][0]['tokens']}\n"

    assert "nvcc was not found" in " ".join(run("env/bin/dllm-fast", "doctor").stdout.split())
    page = "report", ROOT / "tests/stored/run-v1", "--html", "page.html"
    assert "'plot' extra" in run("env/bin/dllm-fast", *page, check=False).stderr
    harness = run("env/bin/python", "-m", "dllm_fast.harness", check=False)
    assert "'lm-eval' extra" in harness.stderr
