"""Shared examples against exact passes, over a file of texts and with the prefill counted."""

import copy
import dataclasses
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import dllm_fast
from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import Stopwatch, finished
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Sampler
from dllm_fast.formats.records import read_pairs

_TURNS = 8  # in which each way gets through its texts, so that drift favours none


def _labelling(
    model: Model, examples: Sequence[tuple[str, str]], labels: list[str], texts: list[str]
) -> Iterator[Figure]:
    shots, shared = len(examples), Sampler(share_examples=True)
    exact, every, one = (
        f"one exact placement with {shots} shots",
        f"all {shots + 1} placements, shared examples",
        f"one placement with {shots} shots, shared examples",
    )
    ways = {
        # An exact text takes the same time however many follow it, so fewer are timed.
        exact: (texts[: max(1, len(texts) * 4 // max(shots, 4))], dict(positions=[-1])),
        every: (texts, dict(sampler=shared)),
        one: (texts, dict(sampler=shared, positions=[-1])),
    }
    # Each way has the model's weights, and prefills for itself.
    models = {name: dataclasses.replace(model, forward=copy.copy(model.forward)) for name in ways}
    watches = {name: Stopwatch(model.device) for name in ways}
    for turn in range(_TURNS):
        for name, (own, options) in ways.items():
            some = own[turn::_TURNS]
            with watches[name]:
                finished(
                    dllm_fast.route_many(models[name], some, examples, choices=labels, **options)
                )
    seconds = {name: sum(watches[name].spans) / len(own) for name, (own, _) in ways.items()}
    yield time_ratio(seconds, every, exact)
    yield time_ratio(seconds, every, one)


def measure(
    device: str,
    data: Path,
    model: str = MODERNBERT,
    shots: Sequence[int] = (4, 16),
    queries: int = 32,
) -> Iterator[Figure]:
    loaded, rows = dllm_fast.load(model, device), list(read_pairs(data / "labels/ag_news.jsonl"))
    pairs = random.Random(0).sample(rows, len(rows))
    labels, texts = sorted({y for _, y in pairs}), [x for x, _ in pairs[::-1][:queries]]
    dllm_fast.route(loaded, texts[0], pairs[:1], choices=labels)  # which warms up
    for count in shots:
        yield from _labelling(loaded, pairs[:count], labels, texts)
