"""`train`: pretrain, fine-tune or distil, resuming by itself."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.commands.ranks import launch, needs_launch
from stillhouse.commands.surroundings import command
from stillhouse.config.deepspeed import merge_deepspeed
from stillhouse.config.engine import launcher_number
from stillhouse.config.loading import Overrides, RecipeLike, flatten, load_training_recipe
from stillhouse.config.schema import Recipe
from stillhouse.data.sampler import Sampler
from stillhouse.data.splits import Splits, check_usable, default_share, with_absolute_data
from stillhouse.engines import World, engine_for, join_world
from stillhouse.errors import InputError
from stillhouse.models.loading import weights_digest
from stillhouse.reporting.trackers import check_trackers
from stillhouse.run.checkpoint import steps_in
from stillhouse.run.folder import RunFolder
from stillhouse.run.metrics import free_memory
from stillhouse.training.branching import check_branch, check_branch_fits
from stillhouse.training.build import RunSpec, assemble, indexed, resolve_run
from stillhouse.training.checkpointer import Checkpointer
from stillhouse.training.loop import run_loop
from stillhouse.training.metadata import saved_step
from stillhouse.training.reporter import Reporter
from stillhouse.training.snapshots import model_location
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

MANY_EPOCHS = 500
LOCAL = (
    *("model.name", "model.adapter", "teacher.name", "teachers", "data.train", "data.validation"),
    *("engine.timeout", "engine.ranks"),
    *("cache.dir", "cache.max_gb"),  # not `cache.enabled`, which decides the collectives that a rank joins
)


@dataclass(frozen=True)
class Result:
    output: Path
    model: Path
    steps: int
    best_step: int | None  # the step whose weights are in `model`; None without validation, when the last are
    before: dict[str, dict[str, Any]]  # each validation set's metrics at step 0
    after: dict[str, dict[str, Any]]  # and those of `model`


def train(recipe: RecipeLike = None, overrides: Overrides = ()) -> Result:
    """Trains as the recipe says: a YAML file's path or a mapping, with overrides such as `{"optim.lr": 1e-4}`."""
    recipe = resolved(recipe, overrides)
    if needs_launch(recipe):
        fields = launch(recipe)
        return Result(Path(fields.pop("output")), Path(fields.pop("model")), **fields)
    folder = RunFolder(Path(recipe.output or ""))
    with command(), join_world(recipe) as world, ExitStack() as held:
        run, splits, sampler = read_data(recipe, world, folder, held)
        reporter = Reporter(run, splits, world, folder)
        with ExitStack() as loaded:
            trainer = load_models(run, world, splits, sampler, folder, loaded)
            with Checkpointer(trainer, folder, sampler) as checkpointer, reporter.training(sampler.steps):
                state = run_loop(trainer, sampler, checkpointer)
        del trainer, checkpointer  # the report loads its own models, into the memory that these had
        _conclude(run, state, sampler)
        reporter.finish()
        return Result(folder.path, folder.model, state.step, state.best_step, state.first, state.best)


# `check` takes these three steps too, with a folder that writes nothing. So every refusal belongs in them.


def resolved(recipe: RecipeLike, overrides: Overrides) -> Recipe:
    return _with_absolute_paths(merge_deepspeed(load_training_recipe(recipe, overrides)))


