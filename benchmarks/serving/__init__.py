"""Benchmarks of `dllm-fast serve`, from its clients' side."""
