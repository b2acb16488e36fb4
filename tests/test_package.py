"""What a user gets: a wheel built from the sdist, in new environments."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.support import FIXTURES, ROOT, expected, prompt_of

pytestmark = pytest.mark.slow


def run(folder, *command, check=True):
    environment = os.environ | {"DLLM_FAST_CUDA": "OFF", "PYTHONPATH": ""}
    environment["CMAKE_BUILD_TYPE"] = "None"  # the other tests run the optimised build
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
    return done


def link(requirements, folder, extras=()):
    """Link installed packages and all that they require. Installing them would take minutes."""
    for wanted in map(Requirement, requirements or ()):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": x}) for x in ("", *extras)):
            found = distribution(wanted.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(found.locate_file(top))
            link(found.requires, folder, wanted.extras)


def create_environment(folder, requirements):
    """Its links lie outside it, where pip sees their packages but never removes one."""
    run(folder, sys.executable, "-m", "venv", "--without-pip", "env")
    (folder / "linked").mkdir()
    link(requirements, folder / "linked")
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "linked.pth").write_text(str(folder / "linked"))


def install(folder, *arguments):
    run(folder, sys.executable, "-m", "pip", "--python=env", "install", "--no-compile", *arguments)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Its build runs the same setup.py with nothing but the declared requirements."""
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "build", "--sdist", "-nx", "--outdir", "dist", ROOT)
    (sdist,) = folder.glob("dist/*.tar.gz")
    run(folder, sys.executable, "-m", "build", "--wheel", "--outdir", "dist", sdist)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def test_a_wheel_from_the_sdist_routes_outside_the_checkout(wheel, tmp_path):
    files = zipfile.ZipFile(wheel).namelist()
    assert {"dllm_fast/py.typed", "dllm_fast/analysis/page.html"} <= set(files)
    assert all(name.startswith("dllm_fast") for name in files)

    create_environment(tmp_path, distribution("dllm-fast").requires)
    install(tmp_path, "--no-index", wheel)
    case = expected("llada")["routes"][0]
    program = f"""
import dllm_fast
model = dllm_fast.load({str(FIXTURES / "tiny-llada")!r}, "cpu")
result = dllm_fast.route(model, dllm_fast.{prompt_of("llada", case)!r}, (), {case["gen_length"]})
assert dllm_fast.load("pocket", "cpu").tokenizer.chat_template
print(dllm_fast.__file__, result.placements[0].tokens)
"""
    where, tokens = run(tmp_path, "env/bin/python", "-c", program).stdout.split(" ", 1)
    assert where.startswith(str(tmp_path))
    assert tokens == f"{case['placements'][0]['tokens']}\n"

    doctor = run(tmp_path, "env/bin/dllm-fast", "doctor")
    assert "nvcc was not found" in " ".join(doctor.stdout.split())
    page = "report", ROOT / "tests/stored/run-v1", "--html", "page.html"
    assert "'plot' extra" in run(tmp_path, "env/bin/dllm-fast", *page, check=False).stderr
    harness = run(tmp_path, "env/bin/python", "-m", "dllm_fast.harness", check=False)
    assert "'lm-eval' extra" in harness.stderr


@pytest.mark.parametrize("transformers", [None, "4.57.6"])
def test_the_kernels_install_alone_beside_torch_and_numpy(wheel, tmp_path, transformers):
    create_environment(tmp_path, ["torch", "numpy"])
    if transformers:
        install(tmp_path, f"transformers=={transformers}")
    install(tmp_path, "--no-deps", "--no-index", wheel)
    program = """
import importlib.util, torch
from dllm_fast import Prompt, ops
from dllm_fast.ops.selfcheck import find_fault
assert Prompt([1], [[2]]).row(0, 1, mask_id=9).ids == [1, 9, 2]
print(ops.__file__, find_fault("cpu", torch.device("cpu")))  # it calls every op
print(importlib.util.find_spec("transformers") and __import__("transformers").__version__)
"""
    where, fault, version = run(tmp_path, "env/bin/python", "-c", program).stdout.split()
    assert where.startswith(str(tmp_path))
    assert (fault, version) == ("None", str(transformers))

    if not transformers:  # the fused schedulers need only diffusers besides
        link(["diffusers"], tmp_path / "linked")
        program = """
import doctest
from dllm_fast.integrations import diffusers
results = doctest.testmod(diffusers)
assert results.attempted and not results.failed
"""
        run(tmp_path, "env/bin/python", "-c", program)