def read_data(recipe: Recipe, world: World, folder: RunFolder, held: ExitStack) -> tuple[RunSpec, Splits, Sampler]:
    engine_for(recipe, world, training=True)  # a missing DeepSpeed is found before the data is read
    world.lead(lambda: check_trackers(recipe))
    run = resolve_run(recipe.updated(world.lead(lambda: folder.as_begun(recipe))), training=True)
    run.task.derive(world.lead(lambda: folder.derived_as_begun(recipe, run.recipe)))
    _check_best_by(run)
    world.lead(lambda: held.enter_context(folder.claimed()))
    splits = held.enter_context(indexed(run, folder.trained_on()))
    digests = _digests(splits)
    if not splits.validation and run.recipe.data.validation_share is None:
        run.task.derive({"data.validation_share": default_share(len(splits.train))})
    recipe = run.recipe
    _check_ranks_agree(world, _settings(run) | digests)
    world.lead(lambda: _open(folder, recipe, splits, digests))
    check_usable(splits, recipe.data.max_unusable, folder.path if folder.writes else None)
    run.task.hold_out(splits, recipe.data.validation_share or 0)
    if recipe.data.validation_share:
        run.task.review(splits)
    world.lead(lambda: folder.check_same_rows(splits.train.checksum()))
    sampler = Sampler(splits.train, recipe.data, recipe.train)
    world.lead(lambda: folder.check_model_is_kept(saved_step(folder.model), sampler.steps))
    world.lead(lambda: check_branch(recipe, folder, sampler.steps))
    return run, splits, sampler


def load_models(
    run: RunSpec, world: World, splits: Splits, sampler: Sampler, folder: RunFolder, held: ExitStack
) -> Trainer:
    resumes = bool(run.recipe.train.branch_from) or world.lead(lambda: bool(steps_in(folder.checkpoints)))
    trainer = assemble(run, world, splits, resumes)
    held.callback(trainer.engine.close)
    recipe, digests = run.recipe, _digests(splits)  # nothing is derived after this
    sources = filter(None, (run.task.student, run.task.teacher, *(trainer.teacher.sources if trainer.teacher else ())))
    weights = {f"{source.key}.name": weights_digest(source) for source in sources}
    _check_ranks_agree(world, weights)
    world.lead(lambda: folder.check_same_run(recipe, digests, weights))
    world.lead(lambda: check_branch_fits(recipe, folder, trainer.engine, weights["model.name"]))
    world.lead(lambda: folder.describe(recipe, digests, weights, splits.train.checksum()))
    _warn_of_memory(trainer)
    if recipe.train.batch_size < world.size:
        log.warning(
            f"train.batch_size is {recipe.train.batch_size} over all {world.size} ranks, so some have nothing to do. "
            f"Raise it to {world.size} or more, or start fewer ranks."
        )
    if recipe.optim.warmup > sampler.steps:
        log.warning("optim.warmup is longer than the run's %d steps, so optim.lr is never reached.", sampler.steps)
    if recipe.train.max_steps and (epochs := sampler.epochs_at(sampler.steps)) > MANY_EPOCHS:
        log.warning(
            f"{sampler.steps:,} steps are {epochs:,.0f} epochs of this data. If that is not meant, use train.epochs "
            "in place of train.max_steps, --total_num_steps or a DeepSpeed file's total_num_steps."
        )
    log.info(
        f"{len(splits.train):,} examples, {sampler.steps:,} steps of {recipe.train.batch_size}, on "
        f"{world.size} x {world.device.type} in {recipe.engine.precision}{_engine_note(recipe, world)}"
    )
    return trainer


def _warn_of_memory(trainer: Trainer) -> None:
    """A GPU that runs out raises an error. On a CPU the system kills the process, and nothing can be said then."""
    if trainer.world.device.type == "cpu" and trainer.recipe.engine.kind == "ddp":
        copies = 3 * (launcher_number("LOCAL_WORLD_SIZE") or 1)  # a gradient and Adam's two moments, on each rank
        needed = copies * sum(weight.nbytes for weight in trainer.engine.trained.values())
        if needed > (free := free_memory()):
            log.warning(
                f"Gradients and the optimizer need {needed / 1e9:.1f} GB more memory, and {free / 1e9:.1f} is free, so "
                "the system may kill the run. Train fewer weights, with lora.rank=16 or model.freeze."
            )


