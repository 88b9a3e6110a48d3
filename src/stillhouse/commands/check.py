"""`check`: what `train` would do, found by taking its own first steps with a folder that writes nothing."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from stillhouse.checking.caching import describe_cache
from stillhouse.checking.data import describe_data
from stillhouse.checking.estimates import estimate
from stillhouse.checking.examples import describe_examples
from stillhouse.checking.models import describe_vocabularies, describe_weights, warn_of_idle_adapters
from stillhouse.checking.trial import run_trial, weigh
from stillhouse.commands.ranks import launch, needs_launch
from stillhouse.commands.surroundings import command
from stillhouse.commands.train import load_models, read_data, resolved
from stillhouse.config.loading import Overrides, RecipeLike
from stillhouse.engines import join_world
from stillhouse.errors import InputError
from stillhouse.run.checkpoint import newest_checkpoint
from stillhouse.run.folder import RunFolder
from stillhouse.run.metrics import finite


def check(recipe: RecipeLike = None, overrides: Overrides = (), *, examples: int = 2) -> dict[str, Any]:
    """What `train` would do with the same arguments. It raises what `train` would, and leaves no run behind."""
    return dict(findings(recipe, overrides, examples))


def findings(recipe: RecipeLike, overrides: Overrides, examples: int) -> Iterator[tuple[str, Any]]:
    """Each section with its name, as soon as it is known: those on the data come before any weights load."""
    if examples < 0:
        raise InputError(f"examples is {examples}. Ask for 0 or more.")
    recipe = resolved(recipe, overrides)
    if needs_launch(recipe):
        yield from launch(recipe, "check", examples=examples).items()
        return
    folder = RunFolder(Path(recipe.output or ""), writes=False)
    with command(), _noted() as warnings, join_world(recipe) as world, ExitStack() as held:
        run, splits, sampler = read_data(recipe, world, folder, held)
        yield "data", describe_data(run.task, splits)
        yield "examples", describe_examples(run.task, splits.train, sampler, examples)
        yield "vocabularies", describe_vocabularies(run, splits.train)

        trainer = load_models(run, world, splits, sampler, folder, held)
        checkpoint = world.lead(lambda: newest_checkpoint(folder.checkpoints, rename=False))
        yield "weights", describe_weights(trainer)

        load = weigh(trainer, sampler)
        cache = describe_cache(trainer, load.drawn)
        trial = run_trial(trainer, sampler, load, filled=cache["filled"] == 1)
        warn_of_idle_adapters(trainer)
        first = {name: value for name, value in trial.first.items() if "second" not in name}
        made = {"first_update": finite(first), "heaviest_step": load.heaviest + 1, "updates": trial.updates}
        precision = run.recipe.engine.precision
        yield "trial", made | {"ranks": world.size, "device": world.device.type, "precision": precision}
        done = checkpoint.state["loop"]["step"] if checkpoint else 0
        yield "estimates", estimate(trainer, sampler, load, trial, cache, done)
        yield "warnings", list(dict.fromkeys(warning.getMessage() for warning in warnings))


@contextmanager
def _noted() -> Iterator[list[logging.LogRecord]]:
    """Collects the warnings, which are still shown as they come."""
    logger, noter = logging.getLogger("stillhouse"), BufferingHandler(sys.maxsize)
    noter.setLevel(logging.WARNING)
    logger.addHandler(noter)
    try:
        yield noter.buffer
    finally:
        logger.removeHandler(noter)
