"""Notices and progress, all on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stillhouse.credentials import scrubber


class _Stderr:
    """A terminal or a pipe that has closed must not stop a run before its checkpoint."""

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":  # rich would write to that, and not here
            raise AttributeError(name)
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            getattr(sys.stderr, "rich_proxied_file", sys.stderr).write(text)

    def flush(self) -> None:
        with suppress(OSError):
            getattr(sys.stderr, "rich_proxied_file", sys.stderr).flush()


console = Console(file=cast(IO[str], _Stderr()), highlight=False, markup=False, emoji=False, soft_wrap=True)
log = logging.getLogger("stillhouse")

LINE_EVERY = 30  # seconds between progress lines, where there is no terminal to draw a bar on


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        message = scrubber()(record.getMessage())
        console.print(("Warning: " if warns else "") + message, style="yellow" if warns else None)


def show_notices() -> None:
    """Does nothing where the program has set up logging itself."""
    if not log.hasHandlers():
        log.addHandler(_Handler())
        log.setLevel(log.level or logging.INFO)


@contextmanager
def silenced() -> Iterator[None]:
    """No notice or warning is logged meanwhile, by us or by a library."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count done and a remark."""
    name, remark = (TextColumn(field, markup=False) for field in ("{task.fields[label]}", "{task.description}"))
    columns = (name, BarColumn(20), MofNCompleteColumn(), remark)
    drawn = console.is_terminal and log.isEnabledFor(logging.INFO)
    shown = time.monotonic()
    first: tuple[int, float] | None = None  # the pace is taken from the first report on: set-up comes before that
    with Progress(*columns, console=console, transient=True, disable=not drawn, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done, label=label)

        def advance(count: int, remark: str) -> None:
            nonlocal shown, first
            now = time.monotonic()
            first = first or (count, now)
            if count > first[0]:
                remark += f"  {timedelta(seconds=round((now - first[1]) / (count - first[0]) * (total - count)))} left"
            bar.update(task, completed=count, description=remark)
            if not drawn and now - shown >= LINE_EVERY:
                log.info("%s %d/%d  %s", label, count, total, remark.strip())
                shown = now

        yield advance
