"""The engine at a real model's shape: its passes, routing, many decodes at once, a busy GPU."""

import dataclasses
import random
import string
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import dllm_fast
from benchmarks.caches import Case, prompt_of
from benchmarks.floors import PLACEMENTS, Pass, against_floors, as_works
from benchmarks.measure import medians
from benchmarks.plain import plain_cached_decode
from benchmarks.shapes import SHAPES, TASKS, plain_twin, random_model
from benchmarks.stages import Figure
from dllm_fast import Model, Prompt, Sampler, route, route_many
from dllm_fast.decoding.schedule import commit_counts

PLAIN = "the plain dual-cache static decode"
_ONE_PRODUCT = 0.06  # rounding both sides to FP8's three bits gives about 0.04
Way = Callable[[Prompt], object]


class Queries(NamedTuple):
    case: Case
    prompts: Sequence[Prompt]  # the longest goes first, to warm up; the others' mean is the case's

    @classmethod
    def of(cls, task: str) -> "Queries":
        tokens, length = TASKS[task]
        case = Case(tokens, length, min(80, length), min(32, length // 2), "block", tokens // 36)
        spread, eighths = (tokens - length) // 3, (8, 0, -5, 5, *range(-6, 7, 2), 1, -1, 3, -3, -8)
        lengths = (tokens + spread * n // 8 for n in eighths)
        return cls(case, [prompt_of(case._replace(tokens=n)) for n in lengths])

    def routed(self, model: Model, fast: bool = False, **settings: Any) -> Way:
        """Random weights pass no threshold, so every way follows one fixed schedule."""
        case, sampler = self.case, Sampler(block_length=self.case.block, **settings)
        size = dict(gen_length=case.length, steps=case.steps)
        return partial(route, model, sampler=sampler, fast=fast, **size)

    def plain(self, model: Model) -> Way:
        case, net = self.case, plain_twin(model.forward)
        counts = commit_counts("llada", case.length, case.steps, case.block)

        def decode(prompt: Prompt) -> None:
            row = prompt.row(4, case.length, model.mask_id)
            plain_cached_decode(net, row, counts, model.device, "block", case.block)

        return decode

    def seconds(self, ways: dict[str, Way]) -> dict[str, float]:
        """A query's mean, by turns and at lengths not seen before."""
        each = [{k: _seconds(partial(way, p)) for k, way in ways.items()} for p in self.prompts[:4]]
        return {name: fmean(x[name] for x in each[1:]) for name in ways}


def _seconds(work: Callable[[], object]) -> float:
    """By the host's clock. Each work ends by reading its tokens back."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _fast(model: Model, queries: Queries, name: str) -> dict[str, Way]:
    """Each query has examples of its own, which the first way prefills and the second finds."""
    return dict.fromkeys((f"{name}, prefilled anew", name), queries.routed(model, fast=True))


def _routing(
    plain: Model, queries: Queries, ways: dict[str, Way], targets: dict[str, float]
) -> Iterator[Figure]:
    seconds = queries.seconds(ways | {PLAIN: queries.plain(plain)})
    yield Figure(f"{PLAIN}, seconds", seconds[PLAIN])
    for way in ways:
        name, ratio = f"five placements, {way}, over {PLAIN}", seconds[way] / seconds[PLAIN]
        yield Figure(name, ratio, at_most=targets.get(way), seconds=seconds[way])


def _choices(model: Model, queries: Queries) -> Iterator[Figure]:
    """A file of five-shot questions, each a sixth of a row. Its examples are new, not cached."""
    model = dataclasses.replace(model, tokenizer=dllm_fast.load("pocket", "cpu").tokenizer)
    draw, tokens = random.Random(0), queries.case.tokens // 6

    def question() -> str:
        return "".join(draw.choices(string.digits, k=tokens))  # a token each

    def answer_all(count: int, **way: Any) -> None:
        examples, texts = [(question(), x) for x in "ABCDA"], [question() for _ in range(count)]
        _finish(route_many(model, texts, examples, choices=list("ABCD"), **way))

    ways = dict(shared=dict(sampler=Sampler(share_examples=True)), exact=dict(positions=[-1]))
    for count in (2, queries.case.steps):  # the first warms up
        seconds = {k: _seconds(partial(answer_all, count, **x)) / count for k, x in ways.items()}
    name = "five-shot choices, routed with shared examples, over one exact placement"
    yield Figure(name, seconds["shared"] / seconds["exact"], at_most=1.3, seconds=seconds["shared"])


def _finish(outcomes: Iterable[object]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


def _sixteen(model: Model, queries: Queries) -> Iterator[Figure]:
    (case, prompts), sampler = queries, Sampler(cache="block", block_length=queries.case.block)
    static = dict(gen_length=case.length, steps=case.steps, positions=[-1], score=None)
    some, tokens = prompts[:4], sum(prompt.length + case.length for prompt in prompts)

    def together() -> None:
        _finish(route_many(model, prompts, sampler=sampler, token_budget=tokens, **static))

    alone = _seconds(lambda: [route(model, prompt, sampler=sampler, **static) for prompt in some])
    model.forward.idle_kv_caches.clear()  # earlier figures have left their graphs
    first, again = _seconds(together), _seconds(together)  # only the first should capture graphs
    yield Figure("16 cached static decodes at once, seconds", {"first": first, "again": again})
    speedup = alone / len(some) / (first / len(prompts))
    yield Figure("16 decodes at once, speed-up over one by one", speedup, at_least=2)


def _profiled(model: Model, queries: Queries) -> Iterator[Figure]:
    """One profile, and last: it can slow later launches, and leave a second one empty."""
    case, on_gpu = queries.case, model.device == "cuda"
    work = partial(queries.routed(model, cache="block"), queries.prompts[1])
    seconds = min(_seconds(work) for _ in range(2))  # without the profiler, which slows the host
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as seen:
        work()
    events = seen.profiler.kineto_results.events()
    launches = sum(event.name().startswith("cudaGraphLaunch") for event in events)
    windows = case.steps - case.length // case.block
    yield Figure("graph launches for each window pass", launches / windows, at_least=1)
    busy = sum(x.duration_ns() for x in events if x.device_type().name == "CUDA") / 1e9
    yield Figure("share of the time that the GPU is busy", busy / seconds, at_least=0.9)


def at_work(device: str, model: str, task: str) -> Iterator[Figure]:
    """One model serves all of these, so that it is made and compiled once."""
    built, queries = random_model(SHAPES[model], device, torch.bfloat16), Queries.of(task)
    case = queries.case
    yield from against_floors(built, case.tokens, case.length, case.query, case.block)
    targets = {"block cache": 1.15, "nested cache": 0.7, "fast": 0.45}
    ways = {f"{cache} cache": queries.routed(built, cache=cache) for cache in ("block", "nested")}
    yield from _routing(built, queries, ways | _fast(built, queries, "fast"), targets)
    for figures in (_choices, _sixteen, _profiled):
        yield from figures(built, queries)


def in_eight_bits(device: str, model: str, task: str, kind: str) -> Iterator[Figure]:
    """Against bfloat16 on the same random weights."""
    plain, rounded = (random_model(SHAPES[model], device, torch.bfloat16, x) for x in (None, kind))
    queries = Queries.of(task)
    case = queries.case
    ids = torch.arange(case.tokens, device=device).repeat(2, 1) % 400
    nets: list[Any] = [plain.forward, rounded.forward]
    for rows in (32, 2 * case.tokens):  # of unequal sizes, so that a misplaced scale shows
        sizes = torch.linspace(0.2, 5, rows, device=device)[:, None]
        x = (torch.randn(rows, nets[0].shape.width, device=device) * sizes).bfloat16()
        exact, found = (net.blocks[0].qkv(x).float() for net in nets)
        if not (error := float((found - exact).norm() / exact.norm())) < _ONE_PRODUCT:
            raise RuntimeError(f"a product of {rows} rows in {kind} is off by {error:.3g}")
    exact, found = (net(ids, ids[:, : case.length]).float() for net in nets)
    if not (error := float((found - exact).norm() / exact.norm())) < 1:
        raise RuntimeError(f"the logits in {kind} are off by {error:.3g}")
    yield Figure(f"{kind}, deviation of the logits", error)
    passes = {
        "one block": Pass(PLACEMENTS, case.tokens, case.block, case.block),
        "a whole pass": Pass(PLACEMENTS, case.tokens, case.tokens, case.length),
    }
    targets = {"w8a8": (0.75, None), "fp8": (0.75, 1 / 1.4), "int8": (None, None)}[kind]
    theirs, ours = as_works(plain, passes), as_works(rounded, passes)
    for name, target in zip(passes, targets, strict=True):
        seconds = medians({"bfloat16": theirs[name], kind: ours[name]}, device, 10)
        label, ratio = f"{name} of five placements", seconds[kind] / seconds["bfloat16"]
        yield Figure(f"{label}, {kind} over bfloat16", ratio, at_most=target, seconds=seconds[kind])
    ways = _fast(rounded, queries, f"fast in {kind}")
    yield from _routing(plain, queries, ways, {"fast in fp8": 0.33})
