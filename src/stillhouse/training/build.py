"""Builds a run's parts from its recipe, cheapest first, so that mistakes are found before weights load."""

import logging
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache, home
from stillhouse.caching.features import Features, encoder_digest, why_not_frozen
from stillhouse.caching.store import Store
from stillhouse.config.loading import is_trained_here
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.indexing import Indexer
from stillhouse.data.splits import Splits, index_splits
from stillhouse.engines import Engine, World, engine_for
from stillhouse.engines.blocks import lay_out
from stillhouse.engines.compiling import compile_blocks, compiled
from stillhouse.engines.single import DTYPES
from stillhouse.engines.world import choose_device, choose_precision
from stillhouse.errors import InputError
from stillhouse.losses.divergences import make_divergence
from stillhouse.losses.objective import Objective
from stillhouse.losses.terms import term_named
from stillhouse.models.dropout import turn_dropout_off
from stillhouse.models.loading import ModelSource, check_quantizing, find_model, revisions, with_pinned_teachers
from stillhouse.models.lora import make_trainable
from stillhouse.models.quantized import count_weights
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task, task_for
from stillhouse.teachers.base import Teacher, teacher_class
from stillhouse.teachers.cached import with_cache
from stillhouse.teachers.model import ModelTeacher
from stillhouse.teachers.stored import StoredTeacher
from stillhouse.training import advice
from stillhouse.training.classes import check_classes
from stillhouse.training.head_start import start_head
from stillhouse.training.loader import BatchLoader
from stillhouse.training.memory import size_micro_batches
from stillhouse.training.metadata import how_shrunk, inherited_budget
from stillhouse.training.trainer import Trainer, seed_torch

log = logging.getLogger(__name__)

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass
class RunSpec:
    """A run, as far as it is known without weights or data."""

    task: Task
    teacher_class: type[Teacher] | None  # None for a plain model, and without a teacher
    known_tokens: np.ndarray
    rows_may_teach: bool = False  # there is no teacher, and the rows may hold one's `logprobs`
    store: Store | None = None  # the cache's, while `indexed` holds it

    @property
    def recipe(self) -> Recipe:
        return self.task.recipe

    @property
    def match(self) -> Match | None:
        return self.task.teacher_match

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher_class or self.task.teacher)


def resolve_run(recipe: Recipe, training: bool = False) -> RunSpec:
    """Finds the models and the task. From here on use the result's `recipe`, which has the derived keys too."""
    make_divergence(recipe.loss)
    for name in recipe.loss.terms:
        term_named(name)
    student = find_model(recipe.model, "model")
    student.trains = training
    if student.random and recipe.lora:
        raise InputError(f"lora: {student.base} has no weights yet, so LoRA would train nothing useful. Remove it.")
    recipe = with_pinned_teachers(recipe)
    kind = teacher_class(recipe)
    settings = kind.collated_for(recipe) if kind else recipe.teacher
    teacher = find_model(settings, "teacher") if settings else None
    check_quantizing(recipe, student)
    derived = inherited_budget(recipe, student) | revisions(recipe, student, teacher)
    derived["engine.precision"] = choose_precision(recipe.engine.precision, choose_device(recipe.engine.device))
    if student.random:  # as a preset is
        derived["model.init"] = "random"
    if student.random and is_trained_here(student.base):
        log.warning(f"model.init is random, so the trained weights of {student.base} are not used, only its shape.")
    shrunk = how_shrunk(student) if training else {}
    is_pruned = bool(shrunk.get("refit")) and "step" not in shrunk
    task = task_for(recipe.updated(derived), student, teacher, is_pruned)
    for name in recipe.loss.terms:
        if (head := term_named(name).head) not in (None, task.head):
            raise InputError(f"loss.terms.{name} is for model.head={head}, and this is {task.head}. Remove it.")
    advice.RUNNING.set(task.recipe)
    run = RunSpec(task, kind, task.known_tokens())
    if teacher:
        for layers in recipe.loss.hidden_layers:
            for source, layer in zip((student, teacher), layers, strict=True):
                depth = source.config.get_text_config(decoder=True).num_hidden_layers
                if not 0 <= layer <= depth:
                    raise InputError(f"loss.hidden_layers: {source.base} has layers 0 to {depth}, and no {layer}.")

    if task.recipe.optim.lr is None:
        task.derive({"optim.lr": _default_lr(recipe, student)})
    run.rows_may_teach = not run.has_teacher and "logprobs" in task.fields and recipe.loss.distill != 0
    if not run.rows_may_teach:
        _settle_distillation(run)
    if task.recipe.loss.balance is None:
        task.derive({"loss.balance": _own_balance(student)})
    return run


