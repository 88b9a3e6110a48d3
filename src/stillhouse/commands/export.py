"""`export`: a model in another runtime's format, which exists only if it was found the same there."""

import json
from pathlib import Path
from typing import Any

import torch

from stillhouse.commands.surroundings import command
from stillhouse.commands.use import LOADING, ROWS, recipe_for
from stillhouse.config.loading import Overrides
from stillhouse.errors import InputError
from stillhouse.exporting.ctranslate import CTranslate2
from stillhouse.exporting.gguf import Gguf
from stillhouse.exporting.merged import Merged
from stillhouse.exporting.onnx import Onnx
from stillhouse.exporting.samples import Samples, run_of, samples_of
from stillhouse.exporting.upload import Upload
from stillhouse.run.files import check_vacant, new_folder, replacing
from stillhouse.training.build import resolve_run

VERSION = 1  # of export.json
FORMATS: dict[str, type[Merged]] = {kind.name: kind for kind in (Merged, Gguf, CTranslate2, Onnx)}


def export(
    run: str | Path,
    overrides: Overrides = (),
    *,
    format: str,
    output: str | Path,
    quantize: str | None = None,
    data: str | Path | None = None,
    upload: str | None = None,
) -> dict[str, Any]:
    """Writes a run, model or adapter as `merged`, `gguf`, `ctranslate2` or `onnx`, and returns its metrics.

    `data` holds the inputs to compare on; the default is the run's own. A mismatch raises StillhouseError.
    `upload` is a repository on the hub, as `owner/name`.
    """
    if (kind := FORMATS.get(format)) is None:
        raise InputError(f"--format: there is no format '{format}'. Choose {', '.join(FORMATS)}.")
    if quantize is not None and (quantize := quantize.lower()) not in kind.quantizations:
        raise InputError(f"--quantize: {format} has no type '{quantize}'. Choose {', '.join(kind.quantizations)}.")
    with command("export"), new_folder(output) as target, torch.no_grad():
        hub = Upload(upload) if upload else None
        recipe = recipe_for("export", run, overrides, (*LOADING, *ROWS))
        trained = run_of(recipe.model.name)
        if trained and Path(output).expanduser().resolve().is_relative_to(recipe.model.name):
            raise InputError(f"--output: the run's next save replaces {recipe.model.name}. Choose a folder outside it.")
        if trained and data is None:
            recipe = recipe.updated({"data.columns": recipe.data.columns or trained.data.columns})
        samples = samples_of(trained) if data is None else Samples(str(data), recipe.data.task or "", given=True)
        task = resolve_run(recipe).task
        if not kind.suits(task):
            suited = [name for name, one in FORMATS.items() if one.suits(task)]
            raise InputError(f"--format: {format} is not for a {task.name} model. Choose {' or '.join(suited)}.")
        writer = kind(task, samples, quantize)
        with replacing(target) as aside:
            aside.mkdir(parents=True)
            metrics = {"format": format, "quantize": quantize} | writer.write(aside)
            (aside / "export.json").write_text(json.dumps({"version": VERSION} | metrics, indent=1), encoding="utf-8")
            check_vacant(target)
        if hub:
            metrics["uploaded"] = hub.send(target)
    return metrics | {"output": str(target)}
