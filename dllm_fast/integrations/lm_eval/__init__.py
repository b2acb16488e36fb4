"""The model for lm-evaluation-harness. Its public home is `dllm_fast.harness`."""
