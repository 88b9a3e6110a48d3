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
from stillhouse.data.splits import Splits, index_splits
from stillhouse.engines import World, engine_for
from stillhouse.errors import InputError
from stillhouse.losses.chunked import LazyLogits
from stillhouse.losses.divergences import Divergence, make_divergence
from stillhouse.losses.fused import fused
from stillhouse.losses.objective import Objective
from stillhouse.losses.teacher import HeadlessTeacher, Teacher
from stillhouse.models.loading import ModelSource, check_quantizing, find_model
from stillhouse.models.lora import make_trainable, with_adapter
from stillhouse.models.quantized import count_weights
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task, task_for
from stillhouse.training.classes import check_classes
from stillhouse.training.loader import BatchLoader
from stillhouse.training.metadata import inherit_budget
from stillhouse.training.trainer import Trainer, seed_torch

log = logging.getLogger(__name__)

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass
class RunSpec:
    """A run, as far as it is known without weights or data."""

    recipe: Recipe
    task: Task
    divergence: Divergence
    match: Match | None
    store: Store | None = None  # the cache's, while `indexed` holds it


def resolve_run(recipe: Recipe) -> RunSpec:
    """Fills in the recipe's derived keys, but for `lora`'s, which need the model."""
    divergence = make_divergence(recipe.loss)
    student = find_model(recipe.model, "model")
    if student.random and recipe.lora:
        raise InputError(f"lora: {student.base} has no weights yet, so LoRA would train nothing useful. Remove it.")
    teacher = find_model(recipe.teacher, "teacher") if recipe.teacher else None
    check_quantizing(recipe, student)
    inherit_budget(recipe, student)
    task = task_for(recipe, student, teacher)
    match = None
    if teacher and recipe.teacher:
        match = task.match(teacher)
        for side, source in enumerate((student, teacher)):
            depth = source.config.get_text_config(decoder=True).num_hidden_layers
            if beyond := [pair[side] for pair in recipe.loss.hidden_layers if not 0 <= pair[side] <= depth]:
                raise InputError(f"loss.hidden_layers: {source.base} has layers 0 to {depth}, and no {beyond[0]}.")

    if recipe.optim.lr is None:
        recipe.optim.lr = 1e-3 if student.random else 2e-4 if recipe.lora or student.adapter else 5e-5
    if recipe.loss.distill is None:
        recipe.loss.distill = 1.0 if teacher else 0.0
    if recipe.loss.balance is None:
        recipe.loss.balance = _own_balance(student)
    return RunSpec(recipe, task, divergence, match)


@contextmanager
def indexed(run: RunSpec) -> Iterator[Splits]:
    cache = run.recipe.cache
    known = (run.match.table >= 0).numpy() if run.match else np.ones(_ids(run.task.student), bool)
    temporary = partial(TemporaryDirectory, prefix="stillhouse-", ignore_cleanup_errors=True)
    with nullcontext(home(cache)) if cache.enabled else temporary() as place:
        folder = Path(place) / "index"
        splits = index_splits(run.recipe.data, Indexer(run.task, known, run.recipe.data.columns, folder))
        run.task.review(splits)
        with closing(Store(home(cache), cache.max_gb * 1e9, required=cache.enabled is True)) as store:
            run.store = store if cache.enabled else None
            yield splits


