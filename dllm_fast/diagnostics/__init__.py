"""Checks that users run on their own model and queries: `doctor` and `calibrate --speedups`."""
