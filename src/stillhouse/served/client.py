"""One request to a server: pacing, retries, and what each failure means for the job."""

import logging
import os
import random
import threading
import time
from dataclasses import dataclass
from typing import Any

import openai
from pydantic import ValidationError

from stillhouse.config.server import Server
from stillhouse.credentials import HIDDEN, scrubber
from stillhouse.errors import InputError, StillhouseError, causes, first_line
from stillhouse.served.completion import Completion

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5.0
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # seconds, doubling from one try to the next
LONGEST_RETRY_AFTER = 600.0
MOST_THROTTLES = 50  # for one request; they do not count as retries, since the server is well
NO_KEY = "none"  # the client insists on a key, and local servers ignore it
VARIABLES = ("judge_key_variable", "student_key_variable", "key_variable")
RESUME = "The answers so far are saved: run the same command again."


@dataclass
class Failure:
    """A request without an answer. It is not stored, so the next run asks again."""

    reason: str
    refused: bool = False  # the server found fault with the request itself


class Client:
    """Safe to share between threads. `key` is the recipe key or flag that gave the address, for messages."""

    def __init__(self, url: str, model: str, settings: Server, key: str) -> None:
        self.url, self.model, self.settings, self.key = url, model, settings, key
        variable = settings.key_variable
        self._secret = os.environ.get(variable, "").strip() if variable else ""
        if variable and not self._secret and "key_variable" in settings.model_fields_set:
            setting = next(name for name in VARIABLES if getattr(settings, name) == variable)
            raise InputError(f"server.{setting}: no such environment variable is set. Give its name, not the key.")
        if not (self._secret.isascii() and self._secret.isprintable()):
            raise InputError(f"{settings.key_variable} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._secret or NO_KEY,
            timeout=openai.Timeout(settings.timeout, connect=CONNECT_SECONDS),
            max_retries=0,  # the client's own would pause one thread only, and pass an unreadable reply
        )
        self._lock = threading.Lock()
        self._next_start = 0.0
        self._reached = False
        self._unsupported: set[str] = set()

    def close(self) -> None:
        self._client.close()

    def complete(self, request: dict[str, Any], stop: threading.Event) -> Completion | Failure:
        """Raises an error where no other request could succeed either."""
        failures = throttles = 0
        while self._wait_for_turn(stop):
            body = self._body(request)
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=body.pop("messages"), extra_body=body
                )
                self._reached = True
                return Completion.model_validate_json(response.content)
            except ValidationError:
                reason = f"the reply is not a chat completion: {self._quoted(response.text)}"
            except openai.APIConnectionError as error:
                reason = self._connection_fault(error, last=failures == self.settings.retries)
            except openai.APIStatusError as error:
                self._reached = True
                reason = f"HTTP {error.status_code}: {self._quoted(_message(error))}"
                self._raise_if_fatal(error, reason)
                if error.status_code == 429 and throttles < MOST_THROTTLES:
                    self._pause_all(_retry_after(error) or _backoff(throttles))
                    throttles += 1
                    continue
                if error.status_code < 500 and error.status_code not in (408, 409):
                    if self._adapts(error, body):
                        continue
                    return Failure(reason, refused=True)
                self._pause_all(_retry_after(error))
            if failures == self.settings.retries:
                return Failure(reason)
            stop.wait(_backoff(failures))
            failures += 1
        return Failure("the job was stopped")

    def _body(self, request: dict[str, Any]) -> dict[str, Any]:
        body = request | self.settings.options
        if "max_tokens" in self._unsupported:
            body["max_completion_tokens"] = body["max_tokens"]
        if "logprobs" in self._unsupported:
            body.pop("top_logprobs", None)
        return {name: value for name, value in body.items() if name not in self._unsupported and value is not None}

    def _adapts(self, error: openai.APIStatusError, body: dict[str, Any]) -> bool:
        """OpenAI's reasoning models refuse these three. Ollama knows only `max_tokens`, so that is tried first."""
        name = error.param or ""
        if name not in ("max_tokens", "temperature", "logprobs") or name not in body:
            return False
        if not (error.code or "").startswith("unsupported"):
            return False
        with self._lock:
            if name != "max_tokens" and name not in self._unsupported:
                log.warning(f"{self.model} does not take `{name}`, so it is asked without.")
            self._unsupported.add(name)
        return True

    def _wait_for_turn(self, stop: threading.Event) -> bool:
        rate = self.settings.requests_per_minute
        while not stop.is_set():
            with self._lock:
                now = time.monotonic()
                wait = self._next_start - now
                if wait <= 0:
                    self._next_start = now + (60 / rate if rate else 0)
                    return True
            stop.wait(wait)
        return False

    def _pause_all(self, seconds: float) -> None:
        if seconds > LONGEST_RETRY_AFTER:
            raise StillhouseError(f"{self.url} asks for a pause of {seconds / 60:,.0f} minutes. {RESUME}")
        with self._lock:
            self._next_start = max(self._next_start, time.monotonic() + seconds)

    def _connection_fault(self, error: openai.APIConnectionError, last: bool) -> str:
        cause = self._quoted(first_line(error.__cause__ or error))
        if not any(type(one).__name__ in ("ConnectError", "ConnectTimeout") for one in causes(error)):
            if isinstance(error, openai.APITimeoutError):
                return f"no answer came within server.timeout={self.settings.timeout:g} seconds"
            return f"the connection broke: {cause}"
        if not self._reached:
            raise InputError(
                f"{self.key}: cannot connect to {self.url} ({cause}). Start the server, or check the address, its "
                "port, and whether it is http or https."
            ) from None
        if last:
            raise StillhouseError(f"{self.url} has gone away ({cause}). {RESUME}") from None
        return cause

    def _raise_if_fatal(self, error: openai.APIStatusError, reason: str) -> None:
        variable = self.settings.key_variable
        setting = "server.judge_key_variable" if self.key == "--judge-url" else "server.key_variable"
        if error.status_code in (401, 403) and variable is None:
            setting = "server.student_key_variable" if self.key == "model.url" else setting
            raise InputError(
                f"{self.key}: {self.url} needs a key ({reason}), and is not sent another server's. Name the variable "
                f"that holds its own with {setting}."
            ) from None
        if error.status_code in (401, 403):
            fault = f"refuses the key in {variable}" if self._secret else f"needs a key, and {variable} is not set"
            raise InputError(
                f"{self.key}: {self.url} {fault} ({reason}). Set {variable} to a key for this server and model, or "
                f"name another variable with {setting}."
            ) from None
        if error.status_code in (404, 405):
            raise InputError(
                f"{self.key}: {self.url} has no chat completions for '{self.model}' ({reason}). Check the model's "
                "name, and the address: most end in /v1."
            ) from None
        if error.status_code == 402 or error.code == "insufficient_quota":
            raise StillhouseError(f"The account at {self.url} has no credit left ({reason}). {RESUME}") from None

    def _quoted(self, text: str) -> str:
        """A server may repeat the key in its errors."""
        text = scrubber()(text.replace(self._secret, HIDDEN) if self._secret else text)
        return "".join(filter(str.isprintable, " ".join(text.split())))[:300]


def _message(error: openai.APIStatusError) -> str:
    return str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body or "")


def _retry_after(error: openai.APIStatusError) -> float:
    """In seconds, or 0 where the server gives no number."""
    try:
        return max(0.0, float(error.response.headers.get("retry-after", 0)))
    except ValueError:
        return 0.0


def _backoff(tries: int) -> float:
    return min(LONGEST_WAIT, FIRST_WAIT * 2 ** min(tries, 16)) * random.uniform(0.75, 1)