@contextmanager
def indexed(run: RunSpec, resumed: Collection[str] = (), validation_key: str = "data.validation") -> Iterator[Splits]:
    settings = run.recipe.cache
    temporary = partial(TemporaryDirectory, prefix="stillhouse-", ignore_cleanup_errors=True)
    with (
        nullcontext(home(settings)) if settings.enabled else temporary() as place,
        closing(Store(Path(place), settings.max_gb * 1e9, required=settings.enabled is True)) as store,
    ):
        folder = store.home / "index"
        earlier = set(folder.glob("*"))
        indexer = Indexer(run.task, run.known_tokens, run.recipe.data.columns, folder, resumed, store.claims.add)
        splits = index_splits(run.recipe.data, indexer, validation_key)
        run.task.review(splits)
        if run.rows_may_teach:
            run.teacher_class = StoredTeacher if StoredTeacher.is_in(splits, run.recipe) else None
            _settle_distillation(run)
        if settings.enabled:
            run.store = store
            if any(one.folder not in earlier for one in splits.stores.values()):
                store.trim()
        yield splits


def assemble(run: RunSpec, world: World, splits: Splits, resumes: bool = False) -> Trainer:
    """Loads the models, hands them to the engine, and tests them on the shortest example."""
    task, cache = run.task, Cache(run.store)
    if task.training and task.head == "language":
        check_classes(run.recipe, task.tokenizer, splits.train)
    engine_class = engine_for(run.recipe, world, task.training)
    teacher = build_teacher(run, world, cache)

    seed_torch(run.recipe.train.seed)  # the same new weights on every rank, with or without a teacher
    if task.training:
        model = trainable_student(task, engine_class)
    else:
        model = task.load_frozen(task.student, engine_class.load_dtype(run.recipe, trains=False))
    recipe, pairs = run.recipe, task.state_layers()
    layers = None if pairs is None else [layer for layer, _ in pairs]
    weights = task.loss_weights() | {name: weight for name, weight in recipe.loss.terms.items() if weight}
    for name in sorted(weights.keys() - task.loss_weights().keys()):
        if task.training and term_named(name).head:
            own = ", ".join(task.loss_weights())
            raise InputError(f"loss.terms.{name} needs other rows or a teacher. This run's terms are {own}. Remove it.")
    objective = Objective(model, task.hook(model), recipe.loss, weights, splits.tasks, teacher, layers)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if task.training:
        log.info(f"{task.student.base}: {trained:,} of {count_weights(model):,} parameters train")
    if cache.store:  # the checkpoints that are kept and one being written, and the model twice
        cache.store.spare((12 * (recipe.train.keep + 1) + 8) * trained, Path(recipe.output or ""))
    frozen = _frozen_encoder_digest(task, model, cache) if cache.store or teacher else None

    loader = BatchLoader(recipe, world, task, objective.tasks)
    engine = engine_class(recipe, world, objective)
    trainer = Trainer(world, task, splits, loader, cache, teacher, objective, engine)
    with trainer.evaluating():
        _test_models(trainer)
        trainer.features = _features(trainer, frozen) if frozen else None
    loader.without_media = trainer.features is not None
    cache.announce()
    size_micro_batches(trainer)
    if task.training and not resumes:
        start_head(trainer)
    _compile(trainer)
    return trainer


def _compile(trainer: Trainer) -> None:
    """Last, so that the start-up tests compile nothing. ZeRO-3 hooks into every layer, which would break the graph."""
    engine, objective = trainer.recipe.engine, trainer.objective
    if not (engine.compile is True or (engine.compile and trainer.world.device.type == "cuda")):
        return
    objective.chunk_loss = compiled(objective.chunk_loss, "The loss")
    if trainer.task.compiles and not trainer.recipe.model.quantize and (engine.kind, engine.stage) != ("deepspeed", 3):
        compile_blocks(lay_out(objective).blocks)


def build_teacher(run: RunSpec, world: World, cache: Cache) -> Teacher | None:
    task = run.task
    if run.teacher_class:
        return run.teacher_class.build(task, world, cache)
    if not (task.teacher and run.match):
        return None
    return with_cache(ModelTeacher(task, world), cache)


def _settle_distillation(run: RunSpec) -> None:
    loss = run.recipe.loss
    if not run.has_teacher:
        asked = {"distill": loss.distill, "divergence": loss.divergence != "forward_kl", "top_k": loss.top_k}
        rows = ", or train on rows from `label --logprobs`" * run.rows_may_teach
        if key := next((key for key, is_set in asked.items() if is_set), None):
            raise InputError(f"loss.{key} needs a teacher. Set teacher.name{rows}.")
        if not (loss.ce or any(loss.terms.values())):
            raise InputError(f"loss.ce: every loss weight is 0. Raise it, or set teacher.name{rows}.")
    if loss.distill is None:
        run.task.derive({"loss.distill": 1.0 if run.has_teacher else 0.0})


