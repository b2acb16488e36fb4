"""What `Classifier` costs: its times beside the baseline's, and their growth with the pool."""

import multiprocessing
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dllm_fast
from benchmarks.accuracy.classifier import MANY_CLASSES, SETS, Embeddings, Rows, shuffled
from benchmarks.figures import Figure, time_ratio
from benchmarks.measure import finished, medians
from benchmarks.shapes import MODERNBERT
from dllm_fast import Classifier, Model


def _times(model: Model, device: str, pool: Rows, test: Rows, rounds: int) -> Iterator[Figure]:
    ours, baseline = Classifier(model), Embeddings(device)
    labelled, texts = list(zip(*pool, strict=True)), [text for text, _ in test]
    fits = {
        f"fitting {len(pool)} rows": lambda: ours.fit(*labelled),
        "MiniLM": lambda: baseline.fit(*labelled),
    }
    yield time_ratio(medians(fits, device, 1, warm=False), *fits)
    choices = dict(choices=ours.classes_.tolist(), positions=[ours.position_], fast=True)
    name, plain = f"predicting {len(test)} rows", "choices at one placement, with fast"
    predictions = {
        name: lambda: ours.predict_proba(texts),
        "MiniLM": lambda: baseline.predict_proba(texts),
        plain: lambda: finished(dllm_fast.route_many(model, texts, ours.examples_, **choices)),
    }
    seconds = medians(predictions, device, rounds, warm=False)
    yield time_ratio(seconds, name, "MiniLM")
    yield time_ratio(seconds, name, plain, at_most=1.1)


def _fit_alone(name: str, device: str, pool: Rows) -> tuple[float, float]:
    """Return the seconds of a fit, and the peak MiB of a process that has done nothing else."""
    classifier = Classifier(dllm_fast.load(name, device))
    start = time.perf_counter()
    classifier.fit(*zip(*pool, strict=True))
    seconds = time.perf_counter() - start
    # getrusage would give the parent's peak, which a new process inherits.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak) / 1024


def _growth(model: str, device: str, data: Path, size: int) -> Iterator[Figure]:
    """No one data set has enough rows, so the pool mixes them, with Banking77 as one class."""
    mixed = [row for stem in SETS.values() for row in shuffled(data, stem)]
    mixed += [(text, "banking") for text, _ in shuffled(data, MANY_CLASSES)]
    random.Random(0).shuffle(mixed)
    seconds, peaks = {}, {}
    for pool in (mixed[:size], mixed[: 10 * size]):
        name = f"fitting {len(pool):,} mixed rows"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds[name], peaks[name] = process.submit(_fit_alone, model, device, pool).result()
    small, large = seconds
    yield time_ratio(seconds, large, small, at_most=12)
    baseline = f"{small}, {peaks[small]:,.0f} MiB resident"
    yield Figure(large, peaks[large] - peaks[small], " MiB more", baseline, at_most=200)


def measure(
    device: str,
    data: Path,
    model: str = MODERNBERT,
    size: int = 300,
    tests: int = 250,
    rounds: int = 3,
) -> Iterator[Figure]:
    news, loaded = shuffled(data, SETS["AG News"]), dllm_fast.load(model, device)
    yield from _times(loaded, device, news[tests:][:size], news[:tests], rounds)
    yield from _growth(model, device, data, size)
