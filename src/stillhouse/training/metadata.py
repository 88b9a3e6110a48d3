"""`stillhouse.json`, beside a saved model: the settings that `eval`, `predict` and a later stage take over from it."""

import json
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stillhouse.config.loading import flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError
from stillhouse.models.files import optional_file
from stillhouse.models.hub import pinned
from stillhouse.models.loading import ModelSource, explained
from stillhouse.tasks import Task

METADATA_FILE, METADATA_VERSION = "stillhouse.json", 1
COLUMNS = "data.columns.*"  # saved for `predict`, which uses those that a file has
BUDGET = ("vision.max_pixels", "vision.tiling", "vision.max_frames", "vision.fps")


def saved_settings(name: str, patterns: Iterable[str], revision: str | None = None) -> dict[str, Any]:
    """Only the keys that match: a downloaded model's metadata must not be able to set such as trust_remote_code."""
    return {} if Path(name).is_file() else _matching(_metadata(name, revision)["settings"], patterns)


def how_shrunk(source: ModelSource) -> dict[str, Any]:
    """What `shrink` recorded of this model or of one that it was trained from. With a `step`, it has been trained."""
    if source.random or Path(source.base).is_file():
        return {}
    metadata = _metadata(source.adapter or source.base)
    shrunk = metadata.get("shrunk", {})
    return shrunk | {"step": metadata["step"]} if shrunk and "step" in metadata else shrunk


def _metadata(name: str, revision: str | None = None) -> dict[str, Any]:
    with explained("model.name", name):
        file = optional_file(pinned(name, revision), METADATA_FILE)
        metadata: dict[str, Any] = json.loads(file.read_bytes()) if file else {"version": 0, "settings": {}}
    if metadata["version"] > METADATA_VERSION:
        raise InputError(f"{name} was saved by a later stillhouse. Upgrade to use it.")
    return metadata


def inherited_budget(recipe: Recipe, source: ModelSource) -> dict[str, Any]:
    """A run that goes on from one of ours shows it images in the same way, where its recipe does not say otherwise."""
    earlier = load_recipe({"model.name": str(source.base)} | _earlier(source, BUDGET)).vision
    names = earlier.model_fields_set - recipe.vision.model_fields_set
    return {f"vision.{name}": getattr(earlier, name) for name in names}


def model_metadata(task: Task, trained: Collection[str]) -> dict[str, Any]:
    """What a run saves beside its model, but for the step."""
    settings = _settings_to_save(task.recipe, task.student, task.kept_keys + task.noted_keys, trained)
    shrunk = how_shrunk(task.student)
    return {"version": METADATA_VERSION, "settings": settings} | ({"shrunk": shrunk} if shrunk else {})


def _settings_to_save(
    recipe: Recipe, source: ModelSource, patterns: tuple[str, ...], trained: Collection[str]
) -> dict[str, Any]:
    """With the tasks of earlier stages, so that `eval` can tell whether they were forgotten.

    `trained` are the tasks of the training rows. A model that knows one prompted task alone gets it as `data.task`.
    """
    tasks = _earlier(source, [pattern for pattern in patterns if pattern.startswith("data.tasks.")])
    settings = tasks | _matching(flatten(recipe.model_dump(mode="json")), (*patterns, COLUMNS))
    settings.pop("data.task", None)
    prompted = {
        key.split(".")[2] for key, prompt in settings.items() if fnmatchcase(key, "data.tasks.*.prompt") and prompt
    }
    if len(prompted) == 1 and prompted == {*trained} - {"mix"}:
        settings["data.task"] = min(prompted)
    return settings


def _earlier(source: ModelSource, patterns: Iterable[str]) -> dict[str, Any]:
    name = source.adapter or (source.base if Path(source.base).is_dir() and not source.random else None)
    return saved_settings(name, patterns) if name else {}


def _matching(settings: dict[str, Any], patterns: Iterable[str]) -> dict[str, Any]:
    return {key: settings[key] for pattern in patterns for key in settings if fnmatchcase(key, pattern)}


def saved_step(model: Path) -> int | None:
    """The step at which a run saved the model in this folder."""
    try:
        return json.loads((model / METADATA_FILE).read_bytes())["step"]
    except (OSError, ValueError, KeyError):
        return None
