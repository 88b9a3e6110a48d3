"""Everything that the loop writes: metrics, checkpoints, the model. All ranks call it."""

import logging
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from stillhouse.data.sampler import Sampler
from stillhouse.errors import StillhouseError
from stillhouse.reporting.card import write_card
from stillhouse.reporting.record import read_run
from stillhouse.reporting.trackers import Trackers
from stillhouse.run.checkpoint import (
    Checkpoint,
    Written,
    finish_checkpoint,
    newest_checkpoint,
    read_checkpoint,
    write_tensors,
)
from stillhouse.run.files import remove, replacing, writing
from stillhouse.run.folder import RunFolder
from stillhouse.run.metrics import MetricsFile, finite, memory
from stillhouse.training.metadata import model_metadata, saved_step
from stillhouse.training.reporter import warning_only
from stillhouse.training.saving import write_model
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

SAVE_SECONDS = 600


class Checkpointer:
    def __init__(self, trainer: Trainer, folder: RunFolder, sampler: Sampler) -> None:
        """Resumes from the folder's newest checkpoint. Without one, it starts from any `train.branch_from`."""
        self.trainer, self.folder, self.sampler = trainer, folder, sampler
        self._metadata = model_metadata(trainer.task, trainer.splits.train.labelled("task"))
        world, branch = trainer.world, trainer.recipe.train.branch_from
        scoring = world.lead(folder.scoring)
        self.state, rows = State(scoring=scoring), 0
        self._saved_at, self._saved_time = -1, time.monotonic()
        if checkpoint := world.lead(lambda: newest_checkpoint(folder.checkpoints)):
            self.state, rows = self._restore(checkpoint), checkpoint.state["metrics_rows"]
            self._saved_at = self.state.position
            log.info("Resuming from %s", checkpoint.folder)
        elif branch:
            checkpoint = world.lead(lambda: read_checkpoint(Path(branch), "train.branch_from"))
            parent = self._restore(checkpoint)
            self.state = State(parent.step, parent.skipped, start=parent.step, scoring=scoring)
            log.info("Branching from %s", checkpoint.folder)
        if checkpoint and (steps := checkpoint.state["steps"]) != sampler.steps:
            log.warning(f"The run had {steps} steps and now has {sampler.steps}: schedules follow the new length.")
        if self.state.scoring != scoring:
            self._score_anew(scoring)
        self._metrics = MetricsFile(folder.metrics, rows) if world.rank == 0 else None
        self._written = rows
        self._trackers: Trackers | None = None

    def __enter__(self) -> Self:
        def start() -> None:
            self._trackers = Trackers(self.trainer.recipe, self.folder.metrics)

        self.trainer.world.lead(start)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if self._trackers:
            self._trackers.close(failed=error is not None)

    def _restore(self, checkpoint: Checkpoint) -> State:
        saved, state = checkpoint.state, State(**checkpoint.state["loop"])
        self.trainer.engine.restore(self._reader(checkpoint), list(checkpoint.places), saved["engine"], state.step)
        states = saved["terms"] if "terms" in saved else {"distill": saved["divergence"]}  # version 1
        for name, term in self.trainer.objective.named_terms().items():
            term.state.update(states.get(name, {}))
        return state

    def _reader(self, checkpoint: Checkpoint) -> Callable[[str], Tensor]:
        """Where the nodes share no file system, rank 0 sends the tensors: a folder of the same name may be stale."""
        world = self.trainer.world
        try:
            seen = zlib.crc32((checkpoint.folder / "state.json").read_bytes())
        except OSError:
            seen = None
        if len(set(world.gather(seen))) == 1:
            return checkpoint.read
        return lambda name: world.lead(lambda: checkpoint.read(name))

    def _score_anew(self, scoring: int) -> None:
        """Earlier scores do not compare with the new ones, so the model that they chose is put by."""
        kept = self.trainer.world.lead(lambda: self.folder.keep_model(saved_step(self.folder.model)))
        where = f" The best model so far is kept in {kept}." if kept else ""
        log.warning(f"Models are now chosen by other scores, from step {self.state.step} on.{where}")
        self.state = replace(self.state, scoring=scoring, validated_at=-1, stale=0, best={}, best_step=None)
        self._saved_at = -1

    def record(self, split: str, metrics: dict[str, Any]) -> None:
        """Memory use is that of the fullest rank."""
        ranks = self.trainer.world.gather(memory(self.trainer.world.device))
        used: dict[str, Any] = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
        if len(ranks) > 1:
            used |= {f"{name}_by_rank": [rank[name] for rank in ranks] for name in used if "peak" in name}
        row = {"step": self.state.step, "split": split, **metrics, **used}
        if self._metrics:
            self._metrics.write(row)
        if self._trackers:
            self._trackers.write([finite(row)])

    def checkpoint_due(self) -> bool:
        every, state = self.trainer.recipe.train.save_every, self.state
        if self._keeps_epoch():
            return True
        if every:
            return state.step > state.start and state.step % every == 0 and not state.skipped_in_a_row
        return any(self.trainer.world.gather(time.monotonic() - self._saved_time >= SAVE_SECONDS))

    def _keeps_epoch(self) -> bool:
        ends_epoch = self.state.step > self.state.start and self.sampler.epochs_at(self.state.position).is_integer()
        return self.trainer.recipe.train.keep_epochs and ends_epoch

    def save_checkpoint(self) -> None:
        trainer, state, metrics = self.trainer, self.state, self._metrics
        unchanged = self._saved_at == state.position and (metrics is None or metrics.rows == self._written)
        if trainer.world.gather(unchanged)[0]:
            return
        saved = {"loop": asdict(state), "steps": self.sampler.steps, "engine": trainer.engine.scalars()}
        saved["terms"] = {name: term.state for name, term in trainer.objective.named_terms().items()}
        target = self.folder.checkpoints / f"step-{state.step}"
        draft, parts = self._write_tensors(target)

        def finish() -> None:
            assert metrics
            metrics.flush()
            saved["metrics_rows"] = metrics.rows
            finish_checkpoint(draft, target, parts, saved, trainer.recipe.train.keep, self._keeps_epoch())
            self.folder.starting.unlink(missing_ok=True)
            self._written = metrics.rows

        trainer.world.lead(finish)
        self._saved_at, self._saved_time = state.position, time.monotonic()

    def _write_tensors(self, target: Path) -> tuple[Path, list[Written]]:
        """Into a new folder beside the target. Every rank that can see it takes a share."""
        world = self.trainer.world

        def begin() -> Path:
            with writing(target):
                (draft := target.with_name(f".{uuid.uuid4().hex}.partial")).mkdir(parents=True)
            return draft

        draft = world.lead(begin)
        writers = [rank for rank, sees in enumerate(world.gather(draft.is_dir())) if sees]
        tensors = self.trainer.engine.tensors()
        outcome: Written | StillhouseError = Written()
        try:
            if world.rank in writers:
                with writing(target):
                    outcome = write_tensors(draft, tensors, writers.index(world.rank), len(writers))
        except StillhouseError as error:
            outcome = error
        deque(tensors, 0)  # the other ranks wait in the gathering of the rest
        outcomes = world.gather(outcome)
        if failures := [one for one in outcomes if isinstance(one, StillhouseError)]:
            world.lead(lambda: remove(draft))
            raise failures[0]
        return draft, [one for one in outcomes if isinstance(one, Written)]

    def settle_model(self) -> None:
        """At the end: saves the last weights if they are the ones to keep, and says what `model/` holds."""
        state, saved = self.state, self.trainer.world.lead(lambda: saved_step(self.folder.model))
        wanted = state.best_step or state.step
        if saved != wanted and (saved is None or wanted == state.step):
            self.save_model()
            saved = state.step
        if saved != wanted:
            log.warning("The best weights, those of step %d, were removed or replaced since they were saved.", wanted)
        log.info("The model of step %d is in %s", saved, self.folder.model)

    def save_model(self) -> None:
        trainer, step = self.trainer, self.state.step
        model = trainer.objective.model
        weights = trainer.engine.weights(model)

        def write() -> None:
            with replacing(self.folder.model) as aside:
                notices = trainer.splits.notices(training=True)
                write_model(aside, trainer.task, model, weights, self._metadata | {"step": step}, notices)
                with warning_only("The model card"):
                    write_card(replace(read_run(self.folder.path), step=step), aside)

        trainer.world.lead(write)
