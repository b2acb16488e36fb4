"""What routing gains, and what `fast` and eight bits cost, on ModernBERT's real weights.

A word task keeps the rows whose answer is one token, and decodes it. A label task weighs its
labels. Both route by the confidence of that one pass, so here `fast` differs from the exact route
only in its shared examples. No query is asked twice.
"""

import importlib.util
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dllm_fast
from benchmarks.accuracy.grades import accuracy, kept
from benchmarks.figures import Figure
from benchmarks.measure import finished
from benchmarks.passes.onnx_runtime import export, on_onnx_runtime
from benchmarks.shapes import MODERNBERT
from dllm_fast import Beam, Model
from dllm_fast.formats.records import read_pairs
from dllm_fast.models.tokens import decode, encode

SHOTS = 4
QUERIES = {  # for each set of examples
    "words/country-capital.json": 2,
    "words/singular-plural.json": 7,
    "words/present-past.json": 17,
    "words/antonym.json": 41,
    "labels/sentiment.jsonl": 25,
    "labels/ag_news.jsonl": 8,
}
Pairs = Sequence[tuple[str, str]]


class Trial(NamedTuple):
    examples: Pairs
    queries: Pairs
    options: dict[str, Any]


def trials(model: Model, path: Path, sets: int, each: int) -> Iterator[Trial]:
    """Yield a trial for each set of examples, which come from the rows that aren't asked."""
    rng, rows = random.Random(0), list(dict(read_pairs(path)).items())
    labels = sorted({y for _, y in rows}) if path.parent.name == "labels" else None
    if labels is None:
        rows = [(x, y) for x, y in rows if len(encode(model.tokenizer, f" {y}")) == 1]
    rng.shuffle(rows)
    asked, pool = rows[: sets * each], rows[sets * each :]
    for i in range(sets):
        examples = rng.sample(pool, SHOTS)
        while labels and len({y for _, y in examples}) < min(len(labels), SHOTS):
            examples = rng.sample(pool, SHOTS)
        options = {"choices": labels} if labels else {"gen_length": 1, "search": Beam(keep=1)}
        yield Trial(examples, asked[i::sets], options)


def graded(model: Model, trial: Trial, fast: bool) -> list[list[bool]]:
    """Return, for each query, whether each placement is right, and then whether routing is."""
    texts, found = [text for text, _ in trial.queries], []
    results = dllm_fast.route_many(model, texts, trial.examples, fast=fast, **trial.options)
    for (_, gold), result in zip(trial.queries, finished(results), strict=True):
        said = (decode(model.tokenizer, p.tokens) for p in (*result.placements, result.winner))
        found.append([text.strip() == gold for text in said])
    return found


def _sides(exact: Model, runs: Path) -> Iterator[tuple[str, Model, bool]]:
    """Yield each name with its model, and whether it is `fast`."""
    yield "fast", exact, True
    rounded = dllm_fast.load(MODERNBERT, exact.device, quantize="w8a8")
    yield "w8a8", rounded, False
    yield "w8a8 and fast", rounded, True
    if str(exact.device) == "cpu" and importlib.util.find_spec("onnxruntime"):
        yield "ONNX Runtime", on_onnx_runtime(rounded, export(MODERNBERT, runs / "onnx")), False


def measure(
    device: str, data: Path, runs: Path, tasks: Mapping[str, int] = QUERIES, sets: int = 10
) -> Iterator[Figure]:
    exact = dllm_fast.load(MODERNBERT, device)
    every = {
        f"{Path(task).stem} {number}": trial
        for task, each in tasks.items()
        for number, trial in enumerate(trials(exact, data / task, sets, each))
    }

    def columns(side: str, model: Model, fast: bool) -> list[tuple[bool, ...]]:
        folder, rows = runs / f"ModernBERT on {device}" / side, []
        for name, trial in every.items():
            rows += kept(folder / f"{name}.json", partial(graded, model, trial, fast))
        return [*zip(*rows, strict=True)]

    *places, routed = columns("exact", exact, False)
    for name, grades in {
        "Prefix": places[0],
        "Best static": max(places, key=sum),
        "Auto-ICL": routed,
        "Oracle": [*map(any, zip(*places, strict=True))],
    }.items():
        yield accuracy(name, grades, "the query last", places[-1])
    for side, model, fast in _sides(exact, runs):
        first, *_, last, own = columns(side, model, fast)
        yield accuracy(f"{side}, the query first", first, "exact float32", places[0])
        yield accuracy(f"{side}, the query last", last, "exact float32", places[-1])
        yield accuracy(f"{side}, routed", own, "exact float32", routed)
