"""Routing as the model "dllm_fast" of lm-evaluation-harness. Importing this registers it.

`python -m dllm_fast.harness` is the `lm_eval` command with that model known.
"""

from dllm_fast.extras import require
from dllm_fast.integrations.lm_eval.model import RoutedLM

__all__ = ["RoutedLM"]

if __name__ == "__main__":
    require("lm_eval.__main__", "lm-eval").cli_evaluate()
