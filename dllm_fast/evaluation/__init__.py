"""Measure routing on a benchmark."""

from dllm_fast.evaluation.tasks import grade

__all__ = ["grade"]
