"""The `server` keys, for models behind `model.url` or `teacher.url`."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from stillhouse.config.section import Section, Text


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or " " in url:
        raise ValueError("give the server's base address, such as http://localhost:8080/v1")
    return _base(url)


def _base(url: str) -> str:
    return url.rstrip("/").removesuffix("/chat/completions")


Url = Annotated[str, AfterValidator(checked_url)]
Variable = Annotated[Text, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Server(Section):
    key_variable: Variable | None = "OPENAI_API_KEY"
    """The name of the environment variable that holds the server's key."""
    judge_key_variable: Variable | None = None
    """The same for `--judge-url`. At another address than a served teacher or model, the judge gets no key but this."""
    student_key_variable: Variable | None = None
    """The same for `model.url` in `eval`, where `teacher.url` is another address."""
    concurrency: int = Field(default=8, ge=1, le=512)
    """The most requests in progress at once."""
    requests_per_minute: float | None = Field(default=None, gt=0)
    """Spaces requests out to this rate. A server's own `Retry-After` is always obeyed."""
    timeout: float = Field(default=300.0, gt=0)
    """The seconds to wait for one answer."""
    retries: int = Field(default=5, ge=0)
    """How often a request is sent again after a server error, a timeout or an unreadable reply."""
    token_budget: int | None = Field(default=None, ge=1)
    """Stop once the job has used this many tokens, prompts included."""
    options: dict[str, Any] = {}
    """More fields for every request, such as `reasoning_effort`."""


def server_keys_for(role: str, url: str | None, keys: dict[str, Any], given_for: str | None) -> dict[str, Any]:
    """The `server` keys for the judge or the student at `url`. An API key and options go only where they were meant."""
    if given_for and _base(str(url)) != _base(str(given_for)):
        keys = {key: value for key, value in keys.items() if not key.startswith("server.options")}
        keys["server.key_variable"] = None
    own = keys.get(f"server.{role}_key_variable")
    return keys | ({"server.key_variable": own} if own else {})
