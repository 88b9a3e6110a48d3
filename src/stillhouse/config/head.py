"""The `head` keys, for classifiers, regressors, taggers, embedding models and base-pair models."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stillhouse.config.section import Section, Text


def _as_names(value: Any) -> Any:
    """YAML reads `0` and `true` as a number and a switch, and they are names here."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list):
        return names
    return [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in names]


class Head(Section):
    labels: Annotated[list[str], BeforeValidator(_as_names)] | None = None
    """The classes or tags, in order. A label that is a number counts into this list, and a class may be a column of
    0 and 1. Default: the model's own if they cover the rows, else those of the training rows."""
    multi_label: bool | None = None
    """A row may have any number of classes. Default: true if the labels are lists."""
    separator: Text | None = None
    """What divides several labels in one cell, such as `;`."""
    pooling: Literal["mean", "first", "last"] | None = None
    """Which tokens' states stand for a text. Default: as the model was trained. An embedding model that is new to it
    takes the mean, or the last token if it is causal."""
    init: Literal["regression", "random"] = "regression"
    """How a new head starts. `regression` fits it to the frozen model's features before the first step."""
    mean: float | None = None
    """A regressor's targets are standardised with this mean. Default: that of the training rows."""
    std: float | None = Field(default=None, gt=0)
    """And with this standard deviation. The saved model answers in the labels' own units."""
    viterbi: bool | None = None
    """A tagger gives the likeliest tags that spell whole entities, and not each word's likeliest tag. Default: true if
    the training rows' entities begin with `B-`."""
    threshold: float = Field(default=0.25, gt=0, lt=1)
    """A base-pair model gives only pairs of a higher probability. Raise it for precision, lower it for recall."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels is not None and (len({*self.labels}) < max(2, len(self.labels)) or "" in self.labels):
            raise ValueError("labels needs two or more names, each given once")
        if self.separator and self.multi_label is False:
            raise ValueError("separator divides several labels; remove it, or multi_label=false")
        return self
