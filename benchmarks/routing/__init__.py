"""Benchmarks of whole calls, such as a route against one static decode."""
