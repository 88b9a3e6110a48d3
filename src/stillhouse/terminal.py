"""Notices and progress, all on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
log = logging.getLogger("stillhouse")

LINE_EVERY = 30  # seconds between progress lines, where there is no terminal to draw a bar on


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        console.print(("Warning: " if warns else "") + record.getMessage(), style="yellow" if warns else None)


def show_notices() -> None:
    """Does nothing where the program has set up logging itself."""
    if not log.hasHandlers():
        log.addHandler(_Handler())
        log.setLevel(log.level or logging.INFO)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count done and a remark."""
    columns = (TextColumn(label), BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"))
    drawn = console.is_terminal and log.isEnabledFor(logging.INFO)
    began = shown = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not drawn, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(count: int, remark: str) -> None:
            nonlocal shown
            now = time.monotonic()
            left = timedelta(seconds=round((now - began) / max(1, count - done) * (total - count)))
            bar.update(task, completed=count, description=f"{remark}  {left} left")
            if not drawn and now - shown >= LINE_EVERY:
                log.info("%s %d/%d  %s  %s left", label, count, total, remark, left)
                shown = now

        yield advance
