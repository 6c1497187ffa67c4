"""The progress of every long job: a bar on a terminal, and a periodic line in a log."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator
from time import monotonic

from rich import progress
from rich.console import Console

from dem_jax._internal.text import escape_unprintable

_SECONDS_BETWEEN_LINES = 30


def _create_line_reporter(title: str, total: int, done: int) -> Callable[..., None]:
    started = printed = monotonic()
    done_before = done

    def advance_progress(note: str = "", count: int = 1) -> None:
        nonlocal done, printed
        done += count
        now = monotonic()
        if now - printed >= _SECONDS_BETWEEN_LINES and done > done_before:
            printed = now
            left = datetime.timedelta(seconds=round((now - started) * (total - done) / (done - done_before)))
            line = f"{title}: {done:,}/{total:,}, {left} left" + (f", {note}" if note else "")
            print(escape_unprintable(line), file=sys.stderr, flush=True)

    return advance_progress


@contextlib.contextmanager
def show_progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="", count=1)`, which counts finished items and shows the note."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_line_reporter(title, total, done)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as display:
        task = display.add_task(escape_unprintable(title), total=total, completed=done, note="")
        yield lambda note="", count=1: display.update(task, advance=count, note=escape_unprintable(note))
