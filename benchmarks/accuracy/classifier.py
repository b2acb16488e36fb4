"""`Classifier` against sentence embeddings with a cross-validated logistic regression.

Each data set keeps the same test rows, and both sides get the same pools from its other rows.
Where few are left, the draws overlap, so their deviation understates that between fresh pools.
"""

import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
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
from benchmarks.accuracy.grades import kept
from benchmarks.figures import Figure
from benchmarks.shapes import MODERNBERT
from dllm_fast import Classifier
from dllm_fast.formats.records import read_pairs

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Rows = list[tuple[str, str]]
SETS = {"SST-2": "sentiment", "TREC": "trec", "AG News": "ag_news"}
MANY_CLASSES = "banking77"
_BINS = 10  # of equal width, for the calibration error


class Embeddings:
    """The baseline: mean-pooled, normalised embeddings, and a strength chosen by log loss."""

    def __init__(self, device: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        self._net = transformers.AutoModel.from_pretrained(MINILM).to(device)

    @torch.inference_mode()
    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        order, sums = np.argsort([*map(len, texts)]), []  # so that a batch has little padding
        for start in range(0, len(texts), 32):
            some = [texts[i] for i in order[start : start + 32]]
            batch = self._tokenizer(some, padding=True, truncation=True, return_tensors="pt")
            states = self._net(**batch.to(self._net.device)).last_hidden_state
            sums.append((states * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).cpu().numpy()[order.argsort()]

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
    rows = list(dict(read_pairs(data / f"labels/{stem}.jsonl")).items())  # no text twice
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


def accuracy(
    device: str,
    data: Path,
    runs: Path,
    model: str = MODERNBERT,
    sizes: Sequence[int] = (32, 300),
    tests: int = 250,
    draws: int = 5,
) -> Iterator[Figure]:
    methods = {
        Path(model).name: Classifier(dllm_fast.load(model, device)),
        "MiniLM": Embeddings(device),
    }

    def results(method: str, case: Case) -> dict[str, list[float]]:
        folder = runs / f"labels on {device}" / method
        each = [
            kept(
                folder / f"{case.name}, {len(pool)} rows, draw {draw}.json",
                partial(graded, methods[method], pool, case.test),
            )
            for draw, pool in enumerate(case.pools)
        ]
        return {key: [found[key] for found in each] for key in each[0]}

    for case in cases(data, sizes, tests, draws):
        ours, theirs = (results(method, case) for method in methods)
        name, right = f"{case.name}, {len(case.pools[0])} rows", fmean(ours["accuracy"])
        baseline = f"MiniLM, {fmean(theirs['accuracy']):.1f}% ± {stdev(theirs['accuracy']):.1f}"
        yield Figure(name, right, f"% ± {stdev(ours['accuracy']):.1f}", baseline)
        foreseen = fmean(ours["foreseen"])
        yield Figure(f"{name}, cv_accuracy_", foreseen, "%", f"the test rows, {right:.1f}%")
        baseline = f"MiniLM, {fmean(theirs['error']):.3f}"
        yield Figure(f"{name}, calibration error", fmean(ours["error"]), baseline=baseline)
