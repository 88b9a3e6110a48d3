"""The recipe keys of the report and of experiment trackers."""

from typing import Self

from pydantic import Field, model_validator

from stillhouse.config.section import Section, Text


class Track(Section):
    samples: int = Field(default=4, ge=0, le=100)
    """Rows of each validation set that the report shows with the models' outputs. With 0 no model is loaded after
    training, so the report also lacks sizes, speeds and the teacher's generated scores."""
    tensorboard: bool = False
    """Write TensorBoard's event files to `tensorboard/` in the run's folder. Needs the extra `[tensorboard]`."""
    wandb: Text | None = None
    """Log to this Weights & Biases project: `project` or `entity/project`. Needs the extra `[wandb]`."""
    wandb_offline: bool = False
    """Keep that log in `wandb/` in the run's folder, for `wandb sync`. `WANDB_MODE=offline` does the same."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.wandb_offline and not self.wandb:
            raise ValueError("wandb_offline needs a project; set track.wandb")
        if self.wandb and (self.wandb.count("/") > 1 or "" in self.wandb.split("/") or set(self.wandb) & set("\\#?%:")):
            raise ValueError("wandb must be `project` or `entity/project`, without any of \\ # ? % :")
        return self
