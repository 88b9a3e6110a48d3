"""Which stages a job needs, in words, and a rough estimate of its time from the models' sizes."""

import logging
import math
import time
from copy import deepcopy
from dataclasses import dataclass

import torch
from safetensors import safe_open

from stillhouse.config.loading import load_recipe
from stillhouse.distilling.job import Job
from stillhouse.distilling.rows import Sets
from stillhouse.engines.single import DTYPES
from stillhouse.engines.world import choose_device
from stillhouse.errors import InputError
from stillhouse.models.files import weight_files
from stillhouse.models.saved_head import saved_head
from stillhouse.pruning.request import parameters_for
from stillhouse.tasks import Task
from stillhouse.training.build import resolve_run

log = logging.getLogger(__name__)

ENOUGH_TO_TUNE = 32  # rows with answers
WEAK = 0.5  # a teacher that scores less on the validation rows lacks the task
EPOCHS = 3
# Of the best matmul's rate, training reaches about this share, and generation about a third of that.
EFFICIENCY, GENERATION_COST = 0.4, 3
PRUNING_TOKENS, PRUNING_PASSES = 65536, 6


@dataclass
class Plan:
    job: Job
    sets: Sets

    def __post_init__(self) -> None:
        job, sets = self.job, self.sets
        self.has_references, self.validates_on_answers = sets.test[0].answered, sets.validation[0].answered
        if job.teacher_chooses and not job.choices:
            job.choices = sets.labels()
            if len(job.choices) < 2:
                raise InputError(
                    "--choices: the student is a classifier, and training rows give no classes. Name them."
                )
        self.lacks_head = self._lacks_head()
        self.must_tune = self.lacks_head or bool(job.tune_teacher)
        can_tune = job.writes and not job.url and self.validates_on_answers and len(sets.given) >= ENOUGH_TO_TUNE
        self.may_tune = can_tune and job.tune_teacher is None
        if self.must_tune and not sets.given:
            raise InputError(
                f"TEACHER: {job.teacher} must be fine-tuned for this job, and no training row has an answer. Add some, "
                "name their column with data.columns.label, or name a teacher that can do the job."
            )
        if self.lacks_head and job.tune_teacher is False:
            raise InputError(f"--no-tune-teacher: {job.teacher} has no head for these labels. Remove the flag.")
        if not self.lacks_head:
            self._check_test_labels()
        self.labels = job.head != "embed" and bool(sets.inputs or job.new_inputs)

    def teaches_live(self, tuned: bool) -> bool:
        """Whether the student learns from the teacher's logits or vectors too, and not only from its answers."""
        job = self.job
        if job.url or job.teacher_chooses or job.logprobs:
            return False
        if not tuned and (job.is_instructed or ("teacher.prompt" in job.keys and job.task.name != "text")):
            return False
        if job.student and job.writes:
            loading = {key: value for key, value in job.matching(["teacher.*"]).items() if key != "teacher.prompt"}
            try:
                resolve_run(load_recipe(job.task.recipe, loading | {"teacher.name": job.teacher}), training=True)
            except InputError as reason:
                log.warning(f"The student learns from the teacher's answers alone, and not its logits: {reason}")
                return False
        return True

    def steps(self) -> list[str]:
        job, sets = self.job, self.sets
        kind = "have answers" if self.has_references else "have no answers, so the teacher's stand in"
        steps = [f"Hold out {len(sets.validation):,} rows to validate, and {len(sets.test):,} to test, which {kind}"]
        if self.must_tune or self.may_tune:
            why = "" if self.must_tune else f", if it scores under {WEAK:.0%} on validation rows"
            steps.append(f"Fine-tune the teacher on {len(sets.given):,} rows{why}")
        if self.labels:
            new = f", and write {job.new_inputs:,} more" if job.new_inputs else ""
            steps.append(f"Have the teacher answer {len(sets.inputs):,} inputs{new}")
        steps.append(f"Take {job.student} as the student" if job.student else f"Shrink the teacher to {job.size}")
        rate = "" if "optim.lr" in job.keys else "Pick the learning rate by short trials, and t"
        steps.append(f"{rate or 'T'}rain the student on {len(sets.given) + len(sets.inputs) + job.new_inputs:,} rows")
        may_be_tuned = self.must_tune or self.may_tune
        teaches_logits = not (job.url or job.teacher_chooses) and (may_be_tuned or not job.is_instructed)
        if sets.given and self.has_references and (self.labels or teaches_logits):
            steps.append(f"Train it also without the teacher, on the {len(sets.given):,} rows that have answers")
        return [*steps, "Export it, and judge it on the test rows"]

    def estimate(self) -> dict[str, float]:
        """`minutes` on this machine, and a served teacher's `requests`."""
        job, sets = self.job, self.sets
        tokens = {name: sum(row.size for row in rows) for name, rows in sets.named().items()}
        tokens["inputs"] += job.new_inputs * (tokens["test"] // len(sets.test))
        teacher = parameters_of(job.teacher_task) if job.teacher_task else 0
        student = parameters_for(job.size, teacher) if job.size else parameters_of(job.task)
        answering = 2 * (GENERATION_COST if job.teacher_writes else 1)
        learnt = tokens["given"] + tokens["inputs"]
        training = (
            6 * EPOCHS * (student * (1.3 * learnt + tokens["given"]) + teacher * tokens["given"] * self.must_tune)
        )
        rest = answering * (teacher * (tokens["inputs"] + tokens["test"]) + 2 * student * tokens["test"])
        rest += 2 * teacher * PRUNING_PASSES * min(learnt, PRUNING_TOKENS) * (job.size is not None)
        per_minute = 60 * EFFICIENCY * _flops(job)
        minutes = min((training + 2 * teacher * learnt) / per_minute, job.minutes or math.inf) + rest / per_minute
        requests = len(sets.inputs) + len(sets.test) + 2 * job.new_inputs
        requests += 0 if self.validates_on_answers else len(sets.validation)
        return {"minutes": math.ceil(minutes)} | ({"requests": requests} if job.url else {})

    def _check_test_labels(self) -> None:
        """Scoring would refuse them too, but only after training."""
        job, named = self.job, {label for row in self.sets.test for label in row.labels}
        if job.teacher_chooses or job.teacher_task is None or not named or any(map(str.isdigit, named)):
            return
        if named.isdisjoint(known := saved_head(job.teacher_task.student).labels):
            raise InputError(
                f"The test rows have labels such as '{min(named)}', and the teacher has {', '.join(known[:8])}. "
                "Check their label column, or add training rows with those labels."
            )

    def _lacks_head(self) -> bool:
        job = self.job
        if job.head == "language" or job.teacher_chooses or job.teacher_task is None:
            return False
        saved = saved_head(job.teacher_task.student)
        named = {label for label in self.sets.labels() if not label.isdigit()}  # a number counts into the classes
        return saved.head != job.head or not named <= {*saved.labels}


def parameters_of(task: Task) -> int:
    """Of its model, from the files' headers. If those are not downloaded yet, from the configuration."""
    source, total = task.student, 0
    if source.random or not (files := weight_files(source.base)):
        with torch.device("meta"):
            model = task.auto_class.from_config(deepcopy(source.config), trust_remote_code=source.trust_remote_code)
        return model.num_parameters()
    for file in files:
        with safe_open(file, "pt") as weights:
            total += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    return total


def _flops(job: Job) -> float:
    """The rate of a plain matmul, per second."""
    engine = job.task.recipe.engine
    device = choose_device(engine.device)
    width, times = 512 if device.type == "cpu" else 4096, []
    matrix = torch.ones(width, width, device=device, dtype=DTYPES[engine.precision])
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * width**3 / min(times)
