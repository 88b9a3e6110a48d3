"""`cache`: computes what is frozen in a recipe ahead of its training."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from stillhouse.commands.ranks import launch, needs_launch
from stillhouse.commands.surroundings import command
from stillhouse.commands.train import read_data, resolved
from stillhouse.config.loading import Overrides, RecipeLike, load_recipe
from stillhouse.data.splits import Splits
from stillhouse.engines import World, join_world
from stillhouse.errors import InputError
from stillhouse.run.folder import RunFolder
from stillhouse.terminal import progress
from stillhouse.training.build import RunSpec, assemble
from stillhouse.training.findings import Finder

log = logging.getLogger(__name__)

UNUSED = "unused"  # as `output`: the recipe is read as for training, but no run is made
ROUND = 32  # examples per rank that are collated at a time


def cache(recipe: RecipeLike = None, overrides: Overrides = ()) -> dict[str, Any]:
    """Fills the cache for a recipe of `train`. Returns its `folder`, the `examples` seen, and whether all `fit`."""
    recipe = resolved(load_recipe(recipe, overrides), {"output": UNUSED})
    if recipe.cache.enabled is False:
        raise InputError("cache.enabled is false, so there is no cache to fill. Remove the key.")
    recipe = recipe.updated({"cache.enabled": True})
    if needs_launch(recipe):
        return launch(recipe, "cache")
    with command(), join_world(recipe) as world, TemporaryDirectory() as unused, ExitStack() as held:
        run, splits, _ = read_data(recipe, world, RunFolder(Path(unused), writes=False), held)
        done = _fill(run, world, splits)
        assert run.store
        total = sum(map(len, (splits.train, *splits.validation.values())))
        if fit := not any(world.gather(run.store.full)):
            log.info(f"The cache holds all {total:,} examples.")
        else:
            log.warning(f"The cache holds fewer than {max(1, done):,} of the {total:,} examples.")
        if recipe.teacher and recipe.track.samples:  # or the report would load the teacher for its samples
            world.lead(Finder(run, splits, world.device).of_teacher)
        return {"folder": str(run.store.folder), "examples": done, "fit": fit}


def _fill(run: RunSpec, world: World, splits: Splits) -> int:
    """Returns the number of examples seen. The models are freed when it returns."""
    trainer = assemble(run, world, splits)
    done, stride, total = 0, ROUND * world.size, sum(map(len, (splits.train, *splits.validation.values())))
    with closing(trainer.engine), trainer.evaluating(), progress("Caching", total) as advance:
        if not (run.store and trainer.cache.held):
            why = " ".join(trainer.cache.reasons) or "It has no teacher, and no frozen encoder or vision tower."
            raise InputError(f"Nothing in this recipe can be cached. {why} Run `train` without this step.")
        for examples in (splits.train, *splits.validation.values()):
            order = np.argsort(examples.column("size"), kind="stable")
            for start in range(0, len(order), stride):
                if any(world.gather(run.store.full)):
                    return done
                rows = [examples[number] for number in order[start : start + stride].tolist()]
                for batch in trainer.loader.micro_batches(rows, None):
                    trainer.run_frozen(batch, training=examples is splits.train)
                advance(done := done + len(rows), "")
    return done
