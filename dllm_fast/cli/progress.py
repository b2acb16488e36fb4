"""Shows progress on standard error: live on a terminal, and as a line a minute in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from dllm_fast.decoding.ending import MASK
from dllm_fast.formats.tables import printable

_DELAY, _FIRST_LOG, _LOG_INTERVAL = 1.0, 10.0, 60.0  # seconds


@contextmanager
def progress_bar(label: str, live: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function that takes the share of the work that is done, and a note to show.

    The share is None where the amount of work is unknown. Work that takes less than a second shows
    nothing. A command that prints as it goes can't have a `live` bar, so it gets a log's lines.
    """
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=None)
    first: tuple[float, float] | None = None  # the first time and share; a resumed run's is above 0
    next_log = time.monotonic() + _FIRST_LOG

    def update(share: float | None, note: str = "") -> None:
        nonlocal first, next_log
        now = time.monotonic()
        first = first or (now, share or 0.0)
        start, base = first
        if now - start < _DELAY or (share is not None and share <= base):
            return
        text = f"{label}{note}"
        if share is not None:
            left = timedelta(seconds=round((now - start) * (1 - share) / (share - base)))
            text = f"{label} {share:.0%}{note}, {left} left"
        if live and console.is_terminal:
            bar.update(task, total=None if share is None else 1, completed=share, description=text)
            bar.start()
        elif now >= next_log:
            print(text, file=sys.stderr, flush=True)
            next_log = now + _LOG_INTERVAL

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def live_answer(
    label: str, routed: bool = True
) -> Iterator[tuple[Callable[..., None], Callable[..., None] | None]]:
    """Yield `route`'s callbacks `progress` and `on_pass`. On a terminal, the answer fills in."""
    console = Console(stderr=True)
    if not console.is_terminal:
        with progress_bar(label) as update:
            yield update, None
        return
    share = 0.0

    def progress(done: float) -> None:
        nonlocal share
        share = done

    def on_pass(position: int, text: str) -> None:
        leader = f", position {position} leads" if routed else ""
        status = Text(f"{label} {share:.0%}{leader}", style="dim")
        shown = text if console.encoding.startswith("utf") else text.replace(MASK, "_")
        live.update(Group(Text(printable(shown, keep="\n\t")), status))

    with Live(
        console=console, transient=True, refresh_per_second=15, redirect_stdout=False
    ) as live:
        yield progress, on_pass
