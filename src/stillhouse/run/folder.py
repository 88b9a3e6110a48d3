"""A run's folder: who may write to it, whether it holds this run, and the files that describe the run."""

import json
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock

from stillhouse.config.loading import dump_recipe, flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.credentials import scrubber
from stillhouse.data.records import Problem
from stillhouse.errors import InputError
from stillhouse.run import VERSION
from stillhouse.run.checkpoint import steps_in
from stillhouse.run.files import claiming, recover, replacing, writing

OTHER_EXAMPLES = "its rows or the tokenizer changed, or the release that began the run misread them"
OURS = (
    "recipe.yaml",
    "metrics.jsonl",
    "skipped.jsonl",
    "cut.jsonl",
    "checkpoints",
    "model",
    "models",
    "report.json",
    "report.html",
    "tensorboard",
)
# Keys that may change when a run resumes: they decide how it is computed, or how long it goes on.
FREE = (
    *("output", "engine.", "cache.", "track.", "data.max_unusable", "model.attention", "teacher.attention"),
    *("model.trust_remote_code", "teacher.trust_remote_code", "train.gradient_checkpointing", "train.micro_batch_"),
    *("train.log_every", "train.save_every", "train.keep", "train.eval_every", "train.patience"),
)
# Keys that decide only what validation scores. They may change too, but the best model is then chosen anew.
SCORED = (
    *("data.validation", "data.validation.*", "data.tasks.*.validation", "data.tasks.*.score", "data.task"),
    *("train.best_by", "text.*", "vision.max_new_tokens", "speech.normalizer", "head.threshold", "head.viterbi"),
)
LATE = ("lora.", "loss.balance")  # resolved from the loaded model
# Keys that a task derives and the first release lacked, each with the value that trains as that release did.
ADDED = {"speech.timestamps": 0.0, "speech.align": False}
SHAPING = ("model.", "lora", "head.", "loss.hidden")  # they decide which weights train, so a branch must keep them
LENGTH = ("train.epochs", "train.max_steps")


