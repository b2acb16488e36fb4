"""Models, and the `backend` fixture: a test that takes it is part of the conformance suite.

Whatever needs torch is imported inside a function. xdist's controller loads this file too, and
starts no worker until it has.
"""

import atexit
import gc
import sys
import warnings
from typing import NamedTuple

import pytest

import dllm_fast

FAMILIES = ("llada", "dream")
# What each of two workers starts with, so that only short tests are left to even out the end.
# Modules that share compiled kernels, a fork server or their figures are on one worker.
LONGEST = (
    "package gpu_code gpu_suite pocket harness examples quantized_modernbert notices",
    "emulated sanitized reproduce docs compiling interface benchmarks distributed loading runs",
)
_images = {}


class Target(NamedTuple):
    name: str
    device: str
    emulated: bool = False  # and so slow: large cases shrink


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        metavar="triton|FILE",
        help="Run the conformance suite alone, in Triton's interpreter or on a host build of _cuda",
    )
    parser.addoption("--cpu-extension", metavar="FILE", help="Test another build of _cpu")


def pytest_configure(config):
    gc.set_threshold(50_000)  # a full collection walks all of torch and transformers
    if path := config.getoption("cpu_extension"):
        from tests.ops import cuda_shim

        sys.modules["dllm_fast._cpu"] = cuda_shim.extension_at(path)


def pytest_collection_finish():
    gc.freeze()  # so that no `gc.collect()` walks what has been imported
    atexit.register(gc.unfreeze)  # or Triton would report its types as leaked


def pytest_generate_tests(metafunc):
    from dllm_fast.ops import native
    from tests.support import needs_cuda, needs_gpu

    if "cpu_kernels" in metafunc.fixturenames:
        metafunc.parametrize("cpu_kernels", native.ISAS, indirect=True)
    if "backend" not in metafunc.fixturenames:
        return
    targets = ["torch-cpu", *(f"cpu-{isa}" for isa in native.ISAS)]
    targets += [pytest.param(f"{b}-cuda", marks=needs_gpu) for b in ("torch", "triton")]
    targets.append(pytest.param("cuda-cuda", marks=needs_cuda))
    if emulated := metafunc.config.getoption("emulate"):
        targets = ["triton-host" if emulated == "triton" else "cuda-host"]
    metafunc.parametrize("backend", targets, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("emulate"):
        items[:] = [item for item in items if "backend" in getattr(item, "fixturenames", ())]
    if hasattr(config, "workerinput"):  # xdist deals each worker one half of the list
        modules = [[f"test_{name}" for name in names.split()] for names in LONGEST]
        first, second = ([x for n in names for x in items if x.path.stem == n] for names in modules)
        rest = [x for x in items if not any(x.path.stem in names for names in modules)]
        cut = max(len(items) // 2 - len(first), 0)
        items[:] = first + rest[:cut] + second + rest[cut:]


def cpu_path(isa, monkeypatch):
    from dllm_fast.ops import backends, native

    cpu = backends.cpu_kernels()
    if native.ISAS.index(isa) > cpu.extension.best_isa():
        pytest.skip(f"this CPU has no {isa}")
    monkeypatch.setattr(cpu, "isa", native.ISAS.index(isa))
    return cpu


@pytest.fixture
def cpu_kernels(request, monkeypatch):
    """The conformance suite of a kernel that only the CPU has."""
    return cpu_path(request.param, monkeypatch)


@pytest.fixture
def backend(request, monkeypatch):
    name, where = request.param.split("-")
    if name == "cpu":
        cpu_path(where, monkeypatch)
    if request.param == "cuda-host":
        from tests.ops import cuda_shim

        cuda_shim.install(request.config.getoption("emulate"), monkeypatch)
    if request.param == "triton-host":
        from tests.ops import interpreter

        interpreter.hasten()
    return Target(name, "cuda" if where == "cuda" else "cpu", where == "host")


@pytest.fixture(autouse=True)
def _no_shared_prompts():
    """The tiny models outlive a test, and their prompts would count in the next test's budget."""
    from tests.support import LOADED

    for model in LOADED.values():
        model.forward.shared_prompts.trim(0)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def modernbert():
    from tests.support import MODERNBERT

    return dllm_fast.load(MODERNBERT, "cpu")


@pytest.fixture(scope="module")
def one_image_of_each_kind():
    """Every figure is built, but laying one out is slow, and the tasks' figures are alike."""
    from dllm_fast.analysis.figures.style import Chart

    render = Chart.render

    def once(chart, fmt):
        if (key := (chart.name.split()[0], fmt)) not in _images:
            _images[key] = render(chart, fmt)
        return _images[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chart, "render", once)
        yield


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command and returns what it printed. With `error`, it must fail with that line.

    Only a line that starts with `after` may come before the error.
    """
    from dllm_fast.cli import main

    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)  # `main` replaces it

    def run(*arguments, error=None, after=None):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["dllm-fast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == (error is not None), err
        if after:
            note, err = err.split("\n", 1)
            assert note.startswith(after)
        if error:
            assert err.startswith("error: ")
            assert error in err
            assert err.count("\n") == 1
        return out

    return run
