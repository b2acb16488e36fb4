"""Runs one piece of work for `benchmarks.checkouts`, each time that it is sent a line.

It is started as a script, with the checkout to be measured first on the path. So it uses only names
that older checkouts have too.
"""

import dataclasses
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import dllm_fast
from benchmarks.caches import Case, prompt_of
from benchmarks.shapes import SHAPES, random_model
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import get_task

Work = Callable[[], object]


def five_placements(weights: str, toy: bool) -> Work:
    """The route of `benchmarks.routes`."""
    if weights == "w8a8":  # on the fastest float type
        narrow = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        dtype, quantize = torch.bfloat16 if narrow else torch.float32, weights
    else:
        dtype, quantize = getattr(torch, weights), None
    shape = SHAPES["toy" if toy else "qwen3-0.6b"]
    model = random_model(dataclasses.replace(shape, tied=True), "cpu", dtype, quantize)
    prompt = prompt_of(Case(822, 128, 48, 32, "nested"))
    route = partial(dllm_fast.route, model, prompt, fast=True, search="exhaustive")
    route(gen_length=1, steps=1)  # which computes the examples
    return partial(route, gen_length=128, steps=48)


def pocket(setting: str, toy: bool) -> Work:
    """Ciphers, routed one after another, or all at once for "many"."""
    model, task = dllm_fast.load("pocket", "cpu"), get_task("cipher")
    chosen = select(task, shots=4, limit=1 if toy else 8)
    texts = [query.input for query in chosen.queries]
    options = {name: getattr(task, name) for name in ("template", "instruction", "gen_length")}
    options |= dict(examples=chosen.examples, fast=setting != "exact")

    def work() -> object:
        if setting == "many":
            return list(dllm_fast.route_many(model, texts, **options))
        return [dllm_fast.route(model, text, **options) for text in texts]

    work()
    return work


def modernbert(setting: str, toy: bool) -> Work:
    """Texts of 40 words, labelled at five placements."""
    model = dllm_fast.load("answerdotai/ModernBERT-base", "cpu")
    texts = [f"Report {n}: " + "the markets rose again " * 10 for n in range(5 if toy else 8)]
    examples = [(text, "Business") for text in texts[:4]]
    options = dict(choices=["Business", "Sports"], fast=setting == "fast")

    def work() -> object:
        return list(dllm_fast.route_many(model, texts[4:], examples, **options))

    work()
    return work


def main() -> None:
    kind, setting, size = sys.argv[1:]
    work = {"qwen3": five_placements, "pocket": pocket, "modernbert": modernbert}[kind](
        setting, size == "toy"
    )
    print(dllm_fast.__file__, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, flush=True)


if __name__ == "__main__":
    main()