def _digests(splits: Splits) -> dict[str, str]:
    return {key: store.facts["digest"] for key, store in splits.stores.items()}


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that `recipe.yaml` works from any directory."""
    output = Path(recipe.output or "").expanduser().resolve()
    names = {"model.name": recipe.model.name, "model.adapter": recipe.model.adapter}
    names |= {f"{key}.name": teacher.name for key, teacher in recipe.all_teachers.items()}
    with command():
        models = {key: model_location(name, key) for key, name in names.items() if name}
    for name in models.values():
        if Path(name) in (output, output / "model"):
            raise InputError(f"output: the run would write over {name}, which it reads. Choose another folder.")
    paths = {"output": str(output)}
    if recipe.train.branch_from:
        paths["train.branch_from"] = str(Path(recipe.train.branch_from).expanduser().resolve())
    return with_absolute_data(recipe.updated(models | paths))


def _check_best_by(run: RunSpec) -> None:
    metrics = ["loss", "accuracy", *(["forward_kl"] if run.has_teacher or run.rows_may_teach else []), *run.task.scores]
    metrics += ["hidden"] if run.recipe.loss.hidden else []
    if run.recipe.train.best_by not in metrics:
        raise InputError(f"train.best_by: this run's validation gives {', '.join(metrics)}. Choose one of those.")


def _settings(run: RunSpec) -> dict[str, Any]:
    """What must be the same on every rank. Paths may differ between machines; their contents are compared apart."""
    settings = flatten(run.recipe.model_dump(mode="json")) | {"engine.name": run.recipe.engine.kind}
    for key, teacher in run.recipe.all_teachers.items():
        settings |= flatten(teacher.model_dump(mode="json", exclude={"name"}), f"{key}.")
    for source in filter(None, (run.task.student, run.task.teacher)):
        settings |= flatten(source.config.to_diff_dict(), f"{source.key}.name: config.json's ")
    return {
        key: value
        for key, value in settings.items()
        if not (key in LOCAL or key.endswith(("_name_or_path", "transformers_version")))
        and not (isinstance(value, str) and Path(value).is_absolute())
    }


def _check_ranks_agree(world: World, mine: dict[str, Any]) -> None:
    """Each rank reads the recipe, the data and the models for itself."""
    first, *others = world.gather(mine)
    for rank, theirs in enumerate(others, 1):
        if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise InputError(
                f"{keys[0]} differs between ranks 0 and {rank}. Give every node the same recipe and files."
            )


def _engine_note(recipe: Recipe, world: World) -> str:
    engine = recipe.engine
    name = {"ddp": "DDP", "fsdp": "FSDP2", "deepspeed": f"ZeRO-{engine.stage}"}[engine.kind]
    return "" if name == "DDP" and world.size == 1 else f", under {name}{' with offload' * engine.offload}"


def _open(folder: RunFolder, recipe: Recipe, splits: Splits, digests: dict[str, str]) -> None:
    folder.check_same_run(recipe, digests, None)
    folder.mark()
    folder.list_problems("skipped.jsonl", (problem for problem in splits.problems() if not problem.cut))
    folder.list_problems("cut.jsonl", (problem for problem in splits.problems() if problem.cut))


def _conclude(run: RunSpec, state: State, sampler: Sampler) -> None:
    if state.step < sampler.steps:
        log.info("Stopped early at step %d: no better score in %d validations.", state.step, state.stale)
    keys, remedy = [run.recipe.train.best_by], "Lower optim.lr."
    if run.task.head == "language":  # a classifier's loss often rises while its answers improve
        keys, remedy = ["loss", *keys, *run.task.scores], "Lower optim.lr, or mix in general data with data.mix."
    for name, after in state.best.items():
        for key in dict.fromkeys(keys):
            old, new = state.first.get(name, {}).get(key), after.get(key)
            if old is not None and new is not None and run.task.direction(key) * (new - old) > 0:
                log.warning(f"Training made '{name}' worse: {key} went from {old:.4f} to {new:.4f}. {remedy}")
