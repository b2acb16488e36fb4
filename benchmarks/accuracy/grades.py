"""Grades of answers, kept on disk so that a benchmark resumes, and their accuracy as a figure."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from benchmarks.figures import Figure
from dllm_fast.evaluation.statistics import paired
from dllm_fast.formats.files import write_whole

Grades = Sequence[float]  # whether each query was right
T = TypeVar("T")


def kept(file: Path, compute: Callable[[], T]) -> T:
    """Return the value that `file` holds, after computing and storing it if there is none."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, json.dumps(compute()))
    return json.loads(file.read_text())


def accuracy(name: str, grades: Grades, baseline: str, baseline_grades: Grades) -> Figure:
    """Return an accuracy beside its baseline's on the same queries, with the exact McNemar test."""
    test: Any = paired(grades, baseline_grades)
    against = f"{baseline}, {fmean(baseline_grades):.1%} of {len(grades):,}"
    return Figure(name, 100 * fmean(grades), "%", f"{against}; p = {test['p_value']:.2g}")
