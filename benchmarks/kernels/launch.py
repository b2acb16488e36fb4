"""What a call of `ops.unmask_step` costs the host, and what its launches cost a GPU.

With no GPU, this runs the Triton backend up to the driver's launch.
"""

import time
from collections.abc import Iterator
from statistics import median

import torch

from benchmarks.figures import Figure
from benchmarks.kernels.bench import Bench, backends_on
from benchmarks.kernels.gpu_code import dry_triton
from benchmarks.measure import Work

_HOST_TARGET, _GRAPH_TARGET = 115, 20  # microseconds
_SMALL_STEP = 5, 24, 126464  # Sudoku's, whose launches are nearly all of its cost
_BURST = 100  # calls, few enough that the GPU's queue never fills


def _microseconds(bench: Bench, backend: str, bursts: int) -> float:
    step, spans = bench.step(backend), []
    step()
    for _ in range(bursts):
        if bench.on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST):
            step()
        spans.append(time.perf_counter() - start)
    return 1e6 * median(spans) / _BURST


def _graphed(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def measure(device: str, bursts: int = 21) -> Iterator[Figure]:
    bench = Bench((5, 8, 1024), device)  # the host's work is the same at any size
    if bench.on_gpu:
        costs = {backend: _microseconds(bench, backend, bursts) for backend in backends_on(device)}
    else:
        with dry_triton(90):
            costs = {"triton, less the driver": _microseconds(bench, "triton", bursts)}
    for name, cost in costs.items():
        yield Figure(f"the host's time for a step, {name}", cost, " µs", at_most=_HOST_TARGET)
    if bench.on_gpu:
        bench = Bench(_SMALL_STEP, device)
        works = {backend: _graphed(bench.step(backend)) for backend in backends_on(device)}
        for backend, seconds in bench.seconds(works).items():
            name = f"a small step in a CUDA graph, {backend}"
            yield Figure(name, 1e6 * seconds, " µs", at_most=_GRAPH_TARGET)
