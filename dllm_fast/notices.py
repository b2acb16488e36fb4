"""What standard error shows while a model loads: our own wait, and not torchao's remarks."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_PATIENCE = 1.0  # seconds


def _say(work: str) -> None:
    print(f"{work}...", file=sys.stderr, flush=True)


@contextmanager
def _if_slow(speak: Callable[[], None]) -> Iterator[None]:
    """Only to a person, at a terminal or in a notebook."""
    timer, stream = threading.Timer(_PATIENCE, speak), sys.stderr
    if stream and (stream.isatty() or type(stream).__module__.startswith("ipykernel")):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def announce(work: str) -> AbstractContextManager[None]:
    """Name `work` if it takes a while."""
    return _if_slow(lambda: _say(work))


def announce_imports() -> AbstractContextManager[None]:
    """Around code that may start by importing torch. It speaks once in a process."""

    def speak() -> None:
        if "torch" in sys.modules:
            _say_once("Importing PyTorch and transformers")

    return _if_slow(speak)


_say_once = functools.cache(_say)


@contextmanager
def hush_torchao() -> Iterator[None]:
    """transformers imports torchao if it can, which then remarks on kernels that we don't use."""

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
