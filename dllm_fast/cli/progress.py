"""Shows progress on standard error: live on a terminal, and as a line a minute in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from dllm_fast.decoding.ending import MASK
from dllm_fast.formats.tables import printable

_DELAY, _LOG_INTERVAL = 1.0, 60.0  # seconds


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yield a function that takes the share of the work that is done, and a note to show.

    Work that takes less than a second shows nothing.
    """
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)
    first: tuple[float, float] | None = None  # the first time and share; a resumed run's is above 0
    logged = time.monotonic()

    def update(share: float, note: str = "") -> None:
        nonlocal first, logged
        now = time.monotonic()
        first = first or (now, share)
        start, base = first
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
