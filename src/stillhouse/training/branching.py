"""Whether a run can start from the checkpoint in `train.branch_from`, with none of it lost or misread."""

from pathlib import Path

from stillhouse.config.loading import flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.engines import Engine
from stillhouse.errors import InputError
from stillhouse.run.checkpoint import read_checkpoint, run_holding, steps_in, unverified
from stillhouse.run.folder import RunFolder

KEY = "train.branch_from"
# With other values the same weights would mean something else.
MEANINGS = ("head.labels", "head.multi_label", "head.mean", "head.std", "head.pooling", "lora.alpha")


def check_branch(recipe: Recipe, folder: RunFolder, steps: int) -> None:
    """Before the models load."""
    if not (path := _checkpoint(recipe, folder)):
        return
    if run_holding(path) is None:
        raise InputError(f"{KEY}: {path} is not a run's checkpoint. Name one as RUN/checkpoints/step-N.")
    if (step := read_checkpoint(path, KEY).step) >= steps:
        raise InputError(f"{KEY} is at step {step}, and this run ends at {steps}. Raise train.epochs or max_steps.")


def check_branch_fits(recipe: Recipe, folder: RunFolder, engine: Engine, digest: str) -> None:
    """After `check_branch`, which has verified the checkpoint. `digest` is that of the weights in `model.name`."""
    if not (path := _checkpoint(recipe, folder)):
        return
    parent = load_recipe(path.parents[1] / "recipe.yaml")
    if RunFolder(path.parents[1]).starting_weights().get("model.name") not in (None, digest):
        raise InputError(f"{KEY}: that run began from other weights. Set model.name={parent.model.name}.")
    remedy = f"Keep that run's settings, or start from its weights alone: model.name={path} in place of {KEY}."
    stored = unverified(path).weight_shapes()
    trained = {name: list(getattr(weight, "ds_shape", weight.shape)) for name, weight in engine.trained.items()}
    if odd := stored.keys() ^ trained.keys():
        raise InputError(f"{KEY}: only one of the two runs trains {min(odd)}. {remedy}")
    for name, shape in stored.items():
        if trained[name] != shape:
            raise InputError(f"{KEY}: {name} had the shape {shape}, and now has {trained[name]}. {remedy}")
    old, new = (flatten(one.model_dump(mode="json")) for one in (parent, recipe))
    for key in MEANINGS:
        if old.get(key) != new.get(key):
            raise InputError(f"{KEY}: {key} was {old.get(key)}, and is now {new.get(key)}. {remedy}")


def _checkpoint(recipe: Recipe, folder: RunFolder) -> Path | None:
    """None once this run has a checkpoint of its own."""
    return Path(recipe.train.branch_from) if recipe.train.branch_from and not steps_in(folder.checkpoints) else None
