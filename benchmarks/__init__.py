"""The benchmarks, which `python -m benchmarks` runs. `catalog` lists them all."""
