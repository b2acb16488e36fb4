"""Imports code on demand: an optional dependency, or a user's own function."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

FUNCTION = "FILE.py:NAME"


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of this package brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed; it comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the dllm-fast checkout'
        ) from error


def load_function(option: str, text: str) -> tuple[str, Callable[..., Any]]:
    """Run the file in `text`, which is FILE.py:NAME, and return NAME and that function.

    `option` is the setting that errors name.
    """
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"{option} takes {FUNCTION}, got {text!r}")
    spec = importlib.util.spec_from_file_location(f"_dllm_fast_user_{Path(file).stem}", file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"{option} can't load {file}: {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{option}: {file} has no function {name!r}")
    return name, function


def load_if_function(option: str, value: Any) -> Any:
    """Return the function that `value` names as FILE.py:NAME, or else `value` unchanged."""
    return load_function(option, value)[1] if isinstance(value, str) and ".py" in value else value
