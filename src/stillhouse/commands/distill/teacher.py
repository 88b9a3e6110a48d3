"""The teacher's stages: it is fine-tuned if it lacks the head or the task, and answers what has no answer."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.commands.distill.pacing import pace_of, steps_within, with_steps
from stillhouse.commands.evaluate import EVAL, evaluate
from stillhouse.commands.label import READ, label
from stillhouse.commands.train import train
from stillhouse.commands.use import PREDICT, SERVED, predict
from stillhouse.distilling.job import Keys
from stillhouse.distilling.ledger import Ledger
from stillhouse.distilling.plan import EPOCHS, WEAK, Plan, parameters_of
from stillhouse.distilling.rows import write_rows
from stillhouse.distilling.verdict import quality
from stillhouse.errors import InputError, StillhouseError
from stillhouse.tasks.inputs import Verbatim

log = logging.getLogger(__name__)

TUNING_SHARE = 0.35  # of --minutes
PROBE_ROWS = 32
MOST_FAILED = 0.05  # of the labelled rows. A few requests may fail every time, and must not hold up the job
LARGEST_WITHOUT_LORA = 200e6  # parameters


class Teacher:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self.plan, self.job, self.sets, self.ledger, self.folder = plan, plan.job, plan.sets, ledger, ledger.folder
        self.name, self.is_tuned, self.was_cut_short = self.job.teacher, False, False
        self.files = {name: str(self.folder / "rows" / f"{name}.jsonl") for name in self.sets.named()}
        self.validation: str | None = self.files["validation"]  # None if the teacher could answer none of it
        self.training_files = [self.files["given"]] if self.sets.given else []
        self.training_rows = len(self.sets.given)

    def prepare(self) -> None:
        """Afterwards `name` is the model to learn from, and the sets have its answers where they had none."""
        plan, stage = self.plan, self.ledger.stage
        if self.job.url and plan.has_references and plan.validates_on_answers and not plan.labels:
            stage("reached", lambda: self._probe(1)["metric"])  # or a wrong address would show only after training
        if plan.must_tune or (plan.may_tune and stage("lacks the task", self._lacks_task)):
            pace = stage("pace", lambda: pace_of(self._tuning_recipe()))
            steps = steps_within(pace, self.job.minutes and 60 * TUNING_SHARE * self.job.minutes)
            self.was_cut_short = stage("tuned", lambda: self._tune(steps)) < pace["steps"]
            self.name, self.is_tuned = str(self.folder / "teacher" / "model"), True
        if self.job.head == "embed":  # vectors are not stored, but taught as the student trains
            self.training_files += [self.files["inputs"]] if self.sets.inputs else []
            self.training_rows += len(self.sets.inputs)
            if not plan.has_references:
                self.files["test"] = str(self.folder / stage("test pairs", self._pair_test_texts))
            return
        # The small sets first: they show a fault before the bulk is paid for.
        if not plan.has_references:
            self.files["test"] = str(self.folder / stage("test labelled", lambda: self._label("test"))["file"])
        if not plan.validates_on_answers:
            file = stage("validation labelled", self._label_validation)
            self.validation = file and str(self.folder / file)
        if plan.labels:
            found = stage("inputs labelled", lambda: self._label("inputs"))
            self.training_files += [str(self.folder / found["file"])] if found["kept"] else []
            self.training_rows += found["kept"]

    def keys(self, read: tuple[str, ...]) -> Keys:
        """For a command that takes the teacher as its MODEL, and can `read` these keys."""
        job = self.job
        own = job.teacher_keys()
        if self.is_tuned:
            own.pop("model.revision", None)
        shared = job.shared_keys(SERVED if job.url else read)
        if job.teacher_chooses:  # those are of the classifier's rows
            shared = {key: value for key, value in shared.items() if not key.startswith(("data.max_length", "head."))}
        return (own if job.url else job.matching(read, own)) | shared

    @property
    def is_instructed(self) -> bool:
        """A teacher that was fine-tuned has learnt the job from bare rows, as the student will."""
        job = self.job
        return not self.is_tuned and (job.is_instructed or "teacher.prompt" in job.keys)

    def instructions(self) -> dict[str, Any]:
        """As arguments of `label` and `evaluate`."""
        job = self.job
        given = {"choices": job.choices or None, "schema": job.schema and job.schema.content, "examples": job.examples}
        return given if self.is_instructed else {}

    def prompt_key(self) -> Keys:
        return self.job.matching(["teacher.prompt"]) if self.is_instructed else {}

    def scoring_keys(self, kind: str) -> Keys:
        """For `evaluate` on a `kind` of model, so that all of the job's are scored alike."""
        job = self.job
        if kind == "vision":
            return {"vision.max_new_tokens": job.max_new_tokens}
        if kind != "text":
            return {}
        keys = job.matching(["text.score", "text.json_schema"]) | {"text.max_new_tokens": job.max_new_tokens}
        if job.schema:
            write_rows([job.schema.content], file := self.folder / "rows" / "schema.json")
            keys = {"text.json_schema": str(file)} | keys
        return ({"text.score": "class"} if job.choices else {}) | keys

    def score(self, data: str, predictions: Path, more: Keys, **judge: Any) -> dict[str, Any]:
        job = self.job
        if job.url or self.is_instructed:
            keys = self.keys(READ) | self.prompt_key() | self.scoring_keys("text")
        else:
            keys = self.keys(EVAL) | self.scoring_keys(job.task.name)
        return evaluate(self.name, data, keys | more, predictions=predictions, **self.instructions(), **judge)

    def _probe(self, rows: int) -> dict[str, Any]:
        write_rows((row.fields for row in self.sets.validation[:rows]), file := self.folder / "rows" / "probe.jsonl")
        return self.score(str(file), self.folder / "predictions" / "probe.jsonl", {})

    def _lacks_task(self) -> bool:
        """Free text has no score that could say so."""
        found = self._probe(PROBE_ROWS)
        metric = found["metric"]
        lacks = metric != "rouge_l" and quality(metric, found[metric]) < WEAK
        log.info(f"The teacher's {metric} on validation rows is {found[metric]:.3f}{', so it is fine-tuned' * lacks}.")
        return lacks

    def _tuning_recipe(self) -> Keys:
        job = self.job
        assert job.teacher_task
        recipe = job.teacher_keys() | job.shared_keys() | job.matching(["head.*", "engine.*"])
        recipe |= {"model.name": job.teacher, "model.head": job.head, "data.train": self.files["given"]}
        recipe |= {"data.validation": self.files["validation"]} if self.plan.validates_on_answers else {}
        recipe |= {"train.epochs": EPOCHS} if job.head == "language" else {}
        if "model.quantize" in recipe or parameters_of(job.teacher_task) > LARGEST_WITHOUT_LORA:
            recipe["lora.rank"] = 16
        return recipe | {"output": str(self.folder / "teacher"), "track.samples": 0}

    def _tune(self, steps: int) -> int:
        log.info(f"Fine-tuning the teacher for {steps:,} steps")
        return train(with_steps(self._tuning_recipe(), steps)).steps

    def _label(self, name: str) -> dict[str, Any]:
        job, sets, options = self.job, self.sets, self.instructions()
        data, output = self.files[name], self.folder / "labelled" / f"{name}.jsonl"
        only_new = name == "inputs" and not sets.inputs
        if name == "inputs" and job.new_inputs:
            write_rows((row.fields for row in sets.test + sets.validation), held := self.folder / "rows/held_out.jsonl")
            options |= {"new_inputs": job.new_inputs, "held_out": held}
            data = self.files["given"] if only_new else data
        log.info(f"The teacher answers the {'training' if name == 'inputs' else name} rows")
        logprobs = 0 if name == "test" else job.logprobs
        keys = self.keys(READ) | self.prompt_key()
        found = label(
            self.name, data, keys, output=output, max_new_tokens=job.max_new_tokens, logprobs=logprobs, **options
        )
        if (failed := found["rejected"].get("failed", 0)) > MOST_FAILED * found["kept"]:
            raise StillhouseError(f"{failed:,} requests got no answer. Run the same command again to ask for those.")
        if job.teacher_chooses or only_new:
            rows = list(map(json.loads, output.read_bytes().splitlines()))
            rows = [row for row in rows if row.get("synthetic") or not only_new]
            output = output.with_name(f"{name}-rows.jsonl")
            write_rows(map(_for_classifier, rows) if job.teacher_chooses else rows, output)
            found["kept"] = len(rows)
        return found | {"file": str(output.relative_to(self.folder))}

    def _label_validation(self) -> str | None:
        """A small job has so few of these rows that every one may be rejected."""
        try:
            return self._label("validation")["file"]
        except StillhouseError as error:
            if "Every row was rejected" not in str(error):
                raise
            log.warning(f"The student trains without validation. {error}")
            return None

    def _pair_test_texts(self) -> str:
        """Each text with its nearest and a random other, scored by the teacher's cosine."""
        texts = list(dict.fromkeys(text for row in self.sets.test for text in row.texts))
        if len(texts) < 2:
            raise InputError("DATA has too few texts to compare their similarities. Add more.")
        vectors = np.array(list(map(json.loads, predict(self.name, list(map(Verbatim, texts)), self.keys(PREDICT)))))
        cosines = vectors @ vectors.T
        nearest = (cosines - 3 * np.eye(len(texts))).argmax(1)
        drawn = (np.arange(len(texts)) + np.random.default_rng(0).integers(1, len(texts), len(texts))) % len(texts)
        # One pair for each text, so that there are no more rows to judge by than texts.
        others = np.where(np.arange(len(texts)) % 2, drawn, nearest).tolist()
        pairs = sorted({(min(one, other), max(one, other)) for one, other in enumerate(others)})
        rows = ({"sentence1": texts[a], "sentence2": texts[b], "score": float(cosines[a, b])} for a, b in pairs)
        write_rows(rows, self.folder / "labelled" / "test.jsonl")
        return "labelled/test.jsonl"


def _for_classifier(row: dict[str, Any]) -> dict[str, Any]:
    """A labelled chat as its input and its class."""
    content = next(message for message in row["messages"] if message["role"] == "user")["content"]
    given = {"text": content} if isinstance(content, str) else {"image": content[0]["image"]}
    return given | {name: row[name] for name in ("label", "probabilities", "labelled") if name in row}
