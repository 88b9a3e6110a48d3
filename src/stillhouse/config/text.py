"""The recipe keys of causal language models."""

from typing import Literal

from pydantic import Field

from stillhouse.config.section import Section, Text


class TextSection(Section):
    generate: bool = False
    """Also generate and score each validation row's last reply and its tool calls. Slow. In `eval`: true."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The most tokens in a reply that is generated to be scored."""
    score: Literal["auto", "class", "json", "number", "text"] = "auto"
    """How generated replies are scored. `auto` follows from the references."""
    json_schema: Text | None = None
    """A JSON Schema file. The share of replies that fit it is `fits_schema`."""
