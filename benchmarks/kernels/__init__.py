"""Benchmarks of single kernels, on logits and keys of real models' sizes."""
