"""The student's stages: pruned or taken, trained at the best of a few learning rates, and exported."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from stillhouse.commands.distill.pacing import pace_of, steps_within, with_steps
from stillhouse.commands.distill.teacher import TUNING_SHARE, Teacher
from stillhouse.commands.export import export
from stillhouse.commands.shrink import READ, shrink
from stillhouse.commands.train import train
from stillhouse.commands.use import LOADING, ROWS
from stillhouse.distilling.job import Keys
from stillhouse.distilling.ledger import Ledger
from stillhouse.distilling.plan import EPOCHS, Plan
from stillhouse.errors import InputError, Interrupted, StillhouseError
from stillhouse.run.files import remove, write_text
from stillhouse.terminal import silenced
from stillhouse.training.metadata import METADATA_FILE

log = logging.getLogger(__name__)

TRIALS, TRIAL_FACTOR = 3, 3.0  # how many learning rates are tried, and their ratio
SHORTEST_TRIAL, LONGEST_TRIAL = 3, 50  # steps; a trial is a tenth of the run
TRIAL_SHARE = 0.2  # of the student's part of --minutes. It shares the rest equally with the control
MOST_CONTROL_EPOCHS = 30
MANY_ROWS = 20_000  # from here on, one epoch is enough for a language model


class Student:
    def __init__(self, plan: Plan, teacher: Teacher, ledger: Ledger) -> None:
        self.plan, self.job, self.teacher, self.ledger, self.folder = plan, plan.job, teacher, ledger, ledger.folder
        self.start = self.job.student or str(self.folder / "shrunk")
        self.model = self.folder.parent / "model"
        self.is_live = plan.teaches_live(teacher.is_tuned)
        # Without a teacher's logits or labels, the student is its own control.
        learns_from_teacher = self.is_live or teacher.training_rows > len(plan.sets.given)
        self.has_control = bool(plan.sets.given) and plan.has_references and learns_from_teacher
        if not learns_from_teacher:
            log.warning("Every row has an answer, so the teacher only sets the mark. Add --inputs for it to teach.")

    def prepare(self) -> None:
        stage = self.ledger.stage
        remove(self.teacher.folder / "teacher" / "checkpoints")
        if not self.job.student:
            stage("shrunk", self._shrink)
        self.pace = stage("pace", lambda: pace_of(self._recipe("run")))
        self.lr = self._best_rate()
        self.steps = steps_within(self.pace, self._seconds(self._own_share()))
        self.trained = stage("trained", self._train)
        stage("exported", self._export)
        if self.has_control:
            stage("control trained", self._train_control)
            remove(self.folder / "control" / "checkpoints")

    def keys(self, read: tuple[str, ...]) -> Keys:
        """For a command that takes the trained student as its MODEL."""
        own = self.job.matching(["model.attention", "model.trust_remote_code"], self._loading())
        return own | self.job.shared_keys(read)

    def convert(self, format: str, quantize: str | None) -> dict[str, Any]:
        """After the verdict is saved, which a missing converter must not cost."""
        target = self.folder / "-".join(filter(None, (format, quantize)))
        if not target.exists():
            keys, data = self.keys((*LOADING, *ROWS)), self.teacher.validation or self.teacher.training_files[0]
            export(self.model, keys, format=format, output=target, quantize=quantize, data=data)
        return json.loads((target / "export.json").read_bytes()) | {"output": str(target)}

    def _loading(self) -> Keys:
        """A pruned student needs the teacher's code."""
        inherited = {} if self.job.student else self.job.teacher_keys()
        return self.job.matching(["model.trust_remote_code"], inherited) | self.job.student_keys()

    def _recipe(self, name: str) -> Keys:
        job, teacher = self.job, self.teacher
        recipe: Keys = {"train.epochs": EPOCHS} if job.head == "language" and teacher.training_rows < MANY_ROWS else {}
        if self.is_live:
            section = job.matching(["teacher.*"])
            for key in ("teacher.prompt", "teacher.revision") if teacher.is_tuned else ():
                section.pop(key, None)
            recipe |= section | {"teacher.name": teacher.name}
        recipe |= self._loading() | {"model.name": self.start, "output": str(self.folder / name)}
        recipe |= {"data.validation": teacher.validation} if teacher.validation else {"data.validation_share": 0}
        return recipe | {"data.train": teacher.training_files}

    def _seconds(self, share: float) -> float | None:
        minutes = self.job.minutes
        return minutes and 60 * minutes * (1 - TUNING_SHARE * self.teacher.is_tuned) * share

    def _own_share(self) -> float:
        return (1 - TRIAL_SHARE * bool(self._trial_steps())) / (1 + self.has_control)

    def _shrink(self) -> None:
        if not Path(self.start).exists():
            log.info("Shrinking the teacher")
            teacher = self.teacher
            shrink(teacher.name, teacher.keys(READ), output=self.start, size=self.job.size, data=teacher.training_files)

    def _trial_steps(self) -> int:
        """0 where the user has chosen the rate, or the run is too short for a trial to be worth it."""
        if not self.teacher.validation or self.job.keys.get("optim.lr") is not None:
            return 0
        whole = steps_within(self.pace, self._seconds(1 - TRIAL_SHARE))
        steps = min(LONGEST_TRIAL, whole // 10, steps_within(self.pace, self._seconds(TRIAL_SHARE / TRIALS), 1))
        return steps if steps >= SHORTEST_TRIAL else 0

    def _best_rate(self) -> float:
        """The default and three times that, and then one more in the direction that was better."""
        default, steps = self.pace["lr"], self._trial_steps()
        if not steps:
            return default
        losses: dict[float, float] = {}

        def attempt(factor: float) -> float:
            lr = float(f"{default * factor:.2g}")
            loss = self.ledger.stage(f"trial at {lr:g}", lambda: self._trial(lr, steps))
            losses[lr] = math.inf if loss is None else loss
            return losses[lr]

        attempt(1 / TRIAL_FACTOR if attempt(1) <= attempt(TRIAL_FACTOR) else TRIAL_FACTOR**2)
        best = min(sorted(losses), key=losses.__getitem__)
        tried = ", ".join(f"{lr:g}: {losses[lr]:.4g}" for lr in sorted(losses))
        log.info(f"Validation losses after {steps} steps, by learning rate: {tried}. The student trains at {best:g}.")
        return best

    def _trial(self, lr: float, steps: int) -> float | None:
        """Its validation loss, with the divergence from the teacher. None if it diverged."""
        log.info(f"Trying the learning rate {lr:g}")
        recipe = {key: value for key, value in self._recipe(f"trial-{lr:g}").items() if not key.startswith("track.")}
        recipe |= {"optim.lr": lr, "train.eval_every": steps, "track.samples": 0, "optim.warmup": 0.2}
        try:
            with silenced():  # its notices repeat the run's, and its advice on the learning rate is not for the user
                after = train(with_steps(recipe, steps)).after["validation"]
        except StillhouseError as error:
            if isinstance(error, InputError | Interrupted) or "optim.lr" not in str(error):
                raise
            after = None
        remove(Path(recipe["output"]))
        return after["loss"] + after.get("forward_kl", 0) if after else None

    def _train(self) -> dict[str, Any]:
        log.info(f"Training the student for {self.steps:,} steps")
        result = train(with_steps(self._recipe("run") | {"optim.lr": self.lr}, self.steps))
        return {"steps": result.steps, "best_step": result.best_step, "lr": self.lr}

    def _train_control(self) -> None:
        """The same start, rate and steps, on the given answers alone."""
        log.info("Training the student without the teacher, for comparison")
        own = ("teacher.", "loss.", "track.")
        recipe = {key: value for key, value in self._recipe("control").items() if not key.startswith(own)}
        recipe |= self.job.matching(["loss.focal", "loss.class_weights*", "loss.balance"])
        recipe |= {"data.train": self.teacher.files["given"], "optim.lr": self.lr, "track.samples": 0}
        if not self.plan.validates_on_answers:
            recipe |= {"data.validation": None, "data.validation_share": 0, "train.best_by": "loss"}
            recipe.pop("train.patience", None)
        elif recipe.get("train.best_by") in ("forward_kl", "hidden"):
            del recipe["train.best_by"]
        per_epoch = self.pace["steps"] / self.pace["epochs"] * len(self.plan.sets.given) / self.teacher.training_rows
        train(with_steps(recipe, min(self.steps, math.ceil(MOST_CONTROL_EPOCHS * max(1, per_epoch)))))

    def _export(self) -> None:
        if not self.model.exists():
            export(self.folder / "run", self.keys((*LOADING, *ROWS)), format="merged", output=self.model)
        # The rows were trained on under our names, and `predict` is given files with the user's.
        columns = {f"data.columns.{ours}": theirs for ours, theirs in self.job.recipe.data.columns.items()}
        metadata = json.loads((file := self.model / METADATA_FILE).read_bytes())
        write_text(file, json.dumps(metadata | {"settings": metadata["settings"] | columns}))
