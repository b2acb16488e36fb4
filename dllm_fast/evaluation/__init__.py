"""Measures routing on a benchmark, and reads the runs that were stored."""

from dllm_fast.evaluation.runs import Run, evaluate, read_run
from dllm_fast.tasks import grade

__all__ = ["Run", "evaluate", "grade", "read_run"]
