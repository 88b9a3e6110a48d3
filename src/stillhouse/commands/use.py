"""`predict`: a model or an adapter at work, with the settings that it was trained under."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from stillhouse.commands.surroundings import command
from stillhouse.config.loading import Overrides, flat_overrides, flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.models.loading import PRESETS, located
from stillhouse.tasks import Task
from stillhouse.training.build import resolve_run
from stillhouse.training.metadata import saved_settings

# The keys that bear on a command that reads a model, or rows for it.
LOADING = ("model.revision", "model.attention", "model.trust_remote_code")
ROWS = ("data.*", "model.head", "head.*", "speech.*", "vision.*", "masked.*")
RUNNING = (*LOADING, "model.adapter*", "model.quantize", "model.config.*", "train.batch_size")
PREDICT = (*RUNNING, *ROWS, "engine.*", "cache.*", "train.micro_batch_*", "train.seed")
SERVED = (
    *("model.url", "server.*", "data.columns.*", "data.task", "data.tasks.*.prompt", "data.max_unusable"),
    *("vision.max_pixels", "vision.max_frames", "vision.fps", "vision.folders", "vision.horizon"),
)
TRAINING = ("data.validation_share", "data.mix_share", "data.curriculum", "speech.spec_augment")


def predict(
    model: str | Path, inputs: str | Sequence[str], overrides: Overrides = (), *, max_new_tokens: int = 256
) -> list[str]:
    """The model's greedy output for each input."""
    inputs = [inputs] if isinstance(inputs, str) else inputs
    return [output for _, output in predictions(model, inputs, overrides, max_new_tokens)]


def predictions(
    model: str | Path, inputs: Sequence[str], overrides: Overrides, max_new_tokens: int
) -> Iterator[tuple[str, str]]:
    if max_new_tokens < 1:
        raise InputError("max_new_tokens must be at least 1.")
    with command("predict"):
        recipe = recipe_for("predict", model, overrides, PREDICT)
        with join_world(recipe) as world, torch.no_grad():
            task = resolve_run(recipe).task
            loaded = task.load_frozen(task.student, DTYPES[task.recipe.engine.precision]).to(world.device)
            yield from task.predict(loaded, list(map(str, inputs)), max_new_tokens)


def recipe_for(
    command: str, model: str | Path, overrides: Overrides, read: Sequence[str], served: Sequence[str] = ()
) -> Recipe:
    """The model's saved settings, and the overrides. One that the command does not `read` is refused.

    A command that takes `model.url` names the keys that it then reads in `served`.
    """
    if flat_overrides(overrides).get("model.url"):
        if not served:
            raise InputError(f"model.url: {command} needs the model's weights. Name a local model, and remove the key.")
        name, kept, read = str(model), {}, served
    elif str(model) in PRESETS and not Path(model).is_dir():
        raise InputError(f"MODEL: the preset {model} has no weights. Train it, and name that run's folder.")
    else:
        name = located(f"./{model}" if str(model) in PRESETS else str(model), "MODEL")
        revision = load_recipe({"model.name": name}, overrides).model.revision
        kept = saved_settings(name, [key for kind in Task.known for key in kind.kept_keys], revision)
    given = flatten(load_recipe({"model.name": name}, overrides).model_dump(exclude_unset=True))
    for key in (key for key, value in given.items() if value is not None and (key, value) != ("model.name", name)):
        if key.endswith((".train", ".validation", ".mix")) or key.startswith("data.validation."):
            raise InputError(f"{key} does not apply to {command}. Name the data as an argument, or with --data.")
        if key.endswith(".max_new_tokens") and command in ("predict", "label"):
            raise InputError(f"{key} does not apply to {command}. Use --max-new-tokens.")
        if key in TRAINING or not any(fnmatchcase(key, pattern) for pattern in read):
            raise InputError(f"{key} does not apply to {command}. Remove it, or see `stillhouse {command} --help`.")
    return load_recipe(kept | {"model.name": name}, overrides)