class RunFolder:
    def __init__(self, path: Path, writes: bool = True) -> None:
        """Without `writes` it refuses all that it otherwise would, and leaves the disk as it is."""
        self.path, self.writes = path, writes
        self.checkpoints, self.model, self.metrics = path / "checkpoints", path / "model", path / "metrics.jsonl"
        self.models = path / "models"  # checkpoints as models, and best models that were put by
        # There until the first checkpoint. It tells a run that was killed early from one that lost its checkpoints.
        self.starting = path / ".starting"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs. The system frees the lock when a process dies."""
        if not (self.path / "run.json").exists() and (taken := [n for n in OURS if (self.path / n).exists()]):
            raise InputError(f"output: {self.path} is not a run, but holds '{taken[0]}'. Choose another folder.")
        lock = FileLock(self.path / ".lock", timeout=0)
        with claiming("output", self.path, "another run is using"):
            if self.writes:
                self.path.mkdir(parents=True, exist_ok=True)
            else:  # a file without a name, in the nearest folder that is there
                TemporaryFile(dir=next(path for path in (self.path, *self.path.parents) if path.exists())).close()
            if self.writes or (self.path / ".lock").exists():
                lock.acquire()
        try:
            if not self.writes:
                lock.release()
            elif (self.path / "run.json").exists():
                with writing(self.path):
                    recover(self.path)
                    recover(self.checkpoints)
            yield
        finally:
            lock.release()

    def trained_on(self) -> list[str]:
        """The digests of the data, if there is a run here to resume."""
        if not (steps_in(self.checkpoints) or self.model.exists()):
            return []
        digests = self._header().get("data")
        return list(digests.values()) if isinstance(digests, dict) else []

    def as_begun(self, recipe: Recipe) -> dict[str, Any]:
        """For keys that the recipe leaves open, and whose default may have moved: their values when the run began."""
        if not (steps_in(self.checkpoints) and (self.path / "recipe.yaml").exists()):
            return {}
        begun = load_recipe(self.path / "recipe.yaml")
        old, new = _flat(begun), _flat(recipe)
        names = {key: key.replace("_revision", "").replace("revision", "name") for key in new if _is_revision(key)}
        keys = [key for key, name in names.items() if old.get(name) == new[name]]
        if recipe.lora and "revision" not in begun.model.model_fields_set:  # the first release adapted no experts
            keys.append("lora.targets")
        return {key: old[key] for key in keys if old.get(key) and not new[key]}

    def derived_as_begun(self, recipe: Recipe, derived: Recipe) -> dict[str, Any]:
        """For the ADDED keys that the recipe leaves open and its task has derived: their values when the run began."""
        if not ((steps_in(self.checkpoints) or self.model.exists()) and (self.path / "recipe.yaml").exists()):
            return {}
        given, new = _flat(recipe), _flat(derived)
        old = self._begun(new)
        return {key: old[key] for key in ADDED if given[key] is None and new[key] is not None}

    def _begun(self, new: dict[str, Any]) -> dict[str, Any]:
        old = _flat(load_recipe(self.path / "recipe.yaml"))
        return old | {key: value for key, value in ADDED.items() if old[key] is None and new[key] is not None}

    def check_same_run(self, recipe: Recipe, digests: dict[str, str], weights: dict[str, str] | None) -> None:
        """`digests` are of the encoded data, by recipe key. Data counts by its content, so its files may move.

        `weights` are the digests of the models. Before those load it is None, and the LATE keys are not compared.
        """
        if not (steps_in(self.checkpoints) or self.model.exists()):
            return  # an attempt that saved nothing
        try:
            header = json.loads((self.path / "run.json").read_bytes())
            version, before = header["version"], header["data"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{self.path / 'run.json'} is damaged ({error}). Restore it, or change output.") from None
        if version > VERSION:
            raise InputError(f"output: {self.path} was written by a later stillhouse. Upgrade to resume it.")
        new = _flat(recipe)
        old = self._begun(new)
        changed = [key for key in new | old if old.get(key) != new.get(key) and not key.startswith(FREE)]
        changed = [key for key in changed if not _is_scored(key)]
        changed = [key for key in changed if weights is not None or not key.startswith(LATE)]
        changed = [key for key in changed if old.get(key) or not _is_revision(key)]  # the first release recorded none
        paths = [key for key in changed if key in digests | before or key == "data.train"]
        differences = [f"{k} was {old.get(k)}, and is now {new.get(k)}" for k in changed if k not in (*paths, *LENGTH)]
        if not differences:
            other = [key for key in digests | before if before.get(key) != digests.get(key)]
            other = [key for key in other if not _is_scored(key)]
            differences = [f"{key} has other examples: {OTHER_EXAMPLES}" for key in other]
            then = header.get("weights", {})
            other = [key for key, digest in (weights or {}).items() if then.get(key, digest) != digest]
            differences += [f"{key} has other weights than when the run began" for key in other]
        if differences:
            raise self._different(differences)

    def check_same_rows(self, checksum: int) -> None:
        """Of the rows that are left to train on. Some tasks take a validation set's rows out of training."""
        if steps_in(self.checkpoints) and self._header().get("training_rows", checksum) != checksum:
            raise self._different(["other rows of data.train are left out now, as the validation data has changed"])

    def _different(self, differences: list[str]) -> InputError:
        can_branch = not any(one.startswith(SHAPING) for one in differences)
        listed = "\n  ".join(differences)
        return InputError(f"output: {self.path} holds a different run:\n  {listed}\n{self._ways_on(can_branch)}")

    def _ways_on(self, can_branch: bool) -> str:
        run, new = shlex.quote(str(self.path)), shlex.quote(f"{self.path}-2")
        ways = [f"To start a new run, add output={new}, or delete {run}."]
        if can_branch and (checkpoints := steps_in(self.checkpoints)):
            branch = shlex.quote(f"train.branch_from={checkpoints[-1]}")
            ways.append(f"To go on from its last step with these settings, add {branch} output={new}.")
        if self.model.exists():
            ways.append(f"To train its model further with these settings, add model.name={run} output={new}.")
        ways.append(f"To resume it as it was, with its own files: stillhouse train {run}/recipe.yaml")
        return "\n".join(ways)

    def check_model_is_kept(self, model_step: int | None, steps: int) -> None:
        """Refuses a run of `steps` steps that would put a less trained model in place of the saved one."""
        if not self.model.exists() or self.starting.exists():
            return
        checkpoints = steps_in(self.checkpoints)
        if not checkpoints:
            raise InputError(
                f"output: {self.path} holds a trained model but no checkpoint, so training would start again and "
                f"replace it. Choose another output. To go on from its weights, also set model.name={self.path}."
            )
        checkpoint_step = int(checkpoints[-1].name.removeprefix("step-"))
        if model_step and model_step > max(checkpoint_step, steps):
            raise InputError(
                f"output: {self.path} holds the model of step {model_step}, and this run would replace it with that of "
                f"step {max(checkpoint_step, steps)}. Train for at least {model_step} steps, or choose another output."
            )

    def describe(self, recipe: Recipe, digests: dict[str, str], weights: dict[str, str], rows: int) -> None:
        scoring = self.scoring()
        if not steps_in(self.checkpoints):
            self._write(self.starting.name, [])
        elif _judged_by(load_recipe(self.path / "recipe.yaml"), self._header()["data"]) != _judged_by(recipe, digests):
            scoring += 1
        header = {"version": VERSION, "data": digests, "weights": weights, "scoring": scoring, "training_rows": rows}
        self._write("run.json", [json.dumps(header, indent=1)])
        self._write("recipe.yaml", [dump_recipe(recipe)])

    def scoring(self) -> int:
        """How often the scores that choose the best model have been changed."""
        return self._header().get("scoring", 0)

    def starting_weights(self) -> dict[str, str]:
        return self._header().get("weights", {})

    def keep_model(self, step: int | None) -> Path | None:
        """Copies `model/` to where no later one replaces it."""
        if step is None:
            return None
        if not (target := self.models / f"best-step-{step}").exists():
            with replacing(target) as aside:
                shutil.copytree(self.model, aside)
        return target

    def _header(self) -> dict[str, Any]:
        """Empty if it is missing or damaged. Where that matters, `check_same_run` says so."""
        try:
            return dict(json.loads((self.path / "run.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def list_problems(self, name: str, problems: Iterable[Problem]) -> None:
        scrub = scrubber()  # a reason may quote its row
        rows = ({"file": problem.file, "line": problem.line, "reason": scrub(problem.reason)} for problem in problems)
        self._write(name, (json.dumps(row) + "\n" for row in rows))

    def mark(self) -> None:
        """Makes the folder a run's before anything else is written to it."""
        if not (self.path / "run.json").exists():
            self._write("run.json", [json.dumps({"version": VERSION, "data": {}})])

    def _write(self, name: str, parts: Iterable[Any]) -> None:
        if self.writes:
            with replacing(self.path / name) as aside, aside.open("w", encoding="utf-8") as file:
                file.writelines(parts)


def _flat(recipe: Recipe) -> dict[str, Any]:
    tree = recipe.model_dump(mode="json")
    return flatten(tree | {"teachers": {str(number): one for number, one in enumerate(tree["teachers"])}})


def _is_scored(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in SCORED)


def _judged_by(recipe: Recipe, digests: dict[str, str]) -> Any:
    """What the best model's score depends on: the metric, its settings, and the first validation set."""
    sets = [(key, digest) for key, digest in digests.items() if _is_scored(key)]
    first = [digest for key, digest in sets if key.startswith("data.validation")][:1] or sets
    settings = {key: value for key, value in _flat(recipe).items() if _is_scored(key) and "validation" not in key}
    return first, recipe.train.best_by == "loss" or settings


def _is_revision(key: str) -> bool:
    return re.fullmatch(r"(model|teacher|teachers\.\d+)\.(adapter_)?revision", key) is not None