def assemble(run: RunSpec, world: World, splits: Splits, training: bool) -> Trainer:
    """Loads the models, hands them to the engine, and tests them on the shortest example."""
    recipe, task = run.recipe, run.task
    if training:
        check_classes(recipe, task.tokenizer, splits.train)
    engine, cache = engine_for(recipe, world), Cache(task, world, run.store)
    if task.teacher and run.match:
        if not len(run.match.teacher) and not training:
            raise InputError(f"teacher.name: {task.teacher.base} has no token head to compare with. Remove it.")
        cache.open_teacher(task.teacher, run.match, partial(_teacher, run, engine.load_dtype(recipe, False)))

    seed_torch(recipe.train.seed)  # the same new weights on every rank, with or without a teacher
    source = task.student
    if training:
        model = task.load(source, engine.load_dtype(recipe, not (recipe.lora or source.adapter)))
        if recipe.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"train.gradient_checkpointing: {type(model).__name__} lacks it. Remove the key.")
            # The reentrant kind gives no gradients where a block's input needs none, as under LoRA.
            model.activation_checkpointing_enable({"use_reentrant": False})
        model = make_trainable(model, source, recipe.lora, recipe.model.freeze or [], task.peft_task)
    else:
        model = frozen_model(task, source, engine.load_dtype(recipe, False))
    widths = cache.lessons.widths if cache.lessons else None
    objective = Objective(model, recipe.loss, run.divergence, splits.tasks, run.match, widths)
    if recipe.engine.compile is True or (recipe.engine.compile and world.device.type == "cuda"):
        objective.row_terms = fused(objective.row_terms)
    cache.see_student(model)
    if training:
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        log.info(f"{source.base}: {trained:,} of {count_weights(model):,} parameters train")

    loader = BatchLoader(recipe, world, task, objective.tasks)
    trainer = Trainer(recipe, world, task, splits, loader, cache, objective, engine(recipe, world, objective))
    with trainer.evaluating():
        _test_models(trainer)
    loader.bare = cache.features is not None
    return trainer


def frozen_model(task: Task, source: ModelSource, dtype: torch.dtype | str) -> Any:
    model = task.load(source, dtype)
    return (with_adapter(model, source, trainable=False) if source.adapter else model).requires_grad_(False).eval()


def _teacher(run: RunSpec, dtype: torch.dtype | str) -> Teacher:
    assert run.task.teacher and run.match
    loss, kind = run.recipe.loss, Teacher if len(run.match.teacher) else HeadlessTeacher
    layers = [layer for _, layer in loss.hidden_layers] if loss.hidden else None
    return kind(frozen_model(run.task, run.task.teacher, dtype), layers, run.match)


def _test_models(trainer: Trainer) -> None:
    engine, objective, lessons = trainer.engine, trainer.objective, trainer.cache.lessons
    teacher = lessons.body if lessons else None
    examples = trainer.splits.train or next(iter(trainer.splits.validation.values()))
    example = examples[int(examples.column("size").argmin())]
    first = trainer.task.collate([example], None).to(trainer.world.device)
    engine.infer(objective.hook.calibrate, first.inputs)
    if lessons:
        lessons.engine = engine
        if teacher:
            lessons.place(first)

    if trainer.recipe.loss.balance and engine.trained:
        _test_balance(trainer, first)

    def student_rows(batch: Batch) -> Tensor:
        return engine.infer(objective.read, batch, batch.inputs)[0]

    def read(batch: Batch) -> list[Tensor]:
        batch = batch.to(trainer.world.device)
        taught = engine.infer(teacher.teach, batch, teacher=True).rows if teacher else None
        return [student_rows(batch), *([taught.hidden] if isinstance(taught, LazyLogits) else [])]

    trainer.task.check(read, example)
    # The shortest with something to hear or see.
    encoder = trainer.task.frozen_encoder
    shown = (examples[int(number)] for number in examples.column("size").argsort(kind="stable")) if encoder else ()
    example = next((one for one in shown if encoder and encoder.pieces(one)), example)
    trainer.cache.start(engine, objective.model, example, student_rows)


def _own_balance(source: ModelSource) -> float:
    """Dense models of some families carry the weight too."""
    config = source.config.get_text_config()
    experts = any((getattr(config, name, None) or 0) > 1 for name in EXPERT_COUNTS)
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if experts else 0.0


def _test_balance(trainer: Trainer, batch: Batch) -> None:
    output = trainer.engine.infer(trainer.objective.hook, batch.inputs | {"output_router_logits": True})[1]
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        if trainer.recipe.loss.balance != _own_balance(trainer.task.student):
            raise InputError("loss.balance: the model has no experts to balance. Remove the key.")
        log.warning("This model gives no balance loss for its experts, so it trains without one.")
        trainer.recipe.loss.balance = 0.0


def _ids(source: ModelSource) -> int:
    return source.config.get_text_config(decoder=True).vocab_size
