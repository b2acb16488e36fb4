"""Collect each stage of the GPU suite, with every package blocked that it doesn't name.

`python -m tests.bare_machine`. A package can't be unloaded, so they are let in as stages need them.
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

    from benchmarks.gpu_suite import DEFAULT, STAGES, toy

    for admitted in (None, "transformers", "msgspec", "torchao", "diffusers"):
        sys.modules.pop(admitted, None)
        for stage in [x for x in STAGES if all(sys.modules.get(n, 1) for n in x.needs)]:
            STAGES.remove(stage)
            pkgutil.resolve_name(stage.figures.keywords["function"])
            if selection := stage.figures.keywords.get("selection"):
                options = ["--collect-only", "-qq", "--disable-plugin-autoload", "--assert=plain"]
                assert pytest.main([*options, "-p", "no:cacheprovider", *selection]) == 0
            if stage in DEFAULT:  # a call can import more
                assert list(toy(stage).figures("cpu"))
            print(stage.name, "collects")


if __name__ == "__main__":
    main()
