"""`shrink`: a student pruned from its teacher."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stillhouse.commands.surroundings import command
from stillhouse.commands.use import LOADING, ROWS, recipe_for
from stillhouse.config.loading import Overrides, load_recipe
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.models.mapped import stored_dtype
from stillhouse.pruning.examples import WRITERS, WRITTEN_TOKENS, Examples, drawn, written
from stillhouse.pruning.pipeline import Pruner
from stillhouse.pruning.request import Request, parameters_for, part_named
from stillhouse.pruning.saving import save
from stillhouse.pruning.shape import Shape
from stillhouse.pruning.stack import parts_of
from stillhouse.run.files import check_vacant, new_folder, replacing
from stillhouse.tasks import Task
from stillhouse.training.build import resolve_run

log = logging.getLogger(__name__)

READ = (*LOADING, *ROWS, "cache.*", "train.seed", "engine.device", "engine.precision")
TOKENS_PER_NEURON = 8  # with fewer to fit on, the teacher writes more
SAMPLING_RATE = 16000


def shrink(
    model: str | Path,
    overrides: Overrides = (),
    *,
    output: str | Path,
    layers: int | None = None,
    ffn_width: int | None = None,
    encoder: bool = False,
    data: str | Path | Sequence[str | Path] | None = None,
    examples: int = 16,
    size: str | float | None = None,
    vocabulary: int | None = None,
    heads: int | None = None,
    experts: int | None = None,
    window: int | None = None,
    refit: bool = False,
    tokens: int = 65536,
) -> dict[str, Any]:
    """Saves a smaller model in `output`, and returns what stayed, both sizes and, where measured, the `forward_kl`.

    `size` is a share of the parameters or a count, such as 0.6 or "80M", and chooses what to prune. The other sizes fix
    parts of that by hand: those of Whisper's decoder or of a language part, unless `encoder` is set.
    """
    by_hand = {"layers": layers, "ffn_width": ffn_width, "heads": heads, "experts": experts}
    sizes = {axis: value for axis, value in by_hand.items() if value is not None}
    if not sizes and (size, vocabulary, window) == (None, None, None):
        raise InputError(
            "Say how small the student should be, with --size. By hand, use --layers, --ffn-width or both, and "
            "--heads, --experts or --vocabulary."
        )
    for name, value in (("--examples", examples), ("--tokens", tokens), ("--vocabulary", vocabulary)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1.")
    if size is not None:
        parameters_for(size, 1)  # a misspelt size is refused before anything loads
    refit = refit or any(value is not None for value in (size, heads, experts, window))
    files = [str(data)] if isinstance(data, str | Path) else list(map(str, data or ()))
    with command("shrink"), new_folder(output) as folder, torch.no_grad():
        recipe = recipe_for("shrink", model, overrides, READ)
        with join_world(recipe) as world:
            if world.size > 1:
                raise InputError("shrink runs in one process. Start it without a launcher.")
            task = resolve_run(recipe).task
            source = task.student
            request = Request(size, sizes, part_named(source.config, encoder), vocabulary, window, refit, tokens)
            request.check(source.config)
            if not files and task.name not in WRITERS and (refit or vocabulary):
                raise InputError("This model cannot write its own examples to be fitted on. Name some with --data.")
            reader, rows = task, Examples()
            if files:
                recipes = [load_recipe(recipe, {"data.train": file}) for file in files]
                reader, rows = drawn(recipes, examples, tokens if refit else 0, window and window * SAMPLING_RATE)

            # The weights that are not refitted stay the teacher's bit for bit, whatever precision measures them.
            precision = DTYPES[task.recipe.engine.precision]
            stored = torch.float32 if source.adapter else stored_dtype(source.base)
            dtype = stored if stored == precision else torch.float32
            teacher = task.load_frozen(source, dtype)
            teacher = (teacher.merge_and_unload() if source.adapter else teacher).to(world.device)
            with torch.autocast(world.device.type, precision, enabled=precision != torch.float32):
                _complete(rows, task, teacher, request, examples)
                pruned = Pruner(reader, teacher, request, rows).run()
                del teacher
                gc.collect()
                found, purpose = pruned.summary, _purpose(rows, files) if pruned.tokens else {}
                with replacing(folder) as aside:
                    save(pruned, task, {"part": request.part} | found | purpose, stored, aside)
                    check_vacant(folder)
    log.info(f"{found['parameters']:,} of {found['teacher_parameters']:,} parameters are in {output}.")
    if not refit and sizes:
        log.info("Nothing was refitted, so this student is of little use before `train`. --size makes a better one.")
    return found


def _complete(rows: Examples, task: Task, teacher: Any, request: Request, measured: int) -> None:
    """Has the teacher write what the data lacks."""
    if task.name not in WRITERS:
        if not rows.measured:
            log.warning("Without --data nothing is measured: layers are evenly spaced, neurons go by weight.")
        return
    if not rows.measured:
        log.info("Without --data, the model is pruned on text that it writes itself.")
    width = Shape(teacher.config, parts_of(teacher.config)[-1]).sizes.get("ffn_width", 0)
    wanted = min(request.tokens, max(TOKENS_PER_NEURON * width, 1)) if request.refit else 0
    lacking = max(0, wanted - sum(len(row.tokens) for row in rows.fitted))
    probes = 0 if rows.measured else measured
    if count := probes + -(-lacking // WRITTEN_TOKENS):
        own = written(task, teacher, count)
        rows.measured += own[:probes]
        rows.fitted += own[probes:]
        rows.counted = rows.counted or [own]


def _purpose(rows: Examples, files: list[str]) -> dict[str, Any]:
    """What a cut vocabulary was chosen for, to be said on the model card."""
    languages = sorted(
        {row.details["language"] for examples in rows.counted for row in examples if "language" in row.details}
    )
    return {"vocabulary_for": {"data": [_short_name(file) for file in files], "languages": languages}}


def _short_name(file: str) -> str:
    """With its folder, as many files are called train.jsonl."""
    return "/".join(Path(file).parts[-2:]).lstrip("/")
