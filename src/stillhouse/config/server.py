"""The `server` keys, for models behind `model.url` or `teacher.url`."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from stillhouse.config.section import Section, Text


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or " " in url:
        raise ValueError("give the server's base address, such as http://localhost:8080/v1")
    return url.rstrip("/").removesuffix("/chat/completions")


Url = Annotated[str, AfterValidator(checked_url)]


class Server(Section):
    key_variable: Text = Field(default="OPENAI_API_KEY", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The name of the environment variable that holds the server's key."""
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