def trainable_student(task: Task, engine_class: type[Engine]) -> Any:
    recipe, source = task.recipe, task.student
    model = task.load(source, engine_class.load_dtype(recipe, trains=not (recipe.lora or source.adapter)))
    if not recipe.model.dropout:
        turn_dropout_off(model)
    if recipe.train.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"train.gradient_checkpointing: {type(model).__name__} lacks it. Remove the key.")
        # The reentrant kind gives no gradients where a block's input needs none, as under LoRA.
        model.activation_checkpointing_enable({"use_reentrant": False})
    freeze = recipe.model.freeze or []
    model, lora = make_trainable(model, source, recipe.lora, freeze, task.peft_task, task.head_modules)
    task.derive({"lora": lora})
    return model


def _frozen_encoder_digest(task: Task, model: Any, cache: Cache) -> str | None:
    """None if the student has no encoder whose features stay the same."""
    if (encoder := task.frozen_encoder) is None:
        return None
    if reason := encoder.not_cacheable or why_not_frozen(encoder.module(model)):
        cache.reasons.append(f"The {encoder.name} is not cached: {reason}.")
        return None
    return encoder_digest(encoder, task.student, model, DTYPES[task.recipe.engine.precision])


def _by_size(splits: Splits) -> Iterator[Example]:
    examples = splits.train or next(iter(splits.validation.values()))
    return (examples[int(number)] for number in examples.column("size").argsort(kind="stable"))


def _student_rows(trainer: Trainer, batch: Batch) -> Tensor:
    batch = batch.to(trainer.world.device)
    return trainer.engine.infer(trainer.objective.read, batch, batch.inputs)[0]


def _test_models(trainer: Trainer) -> None:
    task, example = trainer.task, next(_by_size(trainer.splits))
    batch = task.collate([example], None).to(trainer.world.device)
    batch.examples = [example]
    trainer.engine.infer(trainer.objective.hook.calibrate, batch.inputs)
    if "balance" in trainer.objective.weights and task.training:
        _test_balance(trainer, batch)
    task.check(partial(_student_rows, trainer), example)
    if trainer.teacher:
        trainer.teacher.start(trainer.engine, batch)
    if type(task).packs and not task.packs:
        log.warning("This model does not keep packed documents apart, so they are padded instead, which is slower.")


def _features(trainer: Trainer, digest: str) -> Features | None:
    """The frozen encoder's, where they save work: they can be cached, or the teacher has the same encoder."""
    encoder, teacher, cache = trainer.task.frozen_encoder, trainer.teacher, trainer.cache
    shared = teacher is not None and teacher.encoder_digest == digest
    if not (encoder and (cache.store or shared)):
        return None
    features = Features(encoder, trainer.objective.model, trainer.engine, digest)
    example = next(filter(encoder.pieces, _by_size(trainer.splits)), None) or next(_by_size(trainer.splits))
    read = partial(_student_rows, trainer)
    if not features.same_as_plain(example, read(trainer.task.collate([example], None)), read):
        cache.reasons.append(f"The {encoder.name} is not cached: this model does not take its features back.")
        return None
    if cache.store:
        features.shelf = cache.store.shelf(["tower", digest], f"the {encoder.name} of {trainer.task.student.base}")
        cache.add(features, f"the {encoder.name}'s output")
    if teacher:
        teacher.share(features)
    if shared:
        log.info("The teacher has the student's %s, so that runs once for both.", encoder.name)
    return features


def _default_lr(recipe: Recipe, student: ModelSource) -> float:
    if student.random:
        return 1e-3
    return 2e-4 if recipe.lora or student.adapter else 5e-5


def _own_balance(source: ModelSource) -> float:
    """Dense models of some families carry the weight too."""
    config = source.config.get_text_config()
    experts = any((getattr(config, name, None) or 0) > 1 for name in EXPERT_COUNTS)
    experts &= getattr(config, "use_experts", True)
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if experts else 0.0


def _test_balance(trainer: Trainer, batch: Batch) -> None:
    output = trainer.engine.infer(trainer.objective.hook, batch.inputs | {"output_router_logits": True})[1]
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        if trainer.recipe.loss.balance != _own_balance(trainer.task.student):
            raise InputError("loss.balance: the model has no experts to balance. Remove the key.")
        log.warning("This model gives no balance loss for its experts, so it trains without one.")
        trainer.task.derive({"loss.balance": 0.0})
        del trainer.objective.weights["balance"], trainer.objective.terms["balance"]
