"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of this package brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed; it comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the dllm-fast checkout'
        ) from error
