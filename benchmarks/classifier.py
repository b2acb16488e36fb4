"""`Classifier` against sentence embeddings with a cross-validated logistic regression.

Each data set keeps the same test rows, and both sides get the same pools from its other rows.
Where few are left, the draws overlap, so their deviation understates that between fresh pools.
Accuracies are kept in a folder, so the same command resumes; after a change of code, use another.
"""

import argparse
import json
import multiprocessing
import random
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict

import dllm_fast
from benchmarks.measure import medians
from dllm_fast import Classifier, Model, environment
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, markdown

Rows = list[tuple[str, str]]
SETS = {"SST-2": "sentiment", "TREC": "trec", "AG News": "ag_news"}
MANY_CLASSES = "banking77"
PARTS = ("accuracy", "time", "scaling")
_BINS = 10  # of equal width, for the calibration error


class Embeddings:
    """The baseline: mean-pooled, normalised embeddings, and a strength chosen by log loss."""

    def __init__(self, name: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._net = transformers.AutoModel.from_pretrained(name)

    @torch.inference_mode()
    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        order, sums = np.argsort([*map(len, texts)]), []  # so that a batch has little padding
        for start in range(0, len(texts), 32):
            some = [texts[i] for i in order[start : start + 32]]
            batch = self._tokenizer(some, padding=True, truncation=True, return_tensors="pt")
            states = self._net(**batch).last_hidden_state
            sums.append((states * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()[order.argsort()]

    def fit(self, texts: Sequence[str], labels: Sequence[str]) -> Self:
        vectors, folds = self._embed(texts), StratifiedKFold(5)

        def loss(regression: LogisticRegression) -> float:
            found = cross_val_predict(regression, vectors, labels, cv=folds, method="predict_proba")
            return log_loss(labels, found)

        tried = [LogisticRegression(C=c, max_iter=500) for c in np.geomspace(0.3, 3000, 9)]
        with warnings.catch_warnings(action="ignore"):  # of classes that have few rows
            self._regression = min(tried, key=loss).fit(vectors, labels)
        self.classes_ = self._regression.classes_
        return self

    def predict_proba(self, texts: Sequence[str]) -> np.ndarray:
        return self._regression.predict_proba(self._embed(texts))


class Case(NamedTuple):
    name: str
    pools: list[Rows]  # one for each draw
    test: Rows


def shuffled(data: Path, stem: str) -> Rows:
    rows = list(dict(read_pairs(data / f"{stem}.jsonl")).items())  # no text twice
    random.Random(0).shuffle(rows)
    return rows


def of_each_class(rows: Rows, count: int) -> Rows:
    taken: dict[str, Rows] = defaultdict(list)
    for row in rows:
        taken[row[1]].append(row)
    return [row for row in rows if row in taken[row[1]][:count]]


def cases(data: Path, sizes: Sequence[int], tests: int, draws: int) -> Iterator[Case]:
    def drawn(rows: Rows) -> list[Rows]:
        return [random.Random(draw).sample(rows, len(rows)) for draw in range(draws)]

    for size in sizes:
        for name, stem in SETS.items():
            rows = shuffled(data, stem)
            yield Case(name, [pool[:size] for pool in drawn(rows[tests:])], rows[:tests])
    rows = shuffled(data, MANY_CLASSES)
    test = of_each_class(rows, 4)
    others = [row for row in rows if row not in test]
    yield Case("Banking77", [of_each_class(pool, 5) for pool in drawn(others)], test)


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def graded(method: Any, pool: Rows, test: Rows) -> dict[str, float]:
    texts, golds = zip(*test, strict=True)
    found = method.fit(*zip(*pool, strict=True)).predict_proba(texts)
    right = method.classes_[found.argmax(1)] == golds
    return {
        "accuracy": 100 * right.mean(),
        "error": calibration_error(found.max(1), right),
        "foreseen": 100 * getattr(method, "cv_accuracy_", np.nan),
    }


def accuracy_table(model: Model, baseline: Embeddings, every: Iterator[Case], out: Path) -> Table:
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, pools, test in every:
        found = []
        for draw, pool in enumerate(pools):
            kept = out / f"{name}, {len(pool)} and {len(test)} rows, draw {draw}.json"
            if not kept.exists():
                both = [graded(method, pool, test) for method in (Classifier(model), baseline)]
                kept.write_text(json.dumps(both))
            found.append(json.loads(kept.read_text()))
        ours, theirs = ({key: [x[i][key] for x in found] for key in found[0][i]} for i in (0, 1))
        accuracies = (
            f"{fmean(x['accuracy']):.1f} ± {stdev(x['accuracy']):.1f}" for x in (ours, theirs)
        )
        errors = (f"{fmean(x['error']):.3f}" for x in (ours, theirs))
        rows.append((name, str(len(pool)), *accuracies, f"{fmean(ours['foreseen']):.1f}", *errors))
    columns = "Data", "Pool", "Ours", "Baseline", "Our cv_accuracy_", "Our ECE", "Its ECE"
    return Table("Accuracy, with its standard deviation over the draws", columns, rows)


def time_table(model: Model, baseline: Embeddings, pool: Rows, test: Rows, rounds: int) -> Table:
    ours, labelled, texts = Classifier(model), list(zip(*pool, strict=True)), [x for x, _ in test]
    fits = {"ours": lambda: ours.fit(*labelled), "baseline": lambda: baseline.fit(*labelled)}
    fit = medians(fits, model.device, 1, warm=False)
    choices = dict(choices=ours.classes_.tolist(), positions=[ours.position_], fast=True)
    predictions = {
        "ours": lambda: ours.predict_proba(texts),
        "baseline": lambda: baseline.predict_proba(texts),
        "choices": lambda: list(dllm_fast.route_many(model, texts, ours.examples_, **choices)),
    }
    predict = medians(predictions, model.device, rounds)
    rows = [
        (f"Fit {len(pool)} rows", f"{fit['ours']:.1f}", f"{fit['baseline']:.1f}", ""),
        (f"Predict {len(test)} rows", *(f"{seconds:.2f}" for seconds in predict.values())),
    ]
    return Table("Seconds on AG News", ("Work", "Ours", "Baseline", "choices"), rows)


def _fit_alone(name: str, pool: Rows) -> tuple[float, float]:
    """Return the seconds of a fit, and the peak MiB of a process that has done nothing else."""
    classifier = Classifier(dllm_fast.load(name, "cpu"))
    start = time.perf_counter()
    classifier.fit(*zip(*pool, strict=True))
    seconds = time.perf_counter() - start
    # getrusage would give the parent's peak, which a new process inherits.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak) / 1024


def scaling_table(name: str, data: Path, size: int) -> Table:
    """No one data set has enough rows, so the pool mixes them, with Banking77 as one class."""
    mixed = [row for stem in SETS.values() for row in shuffled(data, stem)]
    mixed += [(text, "banking") for text, _ in shuffled(data, MANY_CLASSES)]
    random.Random(0).shuffle(mixed)
    rows, fresh = [], multiprocessing.get_context("spawn")
    for pool in (mixed[:size], mixed[: 10 * size]):
        with ProcessPoolExecutor(1, fresh) as process:
            seconds, peak = process.submit(_fit_alone, name, pool).result()
        rows.append((str(len(pool)), f"{seconds:.1f}", f"{peak:.0f}"))
    return Table("Fitting a larger pool", ("Rows", "Seconds", "Peak MiB resident"), rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with sentiment, trec, ag_news and banking77 as .jsonl")
    add("out", type=Path, help="a folder for the results")
    add("--model", default="answerdotai/ModernBERT-base")
    add("--baseline", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--sizes", type=int, nargs="+", default=[32, 300], help="of the pools")
    add("--tests", type=int, default=250, help="rows of each data set")
    add("--draws", type=int, default=5)
    add("--rounds", type=int, default=3, help="of timed predictions")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args(arguments)
    data, size, tests = options.data, max(options.sizes), options.tests
    model, baseline = dllm_fast.load(options.model, "cpu"), Embeddings(options.baseline)
    news = shuffled(data, SETS["AG News"])
    out = options.out / f"{Path(options.model).name} against {Path(options.baseline).name}"
    every = cases(data, options.sizes, tests, options.draws)
    parts = {
        "accuracy": lambda: accuracy_table(model, baseline, every, out),
        "time": lambda: time_table(
            model, baseline, news[tests:][:size], news[:tests], options.rounds
        ),
        "scaling": lambda: scaling_table(options.model, data, size),
    }
    print(environment.device_name("cpu"))
    for part in options.only:
        print("", markdown(parts[part]()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
