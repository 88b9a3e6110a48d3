"""`shrink`: a student made from its teacher's most important layers and neurons."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.commands.surroundings import command
from stillhouse.commands.use import LOADING, ROWS, recipe_for
from stillhouse.config.loading import Overrides
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.models.head import HeadHook
from stillhouse.models.loading import load_model
from stillhouse.models.mapped import stored_dtype
from stillhouse.pruning.examples import WRITERS, drawn, written
from stillhouse.pruning.importance import choose
from stillhouse.pruning.stack import Shape, Stack
from stillhouse.pruning.trial import Trial, divergence, predictions
from stillhouse.run.files import check_vacant, new_folder, replacing
from stillhouse.tasks import Task
from stillhouse.training.build import resolve_run
from stillhouse.training.metadata import METADATA_FILE, METADATA_VERSION, saved_settings

log = logging.getLogger(__name__)

READ = (*LOADING, *ROWS, "cache.*", "train.seed", "engine.device", "engine.precision")


def shrink(
    model: str | Path,
    overrides: Overrides = (),
    *,
    output: str | Path,
    layers: int | None = None,
    ffn_width: int | None = None,
    encoder: bool = False,
    data: str | Path | None = None,
    examples: int = 16,
) -> dict[str, Any]:
    """Saves a smaller model in `output`, and returns what stayed, both sizes and, where measured, the `forward_kl`.

    Of Whisper, the decoder is shrunk unless `encoder` is set; of a vision-language model, the language part.
    """
    if layers is None and ffn_width is None:
        raise InputError("Say how small the student should be, with --layers, --ffn-width or both.")
    if examples < 1:
        raise InputError("--examples must be at least 1.")
    with command("shrink"), new_folder(output) as folder, torch.no_grad():
        recipe = recipe_for("shrink", model, overrides, READ)
        recipe = recipe.updated({"data.train": str(data) if data else None})
        with join_world(recipe) as world:
            if world.size > 1:
                raise InputError("shrink runs in one process. Start it without a launcher.")
            task = resolve_run(recipe).task
            source = task.student
            if encoder and not source.config.is_encoder_decoder:
                raise InputError(f"--encoder chooses between Whisper's two parts, and {model} has one. Remove it.")
            shape = Shape(source.config, ("encoder" if encoder else "decoder") if task.name == "speech" else None)
            shape.check(layers, ffn_width)
            batches = drawn(recipe, examples) if data else []

            # The student's weights are the teacher's bit for bit, whatever precision measures them.
            precision = DTYPES[task.recipe.engine.precision]
            stored = torch.float32 if source.adapter else stored_dtype(source.base)
            dtype = stored if stored == precision else torch.float32
            teacher = task.load_frozen(source, dtype)
            teacher = (teacher.merge_and_unload() if source.adapter else teacher).to(world.device)
            stack, before = Stack(teacher, shape), teacher.num_parameters()
            with torch.autocast(world.device.type, precision, enabled=precision != torch.float32):
                if not data and task.name in WRITERS:
                    log.info("Without --data, importance is measured on text that the model writes itself.")
                    batches = written(task, teacher, examples)
                elif not data:
                    log.warning("Without --data nothing is measured: layers are evenly spaced, neurons go by weight.")
                trial = Trial(stack, [batch.to(world.device) for batch in batches]) if batches else None
                cut = choose(stack, trial, layers or shape.depth, None if ffn_width == shape.width else ffn_width)
                expected = trial.outcome(cut) if trial else []
                student = stack.student(cut)
                found = {"layers": cut.layers, "ffn_width": ffn_width or shape.width}
                found |= {"parameters": student.num_parameters(), "teacher_parameters": before}
                if trial:
                    found["forward_kl"] = torch.cat(list(map(divergence, trial.reference, expected))).mean().item()
                with replacing(folder) as aside:
                    _save(student, stored, task, {"part": shape.part} | found, aside)
                    if trial:
                        teacher.cpu()
                        _check_saved(stack, task, aside, dtype, trial.batches[0], expected[0])
                    check_vacant(folder)
    log.info(f"{found['parameters']:,} of {before:,} parameters are in {output}. Distil into them with `train`.")
    return found


def _save(student: Any, dtype: torch.dtype, task: Task, facts: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    task.save(folder, set())  # first: it may write the teacher's generation settings
    for weight in student.parameters():
        weight.data = weight.data.to(dtype)
    config = student.config
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    student.save_pretrained(folder)
    teacher = task.student.adapter or task.student.base
    notes = {"version": METADATA_VERSION, "settings": saved_settings(teacher, task.kept_keys)}
    (folder / METADATA_FILE).write_text(json.dumps(notes | {"shrunk": {"teacher": teacher} | facts}), encoding="utf-8")


def _check_saved(stack: Stack, task: Task, folder: Path, dtype: torch.dtype, batch: Batch, expected: Tensor) -> None:
    """A layer may act by its number in a way that no setting records. The saved model would then be another one."""
    source = task.student
    config = type(source.config).from_pretrained(folder)
    saved = load_model(replace(source, base=str(folder), config=config), task.auto_class, dtype)
    hook = HeadHook(saved.to(expected.device))
    hook.calibrate(batch.inputs)
    tolerance = 1e-2 if torch.is_autocast_enabled(expected.device.type) else 1e-5
    if not divergence(expected, predictions(hook, batch)).mean() < tolerance:
        raise stack.refusal("its layers act by their position, so the saved model differs from the measured one")
