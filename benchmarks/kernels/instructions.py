"""Counts the GPU scan's sm_90 instructions for each bfloat16 logit. This needs no GPU.

An H100 issues about 19 in the time that 90% of its bandwidth takes to fetch one logit. The count
follows one thread from the kernel's entry to its last store, through a piece of a LLaDA row in
which every tile is whole, aligned and free of held-out ids; one tile of a row is not.
"""

import heapq
import importlib.util
import re
from collections.abc import Iterator

import torch

from benchmarks.figures import Figure
from benchmarks.kernels.gpu_code import WIDE_LOAD, disassemble, dry_triton
from dllm_fast import ops
from dllm_fast.ops import triton_ops

ORDERS = ("confidence", "margin", "entropy")
VOCAB = 126464
PER_TILE = 32  # logits that a thread of either backend takes in one turn of its loop
CUDA_TILES = 4  # of 4,096 logits, in each of a row's eight pieces
TARGET = 17


def _shortest(code: dict[int, str], start: int, goal: int) -> int:
    """Return the fewest instructions that take a thread from address `start` to `goal`."""
    queue, seen = [(0, start)], set()
    while True:
        steps, address = heapq.heappop(queue)
        if steps and address == goal:
            return steps
        if address in seen:
            continue
        seen.add(address)
        text = code[address]
        jump = re.search(r"\bBRA\b(.*?)0x([0-9a-f]+)", text)
        if jump:
            heapq.heappush(queue, (steps + 1, int(jump[2], 16)))
        conditional = text.startswith("@") or (jump and "," in jump[1])
        if conditional or not (jump or text.startswith(("EXIT", "RET"))):
            heapq.heappush(queue, (steps + 1, address + 16))


def per_logit(sass: str, tiles: int) -> float:
    """Return a thread's instructions for each logit, if the scan's loop runs `tiles` times."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", sass)}
    load = min(at for at, text in code.items() if re.search(WIDE_LOAD, text))
    store = max(at for at, text in code.items() if "STG" in text)
    once = _shortest(code, 0, load) + _shortest(code, load, store) + 1
    return (once + (tiles - 1) * _shortest(code, load, load)) / (tiles * PER_TILE)


def triton_counts() -> dict[str, float]:
    logits = torch.empty(1, 1, VOCAB, dtype=torch.bfloat16)
    with dry_triton(90) as launched:
        for order in ORDERS:
            ops.unmask_step(logits, *torch.full((2, 1, 1), -1), order=order, backend="triton")
    scans = [disassemble(x.asm["cubin"])[x.name] for x in launched if x.name == "scan_kernel"]
    tiles = triton_ops.SCAN.cut(VOCAB)[1]
    return {order: per_logit(sass, tiles) for order, sass in zip(ORDERS, scans, strict=True)}


def cuda_counts(kernels: dict[str, str]) -> dict[str, float]:
    """Return the CUDA backend's count for each order.

    `kernels` maps mangled names to machine code, and holds scan_kernel<BFloat16, order, false>.
    """
    return {
        order: per_logit(sass, CUDA_TILES)
        for i, order in enumerate(ORDERS)
        for name, sass in kernels.items()
        if re.search(rf"scan_kernel.*BFloat16.*OrderE{i}ELb0", name)
    }


def all_counts() -> dict[str, dict[str, float]]:
    counts = {"triton": triton_counts()}
    if extension := importlib.util.find_spec("dllm_fast._cuda"):
        counts["cuda"] = cuda_counts(disassemble(extension.origin, "-arch", "sm_90"))
    return counts


def measure(device: str) -> Iterator[Figure]:
    baseline = "19 fit in the time to fetch a logit"
    for backend, counts in all_counts().items():
        for order, count in counts.items():
            yield Figure(f"{order}, {backend}", count, " a logit", baseline, at_most=TARGET)
