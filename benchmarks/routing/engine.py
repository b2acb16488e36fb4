"""The engine on a GPU: its passes, its caches, many decodes at once, and how busy it keeps it."""

import dataclasses
import random
import string
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import dllm_fast
from benchmarks.figures import Figure, speedup, time_ratio
from benchmarks.measure import finished
from benchmarks.passes.floors import against_floors
from benchmarks.routing.long_answer import PLAIN, Queries, seconds_of
from benchmarks.shapes import SHAPES, random_model
from dllm_fast import Model, Sampler, route, route_many


def _caches(model: Model, queries: Queries) -> Iterator[Figure]:
    ways = {f"five placements, {x} cache": queries.routed(model, x) for x in ("block", "nested")}
    ways |= queries.fast(model, "fast")
    seconds = queries.seconds(ways | {PLAIN: queries.plain(model)}, model.device)
    for name, target in zip(ways, (1.15, 0.7, None, 0.45), strict=True):
        yield time_ratio(seconds, name, PLAIN, at_most=target)


def _choices(model: Model, queries: Queries) -> Iterator[Figure]:
    """Time a file of five-shot questions, each a sixth of a row, whose examples are new."""
    model = dataclasses.replace(model, tokenizer=dllm_fast.load("pocket", "cpu").tokenizer)
    draw, tokens = random.Random(0), queries.tokens // 6

    def question() -> str:
        return "".join(draw.choices(string.digits, k=tokens))  # a token each

    def answer_all(count: int, **way: Any) -> None:
        examples, texts = [(question(), x) for x in "ABCDA"], [question() for _ in range(count)]
        finished(route_many(model, texts, examples, choices=list("ABCD"), **way))

    ways = {
        "five-shot choices, with shared examples": dict(sampler=Sampler(share_examples=True)),
        "one exact placement": dict(positions=[-1]),
    }
    for count in (2, queries.steps):  # the first warms up
        seconds = {k: seconds_of(partial(answer_all, count, **x)) / count for k, x in ways.items()}
    yield time_ratio(seconds, *ways, at_most=1.3)


def _sixteen(model: Model, queries: Queries) -> Iterator[Figure]:
    prompts, sampler = queries.prompts, Sampler(cache="block", block_length=queries.block)
    static = dict(gen_length=queries.length, steps=queries.steps, positions=[-1], score=None)
    some = prompts[1:4]  # whose mean length is that of all sixteen
    tokens = sum(prompt.length + queries.length for prompt in prompts)

    def together() -> None:
        finished(route_many(model, prompts, sampler=sampler, token_budget=tokens, **static))

    alone = seconds_of(lambda: [route(model, prompt, sampler=sampler, **static) for prompt in some])
    seconds = {"one by one": alone / len(some)}
    model.forward.idle_kv_caches.clear()  # earlier figures have left their graphs
    # Only the first call should capture graphs.
    for name, target in (("16 cached decodes at once", 2), ("16 at once, a second time", None)):
        seconds[name] = seconds_of(together) / len(prompts)
        yield speedup(seconds, name, "one by one", at_least=target)


def _profiled(model: Model, queries: Queries) -> Iterator[Figure]:
    """Take one profile. It comes last, since it can slow later launches and empty a second one."""
    on_gpu = model.device == "cuda"
    work = partial(queries.routed(model, "block"), queries.prompts[1])
    seconds = min(seconds_of(work) for _ in range(2))  # without the profiler, which slows the host
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as seen:
        work()
    events = seen.profiler.kineto_results.events()
    launches = sum(event.name().startswith("cudaGraphLaunch") for event in events)
    windows = queries.steps - queries.length // queries.block
    yield Figure("graph launches", launches / windows, "x", "the window passes", at_least=1)
    busy = sum(x.duration_ns() for x in events if x.device_type().name == "CUDA") / 1e9
    yield Figure("the GPU's busy time", 100 * busy / seconds, "%", "the whole route", at_least=90)


def measure(device: str, shape: str = "llada-8b", task: str = "gsm8k") -> Iterator[Figure]:
    """One model serves all of these figures, so that it is made and compiled once."""
    model, queries = random_model(SHAPES[shape], device, torch.bfloat16), Queries.of(task)
    yield from against_floors(model, queries.tokens, queries.length, queries.query, queries.block)
    for figures in (_caches, _choices, _sixteen, _profiled):
        yield from figures(model, queries)
