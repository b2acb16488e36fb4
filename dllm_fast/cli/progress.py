"""Progress on standard error: a bar on a terminal, and a line a minute in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_DELAY, _LOG_INTERVAL = 1.0, 60.0  # seconds


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yields `update(share done, note)`. Short work shows nothing."""
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)
    first: tuple[float, float] | None = None  # time and share: a resumed run starts part done
    logged = time.monotonic()

    def update(share: float, note: str = "") -> None:
        nonlocal first, logged
        now = time.monotonic()
        start, base = first = first or (now, share)
        if now - start < _DELAY or share <= base:
            return
        left = round((now - start) * (1 - share) / (share - base))
        text = f"{label} {share:.0%}{note}, {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        if console.is_terminal:
            bar.update(task, completed=share, description=text)
            bar.start()
        elif now - logged >= _LOG_INTERVAL:
            print(text, file=sys.stderr, flush=True)
            logged = now

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
