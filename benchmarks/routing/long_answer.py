"""Routing a long answer, against one decode by Fast-dLLM's method. The weights are random.

Random weights pass no threshold, so every way follows one fixed schedule. Static decodes skip the
scoring pass, as their users would.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import Work
from benchmarks.plain import plain_cached_decode
from benchmarks.shapes import (
    SHAPES,
    TASKS,
    fastest_dtype,
    few_shot_prompt,
    plain_twin,
    random_model,
)
from dllm_fast import Model, Prompt, Sampler, route
from dllm_fast.decoding.schedule import commit_counts

PLAIN = "one decode by Fast-dLLM's method, written plainly"
Way = Callable[[Prompt], object]


def seconds_of(work: Work) -> float:
    """Time `work` by the host's clock. It must end by reading its tokens back."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Queries(NamedTuple):
    """Random prompts around a task's length, and the ways to answer them."""

    tokens: int  # of the average row
    length: int
    steps: int
    block: int
    query: int
    prompts: Sequence[Prompt]  # the longest goes first, to warm up, and then the average one

    @classmethod
    def of(cls, task: str) -> "Queries":
        tokens, length = TASKS[task]
        query, spread = tokens // 36, (tokens - length) // 3
        eighths = 8, 0, -5, 5, *range(-6, 7, 2), 1, -1, 3, -3, -8
        prompts = [few_shot_prompt(tokens + spread * n // 8, length, query) for n in eighths]
        return cls(tokens, length, min(80, length), min(32, length // 2), query, prompts)

    def routed(self, model: Model, cache: str | None = None, **settings: Any) -> Way:
        sampler = Sampler(block_length=self.block, **({"cache": cache} if cache else {}))
        size = dict(gen_length=self.length, steps=self.steps)
        return partial(route, model, sampler=sampler, **size, **settings)

    def static(self, model: Model, **settings: Any) -> Way:
        return self.routed(model, positions=[-1], score=None, **settings)

    def fast(self, model: Model, name: str) -> dict[str, Way]:
        """Each query has examples of its own, which the first way prefills and the second finds."""
        names = f"five placements, {name}", f"five placements, {name}, examples already prefilled"
        return dict.fromkeys(names, self.routed(model, fast=True))

    def plain(self, model: Model) -> Way:
        net = plain_twin(model.forward)
        counts = commit_counts("llada", self.length, self.steps, self.block)

        def decode(prompt: Prompt) -> None:
            row = prompt.row(4, self.length, model.mask_id)
            plain_cached_decode(net, row, counts, model.device, "block", self.block)

        return decode

    def seconds(self, ways: Mapping[str, Way], device: str) -> dict[str, float]:
        """Return each way's mean time for a query. They take turns, at lengths not seen before.

        A CPU has nothing to compile and takes many seconds, so it is timed on one query.
        """
        warm, prompts = (0, self.prompts[1:2]) if device == "cpu" else (1, self.prompts[:4])
        each = [{k: seconds_of(partial(way, p)) for k, way in ways.items()} for p in prompts]
        return {name: fmean(x[name] for x in each[warm:]) for name in ways}


def measure(device: str, shape: str = "qwen3-0.6b", task: str = "gsm8k") -> Iterator[Figure]:
    model = random_model(SHAPES[shape], device, fastest_dtype(device))
    queries = Queries.of(task)
    ours, static = "one decode by Fast-dLLM's method, on our engine", "one placement, fast"
    anew, prefilled = fast = queries.fast(model, "fast")
    ways = {PLAIN: queries.plain(model), ours: queries.static(model, cache="block"), **fast}
    seconds = queries.seconds(ways | {static: queries.static(model, fast=True)}, device)
    yield time_ratio(seconds, anew, PLAIN)
    yield time_ratio(seconds, anew, ours)
    yield time_ratio(seconds, prefilled, ours)
    yield time_ratio(seconds, prefilled, static)
