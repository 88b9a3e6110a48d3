"""Builds a run's parts from its recipe, cheapest first, so that mistakes are found before weights load."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache, home
from stillhouse.caching.store import Store
from stillhouse.config.schema import Recipe
from stillhouse.data.indexing import Indexer
from stillhouse.data.sets import Sets, index_sets
from stillhouse.engines import World, engine_for
from stillhouse.errors import InputError
from stillhouse.losses.chunked import Rows
from stillhouse.losses.divergences import Divergence, make_divergence
from stillhouse.losses.fused import fused
from stillhouse.losses.objective import Objective
from stillhouse.losses.teacher import HeadlessTeacher, Teacher
from stillhouse.models.loading import Origin, check_quantizing, find_model
from stillhouse.models.lora import make_trainable, with_adapter
from stillhouse.models.quantized import count_weights
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Modality, modality_for
from stillhouse.training.classes import check_classes
from stillhouse.training.feed import Feed
from stillhouse.training.notes import inherit_budget
from stillhouse.training.parts import Parts, seed_torch

log = logging.getLogger(__name__)

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass
class Outline:
    """A run, as far as it is known without weights or data."""

    recipe: Recipe
    modality: Modality
    divergence: Divergence
    match: Match | None
    store: Store | None = None  # the cache's, while `indexed` holds it


def outline(recipe: Recipe) -> Outline:
    """Fills in the recipe's derived keys, but for `lora`'s, which need the model."""
    divergence = make_divergence(recipe.loss)
    student = find_model(recipe.model, "model")
    if student.random and recipe.lora:
        raise InputError(f"lora: {student.base} has no weights yet, so LoRA would train nothing useful. Remove it.")
    teacher = find_model(recipe.teacher, "teacher") if recipe.teacher else None
    check_quantizing(recipe, student)
    inherit_budget(recipe, student)
    modality = modality_for(recipe, student, teacher)
    match = None
    if teacher and recipe.teacher:
        match = modality.match(teacher)
        for side, origin in enumerate((student, teacher)):
            depth = origin.config.get_text_config(decoder=True).num_hidden_layers
            if beyond := [pair[side] for pair in recipe.loss.hidden_layers if not 0 <= pair[side] <= depth]:
                raise InputError(f"loss.hidden_layers: {origin.base} has layers 0 to {depth}, and no {beyond[0]}.")

    if recipe.optim.lr is None:
        recipe.optim.lr = 1e-3 if student.random else 2e-4 if recipe.lora or student.adapter else 5e-5
    if recipe.loss.distill is None:
        recipe.loss.distill = 1.0 if teacher else 0.0
    if recipe.loss.balance is None:
        recipe.loss.balance = _own_balance(student)
    return Outline(recipe, modality, divergence, match)


@contextmanager
def indexed(run: Outline) -> Iterator[Sets]:
    cache = run.recipe.cache
    known = (run.match.table >= 0).numpy() if run.match else np.ones(_ids(run.modality.student), bool)
    temporary = partial(TemporaryDirectory, prefix="stillhouse-", ignore_cleanup_errors=True)
    with nullcontext(home(cache)) if cache.enabled else temporary() as place:
        folder = Path(place) / "index"
        sets = index_sets(run.recipe.data, Indexer(run.modality, known, run.recipe.data.columns, folder))
        run.modality.review(sets)
        with closing(Store(home(cache), cache.max_gb * 1e9, required=cache.enabled is True)) as store:
            run.store = store if cache.enabled else None
            yield sets


def assemble(run: Outline, world: World, sets: Sets, training: bool) -> Parts:
    """Loads the models, hands them to the engine, and tests them on the shortest example."""
    recipe, modality = run.recipe, run.modality
    if training:
        check_classes(recipe, modality.tokenizer, sets.train)
    engine, cache = engine_for(recipe, world), Cache(modality, world, run.store)
    if modality.teacher and run.match:
        if not len(run.match.teacher) and not training:
            raise InputError(f"teacher.name: {modality.teacher.base} has no token head to compare with. Remove it.")
        cache.open_teacher(modality.teacher, run.match, partial(_teacher, run, engine.load_dtype(recipe, False)))

    seed_torch(recipe.train.seed)  # the same new weights on every rank, with or without a teacher
    origin = modality.student
    if training:
        model = modality.load(origin, engine.load_dtype(recipe, not (recipe.lora or origin.adapter)))
        if recipe.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"train.gradient_checkpointing: {type(model).__name__} lacks it. Remove the key.")
            # The reentrant kind gives no gradients where a block's input needs none, as under LoRA.
            model.activation_checkpointing_enable({"use_reentrant": False})
        model = make_trainable(model, origin, recipe.lora, recipe.model.freeze or [], modality.peft_task)
    else:
        model = frozen_model(modality, origin, engine.load_dtype(recipe, False))
    widths = cache.lessons.widths if cache.lessons else None
    objective = Objective(model, recipe.loss, run.divergence, sets.tasks, run.match, widths)
    if recipe.engine.compile is True or (recipe.engine.compile and world.device.type == "cuda"):
        objective.row_terms = fused(objective.row_terms)
    cache.see_student(model)
    if training:
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        log.info(f"{origin.base}: {trained:,} of {count_weights(model):,} parameters train")

    feed = Feed(recipe, world, modality, objective.tasks)
    parts = Parts(recipe, world, modality, sets, feed, cache, objective, engine(recipe, world, objective))
    with parts.evaluating():
        _test_models(parts)
    feed.bare = cache.features is not None
    return parts


def frozen_model(modality: Modality, origin: Origin, dtype: torch.dtype | str) -> Any:
    model = modality.load(origin, dtype)
    return (with_adapter(model, origin, trainable=False) if origin.adapter else model).requires_grad_(False).eval()


def _teacher(run: Outline, dtype: torch.dtype | str) -> Teacher:
    assert run.modality.teacher and run.match
    loss, kind = run.recipe.loss, Teacher if len(run.match.teacher) else HeadlessTeacher
    layers = [layer for _, layer in loss.hidden_layers] if loss.hidden else None
    return kind(frozen_model(run.modality, run.modality.teacher, dtype), layers, run.match)


def _test_models(parts: Parts) -> None:
    engine, objective, lessons = parts.engine, parts.objective, parts.cache.lessons
    teacher = lessons.body if lessons else None
    examples = parts.sets.train or next(iter(parts.sets.validation.values()))
    example = examples[int(examples.column("size").argmin())]
    first = parts.modality.collate([example], None).to(parts.world.device)
    engine.infer(objective.tap.calibrate, first.inputs)
    if lessons:
        lessons.engine = engine
        if teacher:
            lessons.place(first)

    if parts.recipe.loss.balance and engine.trained:
        _test_balance(parts, first)

    def student_rows(batch: Batch) -> Tensor:
        return engine.infer(objective.read, batch, batch.inputs)[0]

    def read(batch: Batch) -> list[Tensor]:
        batch = batch.to(parts.world.device)
        taught = engine.infer(teacher.teach, batch, teacher=True).rows if teacher else None
        return [student_rows(batch), *([taught.hidden] if isinstance(taught, Rows) else [])]

    parts.modality.check(read, example)
    # The shortest with something to hear or see.
    tower = parts.modality.tower
    shown = (examples[int(number)] for number in examples.column("size").argsort(kind="stable")) if tower else ()
    example = next((one for one in shown if tower and tower.pieces(one)), example)
    parts.cache.start(engine, objective.model, example, student_rows)


def _own_balance(origin: Origin) -> float:
    """Dense models of some families carry the weight too."""
    config = origin.config.get_text_config()
    experts = any((getattr(config, name, None) or 0) > 1 for name in EXPERT_COUNTS)
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if experts else 0.0


def _test_balance(parts: Parts, batch: Batch) -> None:
    output = parts.engine.infer(parts.objective.tap, batch.inputs | {"output_router_logits": True})[1]
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        if parts.recipe.loss.balance != _own_balance(parts.modality.student):
            raise InputError("loss.balance: the model has no experts to balance. Remove the key.")
        log.warning("This model gives no balance loss for its experts, so it trains without one.")
        parts.recipe.loss.balance = 0.0


def _ids(origin: Origin) -> int:
    return origin.config.get_text_config(decoder=True).vocab_size
