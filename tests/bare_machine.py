"""Collect each benchmark for a GPU, with every package blocked that it doesn't name.

`python -m tests.bare_machine`. A package can't be unloaded, so each is let in once it is needed.
"""

import pkgutil
import sys

# Those of the extras and of `dev` that the code imports, and two that a GPU's image may lack.
ABSENT = ["transformers", "msgspec", "torchao", "datasets", "math_verify", "lm_eval", "peft"]
ABSENT += ["fastapi", "uvicorn", "prometheus_client", "openai", "openpyxl", "pyarrow", "matplotlib"]
ABSENT += ["diffusers"]


def main():
    sys.modules.update(dict.fromkeys(ABSENT))
    import pytest

    from benchmarks.catalog import BENCHMARKS, SETS

    waiting = [x for x in BENCHMARKS.values() if x.gpu_seconds]
    for admitted in (None, "transformers", "msgspec", "torchao", "diffusers"):
        sys.modules.pop(admitted, None)
        for benchmark in [x for x in waiting if all(sys.modules.get(n, 1) for n in x.needs)]:
            waiting.remove(benchmark)
            function = pkgutil.resolve_name(f"benchmarks.{benchmark.function}")
            if selection := getattr(function, "keywords", {}).get("selection"):
                options = ["--collect-only", "-qq", "--disable-plugin-autoload", "--assert=plain"]
                assert pytest.main([*options, "-p", "no:cacheprovider", *selection]) == 0
            if benchmark.name in SETS["gpu-suite"]:  # a call can import more
                assert list(benchmark.measure("cpu", **benchmark.toy))
            print(benchmark.name, "collects")


if __name__ == "__main__":
    main()
