"""TensorBoard and Weights & Biases. Each is a copy of `metrics.jsonl`, which it catches up with when a run resumes."""

import logging
import os
import re
import secrets
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stillhouse.config.loading import flatten
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError, first_line
from stillhouse.reporting.privacy import without_secrets
from stillhouse.reporting.record import Metrics, read_rows
from stillhouse.reporting.verdict import is_number
from stillhouse.run.files import remove

log = logging.getLogger(__name__)

BY_CLASS = r"(confusion|per_class)\."  # hundreds of curves that nobody reads


def check_trackers(recipe: Recipe) -> None:
    for name in ("tensorboard", "wandb"):
        # A folder of that name in the working directory is found too, as a package without an origin.
        if getattr(recipe.track, name) and not getattr(find_spec(name), "origin", None):
            raise InputError(f"track.{name} needs its client. Run `pip install 'stillhouse[{name}]'`.")


def scalars(row: Metrics) -> dict[str, float]:
    """Such as `train/loss`, `train/tasks/chat/loss` and `validation/SET/wer`."""
    name = row.get("set", "validation")
    prefix = row["split"] if name == "validation" else f"{row['split']}/{name}"
    metrics = {key: value for key, value in flatten(row).items() if not re.search(BY_CLASS, key) and key != "step"}
    return {f"{prefix}/{key.replace('.', '/')}": value for key, value in metrics.items() if is_number(value)}


class TensorBoard:
    def __init__(self, recipe: Recipe, folder: Path, _: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (folder / "tensorboard").glob("events.out.tfevents.*"):  # they may run past the checkpoint
            earlier.unlink()
        self.writer, self.rows = SummaryWriter(str(folder / "tensorboard"), flush_secs=10), 0

    def write(self, row: Metrics, _: int) -> None:
        for name, value in scalars(row).items():
            self.writer.add_scalar(name, value, row["step"])

    def close(self, _: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    """W&B's own step is the row's number, so the server can say which rows it has. Charts use ours, `step`."""

    def __init__(self, recipe: Recipe, folder: Path, resumes: bool) -> None:
        offline = recipe.track.wandb_offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        if offline:  # or the client would still send its own error reports
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        named = folder / "wandb" / "id"
        named.parent.mkdir(exist_ok=True)
        if not (resumes and named.exists() and re.fullmatch(r"\w+", named.read_text(encoding="utf-8"))):
            named.write_text(secrets.token_hex(6), encoding="utf-8")
        identity = named.read_text(encoding="utf-8")
        for earlier in named.parent.glob(f"offline-run-*-{identity}"):  # offline, the client cannot resume
            remove(earlier)
        entity, _, project = (recipe.track.wandb or "").rpartition("/")
        self.run = wandb.init(
            entity=entity or None,
            project=project,
            id=identity,
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=folder,
            config=without_secrets(flatten(recipe.model_dump(mode="json"))),
            mode="offline" if offline else None,
            resume=None if offline else "allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")
        self.rows = self.run.step

    def write(self, row: Metrics, number: int) -> None:
        self.run.log(scalars(row) | {"step": row["step"]}, step=number, commit=True)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    """One that cannot start stops the run before its first step. One that fails later is dropped, with a warning."""

    def __init__(self, recipe: Recipe, metrics: Path) -> None:
        self._open: dict[str, Any] = {}
        self._rows = 0
        for name, kind in {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}.items():
            try:
                if getattr(recipe.track, name):
                    self._open[name] = kind(recipe, metrics.parent, metrics.stat().st_size > 0)
            except Exception as error:  # each client raises its own kinds
                self.close(failed=True)
                remedy = "Run `wandb login`, or set track.wandb_offline=true." * (name == "wandb") or "Remove the key."
                raise InputError(f"track.{name}: cannot start it: {first_line(error)}\n{remedy}") from error
        if self._open:
            self.write(read_rows(metrics, {"step": int, "split": str}))

    def write(self, rows: Iterable[Metrics]) -> None:
        for row in rows:
            for name, tracker in list(self._open.items()):
                try:
                    if self._rows >= tracker.rows:
                        tracker.write(row, self._rows)
                except Exception as error:  # noqa: BLE001
                    log.warning("track.%s failed, so the run goes on without it: %s", name, first_line(error))
                    self._close(name, failed=True)
            self._rows += 1

    def close(self, failed: bool) -> None:
        for name in list(self._open):
            self._close(name, failed)

    def _close(self, name: str, failed: bool) -> None:
        try:
            self._open.pop(name).close(failed)
        except Exception as error:  # noqa: BLE001
            log.warning("track.%s may lack its last rows: %s", name, first_line(error))
