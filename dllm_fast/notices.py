"""Tells the user on standard error what a slow step is doing, and silences torchao's logs."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_PATIENCE = 1.0  # seconds of work before a notice is printed


def _say(work: str) -> None:
    print(f"{work}...", file=sys.stderr, flush=True)


@contextmanager
def _if_slow(speak: Callable[[], None]) -> Iterator[None]:
    """Call `speak` if the block is slow and standard error is a terminal or a notebook."""
    timer = threading.Timer(_PATIENCE, speak)
    stream = sys.stderr
    if stream and (stream.isatty() or type(stream).__module__.startswith("ipykernel")):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def announce(work: str) -> AbstractContextManager[None]:
    """Return a context manager that prints `work` if its block takes a while."""
    return _if_slow(lambda: _say(work))


def announce_imports() -> AbstractContextManager[None]:
    """Return a context manager that says so if its block is slow to import torch.

    The notice is printed at most once in a process.
    """

    def speak() -> None:
        if "torch" in sys.modules:
            _say_once("Importing PyTorch and transformers")

    return _if_slow(speak)


_say_once = functools.cache(_say)


@contextmanager
def hush_torchao() -> Iterator[None]:
    """Hide torchao's log messages, other than errors, within the block.

    transformers imports torchao if it is installed, and torchao then logs remarks on kernels that
    we don't use.
    """

    def serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    loggers = [logging.getLogger(name) for name in ("torchao", "torch.utils._pytree")]
    for logger in loggers:
        logger.addFilter(serious)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(serious)
