"""A user's Python function, named on the command line as FILE.py:NAME."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

METAVAR = "FILE.py:NAME"


def load_function(option: str, text: str) -> tuple[str, Callable[..., Any]]:
    """Run the file as a module, and return the name and the function."""
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"{option} takes {METAVAR}, got {text!r}")
    spec = importlib.util.spec_from_file_location(f"_dllm_fast_user_{Path(file).stem}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"{option} can't load {file}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"{option}: {file} has no function {name!r}")
    return name, function
