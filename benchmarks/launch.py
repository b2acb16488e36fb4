"""What a call of `ops.unmask_step` costs the host, which does not wait for the device.

With no GPU, `python -m benchmarks.launch` runs the Triton backend up to the driver's launch.
"""

import time
from collections.abc import Iterator
from statistics import median

import torch

from benchmarks.gpu_code import dry_triton
from benchmarks.stages import Figure
from benchmarks.step import Bench, backends_on

TARGET = 115  # microseconds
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


def measure(device: str, bursts: int = 21) -> Iterator[Figure]:
    bench = Bench((5, 8, 1024), device)  # the host's work is the same at any size
    if bench.on_gpu:
        costs = {backend: _microseconds(bench, backend, bursts) for backend in backends_on(device)}
    else:
        with dry_triton(90):
            costs = {"triton, less the driver": _microseconds(bench, "triton", bursts)}
    for name, cost in costs.items():
        yield Figure(f"{name}, microseconds", cost, at_most=TARGET)


if __name__ == "__main__":
    print(*measure("cuda" if torch.cuda.is_available() else "cpu"), sep="\n")
