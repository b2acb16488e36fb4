"""Benchmarks of the model's forward passes: their time, their memory and their logits."""
