"""Measure routing on a benchmark, and read the runs that were stored."""

from dllm_fast.evaluation.api import evaluate
from dllm_fast.evaluation.store import Run, read_run
from dllm_fast.tasks import grade

__all__ = ["Run", "evaluate", "grade", "read_run"]
