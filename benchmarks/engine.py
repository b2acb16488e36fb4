"""The engine on a device: packed attention, graphs, a busy GPU, and many decodes at once."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from benchmarks.caches import Case, prompt_of, window_pass
from benchmarks.measure import medians
from benchmarks.plain import plain_cached_decode
from benchmarks.shapes import SHAPES, TASKS, plain_twin, random_model
from benchmarks.stages import Figure
from dllm_fast import Model, Prompt, Sampler, route, route_many
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.engine.passes import Runner
from dllm_fast.models.forward.arena import Arena, has_flash
from dllm_fast.models.forward.attention import Attention
from dllm_fast.models.forward.flat import Flat, Line, lay_out, upload


def packed_attention(device: str, model: str, task: str) -> Iterator[Figure]:
    """One layer's scatter and attention, on whole rows and then on windows beside an exact row."""
    shape, (tokens, length) = SHAPES[model], TASKS[task]
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    flash, lengths = has_flash(like, shape.head_size), [tokens - 3 * i for i in range(5)]
    if like.is_cuda and not flash:
        raise RuntimeError("this GPU has no FlashAttention, so it has no packed call and no graphs")
    arena = Arena(dataclasses.replace(shape, layers=2), 24 * tokens, like, graphed=False)
    leases = [*reversed(arena.lease(5, tokens) or []), None]  # the keys' ranges need no order
    sizes = shape.heads, shape.kv_heads, shape.kv_heads
    rows = [
        [torch.randn(n, heads, shape.head_size, device=device).bfloat16() for heads in sizes]
        for n in (*lengths, tokens // 2)
    ]
    block = range(3, 3 + min(32, length))
    for name, windows in (("whole rows", [None] * 5), ("windows", [*[block] * 5, None])):
        spans = [window or range(len(row[0])) for row, window in zip(rows, windows, strict=False)]
        lines = [
            Line(np.zeros(len(row[0]), np.int64), np.array(span), window, lease)
            for row, span, window, lease in zip(rows, spans, windows, leases, strict=False)
        ]
        *arrays, stripes = lay_out(lines, shifted=False)
        flat, pairs = Flat(*upload(arrays, like.device), stripes), [*zip(rows, spans, strict=False)]
        q, *kv = (torch.cat([row[i][s.start : s.stop] for row, s in pairs]) for i in range(3))
        qkv = q, torch.stack(kv, 1)
        packed, sdpa = (partial(Attention(flat, arena, x), 1, *qkv, False) for x in (flash, False))
        wanted = torch.cat([_plain_attention(*row)[s.start : s.stop] for row, s in pairs])
        deviation = float((packed() - wanted).abs().max() / wanted.abs().max())
        if not deviation < 0.02:
            raise RuntimeError(f"packed attention on {name} is off by {deviation:.3g}")
        yield Figure(f"{name}, deviation from float32 SDPA", deviation)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan anew for each length
            seconds = medians({"packed": packed, "SDPA": sdpa}, device, 20)
        yield Figure(f"{name}, microseconds", {kind: 1e6 * x for kind, x in seconds.items()})


def _plain_attention(*qkv: torch.Tensor) -> torch.Tensor:
    wide = (x.float().transpose(0, 1)[None] for x in qkv)
    return F.scaled_dot_product_attention(*wide, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def _events(work: Callable[[], object], device: str) -> list:
    activities = [ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]
    with profile(activities=activities) as recorded:
        work()
    return recorded.profiler.kineto_results.events()


def _seconds(work: Callable[[], object]) -> float:
    """By the host's clock. Each work ends by reading its tokens back."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _graphs(model: Model, case: Case) -> Iterator[Figure]:
    runner, device = Runner(model), str(model.device)
    work = window_pass(runner, case, rows=5)
    launches = sum(event.name().startswith("cudaGraphLaunch") for event in _events(work, device))
    yield Figure("window pass of five placements, ms", 1e3 * medians({"": work}, device, 20)[""])
    yield Figure("its host time, ms", 1e3 * min(_seconds(work) for _ in range(5)))
    yield Figure("its graph launches", launches, at_least=1 if device == "cuda" else None)


def _routing(model: Model, case: Case, prompts: Sequence[Prompt]) -> Iterator[Figure]:
    counts, net = commit_counts("llada", case.length, case.steps, case.block), model.forward

    def plain(prompt: Prompt) -> None:
        row = prompt.row(4, case.length, model.mask_id)
        plain_cached_decode(plain_twin(net), row, counts, model.device, "block", case.block)

    def routed(prompt: Prompt, cache: str) -> None:
        sampler = Sampler(cache=cache, block_length=case.block)
        route(model, prompt, gen_length=case.length, steps=case.steps, sampler=sampler)

    works = {x: partial(routed, cache=x) for x in ("block", "nested")} | {"plain": plain}
    each = [{name: _seconds(partial(w, p)) for name, w in works.items()} for p in prompts]
    seconds = {name: sum(x[name] for x in each[1:]) / len(each[1:]) for name in works}
    yield Figure("seconds a query, at lengths not seen before", seconds)
    for cache, target in (("block", 0.6), ("nested", 0.35)):
        name = f"five placements, {cache}, over the plain dual-cache static decode"
        yield Figure(name, seconds[cache] / seconds["plain"], at_most=target)
    # The profiler slows the host, so the kernels' time is set against the run without it.
    events = _events(partial(routed, prompts[1], "block"), str(model.device))
    busy = sum(x.duration_ns() for x in events if x.device_type().name == "CUDA") / 1e9
    yield Figure("share of the time that the GPU is busy", busy / each[1]["block"], at_least=0.9)


def _sixteen(model: Model, case: Case, prompts: Sequence[Prompt]) -> Iterator[Figure]:
    sampler = Sampler(cache="block", block_length=case.block)
    static = dict(gen_length=case.length, steps=case.steps, positions=[-1], score=None)
    some, tokens = prompts[:4], sum(prompt.length + case.length for prompt in prompts)

    def together() -> None:
        for outcome in route_many(model, prompts, sampler=sampler, token_budget=tokens, **static):
            if isinstance(outcome, Exception):
                raise outcome

    alone = _seconds(lambda: [route(model, prompt, sampler=sampler, **static) for prompt in some])
    rates = {"1": len(some) / alone, "16": len(prompts) / _seconds(together)}  # with its captures
    yield Figure("cached static decodes a second, by how many run at once", rates)
    yield Figure("16 at once, over 1", rates["16"] / rates["1"], at_least=2)


def at_work(device: str, model: str, task: str) -> Iterator[Figure]:
    """One model serves all of these, so that it is made and compiled once."""
    tokens, length = TASKS[task]
    case = Case(tokens, length, min(80, length), min(32, length // 2), "block", query=tokens // 36)
    built = random_model(SHAPES[model], device, torch.bfloat16)
    spread = (tokens - length) // 3  # the longest goes first, to warm up; the mean is `tokens`
    lengths = [tokens + spread * n // 8 for n in (8, 0, -5, 5, *range(-6, 7, 2), 1, -1, 3, -3, -8)]
    prompts = [prompt_of(case._replace(tokens=n)) for n in lengths]
    yield from _graphs(built, case)
    yield from _routing(built, case, prompts[:4])
    yield from _sixteen(built, case, prompts)
