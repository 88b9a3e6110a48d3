"""The recipe keys of causal language models."""

from pydantic import Field

from stillhouse.config.section import Section


class TextSection(Section):
    generate: bool = False
    """Also generate each validation row's last reply, and score it. It is slow. In `eval` the default is true."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The most tokens in a reply that is generated to be scored."""
