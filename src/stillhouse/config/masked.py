"""The `masked` keys, for masked language models."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stillhouse.config.section import Section, Text


class Masked(Section):
    rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of the tokens to predict. Of those, 80% are masked, 10% replaced at random and 10% kept."""
    windows: Literal["tile", "crop", "codons"] = "tile"
    """`tile` splits a sequence over the limit into equal windows; `crop` draws one window anew each epoch.
    `codons` takes, from every mRNA, the windows before and after its start and stop codons."""
    flank: int = Field(default=300, ge=3)
    """The most bases in each of the four windows of `codons`."""
    embeddings: Text | None = None
    """For `predict`: a `.npz` file to write each sequence's embedding to, in place of filling or scoring it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.embeddings and not self.embeddings.endswith(".npz"):
            raise ValueError("embeddings are written in NumPy's format; name a file that ends in .npz")
        return self
