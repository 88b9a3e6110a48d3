"""Turns Ctrl-C, a closed terminal or a scheduler's signal into a request, which the loop grants between updates."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once. A second SIGTERM does not: launchers and schedulers each send their own."""
    request = StopRequest()

    def note(number: int, _: Any) -> None:
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number

    # These only where they would kill the process: `nohup` ignores SIGHUP, and a program may have its own use for one.
    notices = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]
    numbers = [signal.SIGINT, signal.SIGTERM, *(one for one in notices if signal.getsignal(one) == signal.SIG_DFL)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
