"""Many requests at once, within a token budget. Whatever stops the job, the answers under way are handed over first."""

import logging
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from stillhouse.errors import InputError, Interrupted, StillhouseError
from stillhouse.run.signals import stop_requests
from stillhouse.served.client import RESUME, Client, Failure
from stillhouse.served.completion import Completion, Usage

log = logging.getLogger(__name__)

MOST_FAILURES_IN_A_ROW = 16

Outcome = Completion | Failure


class Pool:
    def __init__(self, client: Client) -> None:
        self.client, self.settings = client, client.settings
        self.usage = Usage()
        self.answers = 0
        self.failed_before: set[str] = set()  # the names of requests that an earlier run got no answer to
        self._failures_in_a_row = 0

    @property
    def tokens(self) -> int:
        return self.usage.prompt_tokens + self.usage.completion_tokens

    def count(self, usage: Usage) -> None:
        """Also for the answers of earlier runs, since the budget is the whole job's."""
        self.answers += 1
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens

    def run(self, requests: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, Outcome]]:
        """Each request's name with its outcome, as they arrive."""
        waiting, running = iter(requests), 0
        arrived: queue.Queue[tuple[str, Outcome | Exception]] = queue.Queue()
        stop = threading.Event()
        fatal: Exception | None = None

        def send(name: str, request: dict[str, Any]) -> None:
            try:
                arrived.put((name, self.client.complete(request, stop)))
            except Exception as error:  # noqa: BLE001  (the main thread raises it)
                arrived.put((name, error))

        with stop_requests() as asked:
            try:
                upcoming = next(waiting, None)
                while running or (upcoming and not fatal):
                    if asked.signal and not fatal:
                        log.info(f"Stopping once the {running} requests under way have ended.")
                        fatal = Interrupted(f"Stopped. {RESUME}", asked.signal)
                    if fatal:
                        stop.set()
                    elif upcoming and self._has_room(running):
                        # A daemon, so that a hung request cannot keep the process alive after a second Ctrl-C.
                        threading.Thread(target=send, args=upcoming, daemon=True).start()
                        upcoming, running = next(waiting, None), running + 1
                        continue
                    elif not running:
                        raise StillhouseError(
                            f"The job has used {self.tokens:,} tokens, and server.token_budget is "
                            f"{self.settings.token_budget:,}. The answers so far are saved: raise it to go on."
                        )
                    try:
                        name, outcome = arrived.get(timeout=0.2)
                    except queue.Empty:
                        continue
                    running -= 1
                    if isinstance(outcome, Exception):
                        fatal = fatal or outcome
                    else:
                        fault = self._note(name, outcome)
                        fatal = fatal or fault
                        yield name, outcome
            finally:
                stop.set()
        if fatal:
            raise fatal

    def _has_room(self, running: int) -> bool:
        """Requests under way count at the mean cost so far, so the budget is passed by about one answer."""
        budget = self.settings.token_budget
        if running >= self.settings.concurrency:
            return False
        if budget is None:
            return True
        return self.tokens + running * self.tokens / self.answers < budget if self.answers else not running

    def _note(self, name: str, outcome: Outcome) -> Exception | None:
        """Returns the error that should stop the job, if any."""
        url = self.client.url
        if isinstance(outcome, Completion):
            self._failures_in_a_row = 0
            self.count(outcome.usage or Usage())
            if self.settings.token_budget and outcome.usage is None:
                return InputError(f"server.token_budget: {url} does not say how many tokens it used. Remove the key.")
            return None
        if outcome.refused and self.answers:  # the settings are sound, so the fault is the row's
            return None
        if name in self.failed_before and not outcome.refused:  # or a few bad rows would stop every resumed run
            return None
        self._failures_in_a_row += 1
        if self._failures_in_a_row < MOST_FAILURES_IN_A_ROW:
            return None
        return self.error_for(outcome)

    def error_for(self, failure: Failure) -> StillhouseError:
        """For a job that gets no answers."""
        client = self.client
        if self.answers:
            return StillhouseError(f"Requests to {client.url} keep failing ({failure.reason}). {RESUME}")
        return InputError(
            f"{client.key}: {client.url} answered no request ({failure.reason}). Check the address, the model's name, "
            "and that the server takes these options."
        )
