"""Benchmarks of the answers: what routing gains, and what each shortcut costs."""
