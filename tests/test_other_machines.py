"""Stand-ins for machines that CI lacks. Each machine works, or is refused with the cause."""

import os
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import dllm_fast
from dllm_fast import environment
from dllm_fast.cli.options import ModelOptions
from dllm_fast.models.forward import onednn, w8a8
from tests.support import FIXTURES, ROOT

LLADA = FIXTURES / "tiny-llada"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_an_nvcc_from_before_hopper_is_left_out_unless_cuda_was_asked_for(tmp_path):
    old = tmp_path / "nvcc"
    old.write_text(
        '#!/bin/sh\ncase "$*" in *compute_90*) echo "Unsupported gpu" >&2; exit 1;; esac\n'
        f'exec {shutil.which("nvcc")} "$@"\n'
    )
    old.chmod(0o755)

    def configure(choice):
        command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DDLLM_FAST_CUDA={choice}"]
        environment = os.environ | {"CUDACXX": str(old)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    automatic = configure("AUTO")
    assert automatic.returncode == 0
    assert "needs nvcc 11.8 or later" in " ".join(automatic.stderr.split())
    assert configure("ON").returncode != 0


def stand_in_for_cuda(monkeypatch, *, available=False, counted=0, driver_status=100):
    """Make torch behave as a CUDA build does when its GPU, if it has one, can't run anything.

    `driver_status` is what the driver's cuInit returns: 100 for no device, or None for no driver.
    """
    zeros = torch.zeros

    def load_driver(name):
        if driver_status is None:
            raise OSError(f"{name}: cannot open shared object file")
        return Mock(cuInit=lambda flags: driver_status)

    def on_a_device(*sizes, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError(OLD_DRIVER)
        return zeros(*sizes, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(environment, "ctypes", Mock(CDLL=load_driver))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    monkeypatch.setattr(torch, "zeros", on_a_device)


@pytest.mark.parametrize(
    "signs", [{"counted": 1}, {"driver_status": 803}, {"available": True}], ids=str
)
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(signs, monkeypatch, cli):
    stand_in_for_cuda(monkeypatch, **signs)
    ModelOptions.load.cache_clear()  # another test's command may have loaded this model
    with pytest.raises(ValueError, match=r'(?s)driver on your system is too old.*device="cpu"'):
        dllm_fast.load(LLADA)
    cli("route", "--model", LLADA, "3 + 4", error="--device cpu")
    assert "UNUSABLE" in cli("doctor", error="")
    assert dllm_fast.load(LLADA, "cpu").device.type == "cpu"


@pytest.mark.parametrize("driver_status", [None, 100])
def test_a_machine_with_no_gpu_loads_on_the_cpu(driver_status, monkeypatch):
    stand_in_for_cuda(monkeypatch, driver_status=driver_status)
    assert dllm_fast.load(LLADA).device.type == "cpu"


@pytest.fixture(params=["absent", "unimplemented"])
def without_onednn_products(request, monkeypatch):
    """A build with no oneDNN has no such ops. One for Arm may have ops that raise."""
    ops = Mock(spec=[])
    if request.param == "unimplemented":
        ops = Mock()
        ops._linear_pointwise.default.side_effect = NotImplementedError("no kernel")
        ops.qlinear_prepack.side_effect = RuntimeError("could not create a primitive")
    monkeypatch.setattr(onednn, "_onednn", ops)
    monkeypatch.setattr(torch.ops, "onednn", ops)
    monkeypatch.setattr(onednn, "_has_product", onednn._has_product.__wrapped__)
    w8a8.activation_top.cache_clear()


@pytest.mark.usefixtures("without_onednn_products")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_without_onednn_floats_run_on_torchs_own_products(dtype, tolerance):
    net = dllm_fast.load(LLADA, "cpu", dtype).forward
    assert not any(isinstance(layer, onednn.PackedLinear) for layer in net.modules())
    stored = load_file(LLADA / "expected_logits.safetensors")
    ids, wanted = stored["input_ids"], stored["logits"]
    found = net(ids, torch.arange(ids.shape[1]).expand_as(ids))
    assert (found - wanted).abs().max() < tolerance * wanted.abs().max()


@pytest.mark.usefixtures("without_onednn_products")
def test_without_onednn_w8a8_is_refused_at_load():
    with pytest.raises(ValueError, match="'w8a8' needs oneDNN's int8 product"):
        dllm_fast.load(LLADA, "cpu", quantize="w8a8")


def test_fp8_is_refused_at_load_where_a_cpu_takes_no_row_scales(monkeypatch):
    refusal = RuntimeError("Now _scaled_mm only supports per-tensor scaling for CPU backend.")
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=refusal))
    with pytest.raises(ValueError, match=r"'fp8' needs an FP8 product.*per-tensor scaling"):
        dllm_fast.load(LLADA, "cpu", quantize="fp8")
