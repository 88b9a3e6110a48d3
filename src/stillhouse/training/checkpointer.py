"""Everything that the loop writes: metrics, checkpoints, the model. All ranks call it, and rank 0 writes."""

import json
import logging
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from stillhouse.reporting.card import write_card
from stillhouse.reporting.record import read_run
from stillhouse.reporting.trackers import Trackers
from stillhouse.run.checkpoint import Checkpoint, newest_checkpoint, save_checkpoint
from stillhouse.run.files import replacing
from stillhouse.run.folder import RunFolder
from stillhouse.run.metrics import MetricsFile, finite, memory
from stillhouse.training.metadata import METADATA_FILE, METADATA_VERSION, how_shrunk, saved_step, settings_to_save
from stillhouse.training.reporter import warning_only
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

SAVE_SECONDS = 600


class Checkpointer:
    def __init__(self, trainer: Trainer, folder: RunFolder, steps: int) -> None:
        """Resumes from the folder's newest checkpoint, if it has one."""
        self.trainer, self.folder, self.steps = trainer, folder, steps
        task, trained = trainer.task, trainer.splits.train.labelled("task")
        self._kept = settings_to_save(trainer.recipe, task.student, task.kept_keys + task.noted_keys, trained)
        self._shrunk = how_shrunk(trainer.task.student)
        self.state, rows = State(), 0
        self._saved_at, self._saved_time = -1, time.monotonic()
        if checkpoint := trainer.world.lead(lambda: newest_checkpoint(folder.checkpoints)):
            saved = checkpoint.state
            self.state, rows = State(**saved["loop"]), saved["metrics_rows"]
            trainer.engine.restore(self._reader(checkpoint), list(checkpoint.places), saved["engine"], self.state.step)
            states = saved["terms"] if "terms" in saved else {"distill": saved["divergence"]}  # version 1
            for name, term in trainer.objective.named_terms().items():
                term.state.update(states.get(name, {}))
            self._saved_at = self.state.position
            log.info("Resuming from %s", checkpoint.folder)
            if saved["steps"] != steps:
                log.warning(
                    "The run had %d steps and now has %d: schedules follow the new length.", saved["steps"], steps
                )
        self._metrics = MetricsFile(folder.metrics, rows) if trainer.world.rank == 0 else None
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
        if every:
            return state.step > 0 and state.step % every == 0 and not state.skipped_in_a_row
        return any(self.trainer.world.gather(time.monotonic() - self._saved_time >= SAVE_SECONDS))

    def save_checkpoint(self) -> None:
        trainer, state, metrics = self.trainer, self.state, self._metrics
        unchanged = self._saved_at == state.position and (metrics is None or metrics.rows == self._written)
        if trainer.world.gather(unchanged)[0]:
            return
        tensors = trainer.engine.tensors()
        saved = {"loop": asdict(state), "steps": self.steps, "engine": trainer.engine.scalars()}
        saved["terms"] = {name: term.state for name, term in trainer.objective.named_terms().items()}

        def write() -> None:
            assert metrics
            try:
                metrics.flush()
                target = self.folder.checkpoints / f"step-{state.step}"
                save_checkpoint(target, tensors, saved | {"metrics_rows": metrics.rows}, trainer.recipe.train.keep)
                self.folder.starting.unlink(missing_ok=True)
                self._written = metrics.rows
            finally:
                deque(tensors, 0)  # after a failed write too, the other ranks wait in the gathering of the rest

        if trainer.world.rank > 0:
            deque(tensors, 0)
        trainer.world.lead(write)
        self._saved_at, self._saved_time = state.position, time.monotonic()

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
        trainer = self.trainer
        model = trainer.objective.model
        weights = trainer.engine.weights(model)
        metadata = {"version": METADATA_VERSION, "settings": self._kept}
        metadata |= {"shrunk": self._shrunk} if self._shrunk else {}

        def write() -> None:
            with replacing(self.folder.model) as aside:
                adapter = {"save_embedding_layers": False} if hasattr(model, "peft_config") else {}
                model.save_pretrained(aside, state_dict=trainer.task.weights_to_save(model, weights), **adapter)
                if not adapter:
                    _save_config(model.config, weights, aside)
                trainer.task.save(aside, trainer.splits.notices(training=True))
                (aside / METADATA_FILE).write_text(json.dumps(metadata | {"step": self.state.step}), encoding="utf-8")
                with warning_only("The model card"):
                    write_card(replace(read_run(self.folder.path), step=self.state.step), aside)

        trainer.world.lead(write)


def _save_config(config: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """transformers wrote the dtype of the first live weight. If that is 16 bits, loading would round the fp32 ones."""
    dtypes = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
