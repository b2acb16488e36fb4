"""Shared examples against exact passes, over a file of texts and with the prefill counted."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import dllm_fast
from benchmarks.figures import Figure, time_ratio
from benchmarks.labelling import LabelledTexts, Way
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Sampler


def _labelling(model: Model, news: LabelledTexts, shots: int) -> Iterator[Figure]:
    def way(texts: Sequence[str], **options: object) -> Way:
        """Return a way that has the model's weights, and prefills for itself."""
        return Way(dataclasses.replace(model, forward=copy.copy(model.forward)), texts, options)

    shared = Sampler(share_examples=True)
    # An exact text takes the same time however many follow it, so fewer are timed.
    fewer = news.texts[: max(1, len(news.texts) * 4 // max(shots, 4))]
    exact, every, one = ways = {
        f"one exact placement with {shots} shots": way(fewer, positions=[-1]),
        f"all {shots + 1} placements, shared examples": way(news.texts, sampler=shared),
        f"one placement with {shots} shots, shared examples": way(
            news.texts, sampler=shared, positions=[-1]
        ),
    }
    seconds = news.seconds_a_text(shots, ways)
    yield time_ratio(seconds, every, exact)
    yield time_ratio(seconds, every, one)


def measure(
    device: str,
    data: Path,
    model: str = MODERNBERT,
    shots: Sequence[int] = (4, 16),
    queries: int = 32,
) -> Iterator[Figure]:
    loaded = dllm_fast.load(model, device)
    news = LabelledTexts.read(data / "labels/ag_news.jsonl", queries)
    dllm_fast.route(loaded, news.texts[0], news.pairs[:1], choices=news.labels)  # which warms up
    for count in shots:
        yield from _labelling(loaded, news, count)
