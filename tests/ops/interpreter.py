"""Triton's interpreter, less two habits that take most of its time and check nothing."""

import dataclasses
import functools
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def hasten():
    """For the rest of the process, which then can't compile a kernel."""
    # It patches the language anew at each launch and at each call of a helper. Once is enough.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    unchanged = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: unchanged
    # It repeats all 32-bit arithmetic in 64 bits, for assertions that it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
