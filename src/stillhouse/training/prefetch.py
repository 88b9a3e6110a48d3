"""Reads and collates the next update in another thread, while the device works on this one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")


class Prefetcher:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "stillhouse-prefetch")
        self._pending: tuple[Any, Future[Any]] | None = None

    def __call__(self, make: Callable[[Any], T], wanted: Any, following: Any | None) -> T:
        """`make` must be a pure function, so that it does not matter when it runs, or whether in vain.

        An error surfaces when its result is wanted, as it would have without the thread.
        """
        self.pause()
        pending, self._pending = self._pending, None
        made = pending[1].result() if pending and pending[0] == wanted else make(wanted)
        if following is not None:
            self._pending = following, self._thread.submit(make, following)
        return made

    def forget(self) -> None:
        """After a change to how batches are made."""
        self.pause()
        self._pending = None

    def pause(self) -> None:
        """Before the caller itself uses a tokenizer or a processor, which are not safe in two threads."""
        if self._pending:
            wait([self._pending[1]])
