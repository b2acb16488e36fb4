"""`torch.compile` for an H100, as far as a machine without one can take it: to Triton's binaries.

A graph is traced on the CPU, then moved to fake CUDA tensors and given to Inductor.
"""

import contextlib
import copy
import re
import runpy
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from triton.backends.compiler import GPUTarget

CUDA, H100 = torch.device("cuda", 0), GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def _an_h100():
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="H100", gcnArchName="")
    known = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
    driver = SimpleNamespace(get_current_target=lambda: H100)
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=card),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        mock.patch.object(torch.cuda, "current_device", return_value=0),
        mock.patch.object(DeviceProperties, "create", return_value=known),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(scheduler, "has_triton", return_value=True),
    ):
        yield


def _source(traced, inputs, options):
    mode = torch._guards.detect_fake_mode(inputs)
    module = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    with mode, _an_h100(), config.patch(options), V.set_fake_mode(mode):
        moved = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
            if torch.is_tensor(x)
            else x
            for x in inputs
        ]
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*moved)
        graph = GraphLowering(module, moved, mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
            graph.run(*moved)
            return graph.codegen()[0].value


def record_sources(monkeypatch):
    """From now on, each compilation adds Inductor's module to the list, and runs as traced."""
    sources, compile = [], torch.compile

    def dry(function, options, **settings):
        def lower(traced, inputs):
            sources.append(_source(traced, inputs, options))
            return traced

        backend = aot_autograd(fw_compiler=lower, decompositions=select_decomp_table())
        return compile(function, backend=backend, **settings)

    monkeypatch.setattr(torch, "compile", dry)
    return sources


def binaries(source, folder):
    """Each Triton kernel of a module, compiled."""
    for i, (name, text) in enumerate(re.findall(r"triton\('(\w+)', '''(.*?)'''", source, re.S)):
        text = text.replace("triton_helpers.set_driver_to_gpu()", "")
        text = re.sub(
            r"@triton_heuristics\.\w+", "@(lambda **k: lambda f: (f, k['triton_meta']))", text
        )
        (file := folder / f"kernel_{i}.py").write_text(text)
        kernel, meta = runpy.run_path(str(file))[name]
        blocks = {x: 64 for x, kind in meta["signature"].items() if kind == "constexpr"}
        yield triton.compile(triton.compiler.ASTSource(kernel, meta["signature"], blocks), H100)
