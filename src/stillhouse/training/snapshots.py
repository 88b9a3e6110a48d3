"""A run's checkpoint as a model. It is written once, to the run's `models/step-N`, and outlasts the checkpoint."""

import json
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from stillhouse.caching.cache import home
from stillhouse.config.loading import load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.engines import Engine
from stillhouse.errors import InputError
from stillhouse.models.loading import located, weights_digest
from stillhouse.run.checkpoint import Checkpoint, read_checkpoint, run_holding
from stillhouse.run.files import replacing, writing
from stillhouse.run.folder import RunFolder
from stillhouse.training.build import RunSpec, indexed, resolve_run, trainable_student
from stillhouse.training.metadata import METADATA_FILE, model_metadata
from stillhouse.training.saving import write_model
from stillhouse.training.trainer import seed_torch

log = logging.getLogger(__name__)

SOURCE = "checkpoint.json"  # the checksums of the checkpoint that a model was made from
OWN_FILES = ("*.safetensors", "*.safetensors.index.json", "README.md", "config.json", "adapter_config.json")
STUDENT = "weight/model."
# Writing a model needs no device.
ALONE = {"engine.name": "ddp", "engine.device": "cpu", "engine.precision": "fp32", "engine.offload": False}
ALONE |= dict.fromkeys(["engine.zero_stage", "engine.deepspeed_config", "engine.ranks", "model.attention"])
UNTAUGHT: dict[str, Any] = {"teacher": None, "teachers": [], "loss": {}}


def model_location(name: str, key: str) -> str:
    """As `located`, but a run's `checkpoints/step-N` is made a model first."""
    path = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111
    if (run := run_holding(path)) is None:
        return located(name, key)
    folder = RunFolder(run)
    target = folder.models / path.name
    if not path.exists() and target.is_dir():  # it has been rotated out
        return str(target)
    checkpoint = read_checkpoint(path, key)
    if _is_of(target, checkpoint):
        return str(target)
    recipe = load_recipe(run / "recipe.yaml")
    if target.exists() or not os.access(run, os.W_OK):  # an adapter may have been trained on the one that is there
        target = home(recipe.cache) / "models" / f"{run.name}-{path.name}-{checkpoint.digest}"
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not _is_of(target, checkpoint):
            log.info(f"Writing {path} as a model, in {target}")
            _write(recipe, folder, checkpoint, target)
    return str(target)


def _is_of(model: Path, checkpoint: Checkpoint) -> bool:
    return (model / SOURCE).is_file() and json.loads((model / SOURCE).read_bytes())["digest"] == checkpoint.digest


def _write(recipe: Recipe, folder: RunFolder, checkpoint: Checkpoint, target: Path) -> None:
    """What follows from the data, such as a chat template, is taken from the run's model.

    The data and the teacher are read only if there is none yet, or if they shape the model, as labels do a head.
    """
    has_model = folder.model.is_dir()
    with ExitStack() as held, torch.random.fork_rng(devices=[]):
        needs_data = not has_model or recipe.model.head not in ("auto", "language")
        if not needs_data:
            recipe = Recipe.model_validate(recipe.model_dump(exclude_unset=True) | UNTAUGHT)
        run = resolve_run(recipe.updated(ALONE), training=True)
        splits = held.enter_context(indexed(run, folder.trained_on())) if needs_data else None
        model = _student_at(checkpoint, run, folder)
        metadata = model_metadata(run.task, splits.train.labelled("task") if splits else ())
        if has_model:
            metadata = json.loads((folder.model / METADATA_FILE).read_bytes())
        metadata["step"] = checkpoint.step
        with replacing(target) as aside:
            notices = splits.notices(training=True) if splits else set()
            write_model(aside, run.task, model, model.state_dict(), metadata, notices)
            if has_model:
                others = shutil.ignore_patterns(*OWN_FILES, METADATA_FILE)
                shutil.copytree(folder.model, aside, ignore=others, dirs_exist_ok=True)
            (aside / SOURCE).write_text(json.dumps({"version": 1, "digest": checkpoint.digest}), encoding="utf-8")


def _student_at(checkpoint: Checkpoint, run: RunSpec, folder: RunFolder) -> Any:
    seed_torch(run.recipe.train.seed)  # random weights that are frozen are in no checkpoint
    model = trainable_student(run.task, Engine)
    weights = dict(model.named_parameters())
    stored = {name.removeprefix(STUDENT) for name in checkpoint.places if name.startswith(STUDENT)}
    if odd := stored ^ {name for name, weight in weights.items() if weight.requires_grad}:
        raise InputError(f"{checkpoint.folder} does not fit {run.task.student.base}: only one trains {min(odd)}.")
    began_with = folder.starting_weights().get("model.name")
    if stored != weights.keys() and began_with not in (None, weights_digest(run.task.student)):
        raise InputError(
            f"{checkpoint.folder} holds only the weights that trained, and the others, in {run.task.student.base}, "
            "have changed since. Put that model back."
        )
    for name in stored:
        weights[name].data = checkpoint.read(STUDENT + name).to(weights[name].dtype)
    return model
