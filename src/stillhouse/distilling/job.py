"""What `distill` was asked for, and what follows from the models' configurations. Nothing here loads weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stillhouse.config.loading import load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError
from stillhouse.models.loading import find_model
from stillhouse.models.saved_head import saved_head
from stillhouse.pruning.request import parameters_for
from stillhouse.tasks import Task
from stillhouse.tasks.heads.choice import choose_head
from stillhouse.tasks.text.structured import JsonSchema
from stillhouse.training.build import resolve_run
from stillhouse.training.snapshots import model_location

log = logging.getLogger(__name__)

Keys = dict[str, Any]

WRITERS = ("text", "vision", "speech")
TASK = "job"  # the name in `data.tasks` under which `--prompt` is saved with the student
OWN = {
    "model.name": "use --student",
    "teacher.name": "it is the argument TEACHER",
    "teachers": "use `train` for several",
    "data.train": "it is the argument DATA",
    "data.validation_share": "name the rows with data.validation",
    "data.tasks": "use --prompt, or `train` for several tasks",
    "data.task": "use --prompt",
    "text.max_new_tokens": "use --max-new-tokens",
    "vision.max_new_tokens": "use --max-new-tokens",
    "output": "use --output",
}
SPLITTING = ("data.columns*", "data.ignore", "data.group_by", "data.validation")
# Keys that say how any of the job's models reads a row, or where it runs. The others are for the student's training.
SHARED = (
    *("engine.device", "engine.precision", "cache.*", "data.language", "data.max_length", "data.mode", "data.task*"),
    *("data.max_unusable", "data.overlong", "speech.task", "speech.lowercase", "speech.normalizer", "vision.*"),
    *("masked.*", "head.separator"),
)


@dataclass
class Job:
    teacher: str
    data: str
    keys: Keys
    student: str | None = None
    size: str | float | None = None
    test: str | None = None
    inputs: str | None = None
    minutes: float | None = None
    prompt: str = ""
    choices: list[str] = field(default_factory=list)
    schema: JsonSchema | None = None
    examples: str | None = None
    logprobs: int = 0
    new_inputs: int = 0
    max_new_tokens: int = 256
    tune_teacher: bool | None = None

    def __post_init__(self) -> None:
        self.keys = {"teacher.url" if key == "model.url" else key: value for key, value in self.keys.items()}
        self._check_request()
        self.url: str | None = self.keys.get("teacher.url")
        if self.url and not self.student:
            raise InputError("teacher.url: a served model has no weights to shrink. Name a student with --student.")
        self.teacher = self.teacher if self.url else model_location(self.teacher, "TEACHER")
        self.student = self.student and model_location(self.student, "--student")
        self.size = None if self.student else self.size or 0.5
        if self.prompt:
            self.keys |= {f"data.tasks.{TASK}.prompt": self.prompt, "data.task": TASK}
        self.recipe = load_recipe({"model.name": self.student or self.teacher, "teacher.name": self.teacher}, self.keys)
        own = None if self.url else load_recipe({"model.name": self.teacher}, self.teacher_keys())
        self.teacher_task = resolve_run(own).task if own else None
        self.head = self._head(own)
        # The student's kind of model. Before `shrink` has made it, the teacher stands in.
        self.task = resolve_run(self._student_recipe(), training=True).task
        self._check_pairing()

    @property
    def teacher_writes(self) -> bool:
        """As it was given, it answers in text."""
        return self.teacher_task is None or self.teacher_task.name in WRITERS

    @property
    def writes(self) -> bool:
        """The student learns to generate replies or transcripts."""
        return self.task.name in WRITERS and self.recipe.data.mode != "pretrain"

    @property
    def teacher_chooses(self) -> bool:
        """A model that writes names the classes for a classifier."""
        return self.head == "classify" and self.teacher_writes and self.student is not None

    @property
    def is_instructed(self) -> bool:
        """The teacher's answers are held to a form or follow examples, which its plain logits would not."""
        return bool(self.choices or self.schema or self.examples)

    def matching(self, patterns: Sequence[str], keys: Keys | None = None) -> Keys:
        given = self.keys if keys is None else keys
        return {key: value for key, value in given.items() if any(fnmatchcase(key, one) for one in patterns)}

    def shared_keys(self, read: Sequence[str] = ("*",)) -> Keys:
        """Those that a command can `read`."""
        return self.matching(read, self.matching(SHARED))

    def teacher_keys(self) -> Keys:
        """The `teacher` section, for a command whose MODEL the teacher is."""
        keys = {key.replace("teacher.", "model.", 1): value for key, value in self.matching(["teacher.*"]).items()}
        keys.pop("model.prompt", None)
        return keys | self.matching(["server.*"])

    def student_keys(self) -> Keys:
        """For training it, without the teacher."""
        others = self.matching([*SPLITTING, "teacher.*", "server.*"])
        keys = {key: value for key, value in self.keys.items() if key not in others}
        return keys | {"model.head": self.head}

    def _check_request(self) -> None:
        for key in self.keys:
            if own := next((name for name in OWN if f"{key}.".startswith(f"{name}.")), None):
                raise InputError(f"{key} does not apply to distill: {OWN[own]}.")
        if self.student and self.size is not None:
            raise InputError("--size prunes the teacher, and --student takes another model. Remove one.")
        if self.size is not None:
            parameters_for(self.size, 1)
        if self.minutes is not None and not self.minutes > 0:
            raise InputError(f"--minutes is {self.minutes}. Give more than 0.")
        if isinstance(self.keys.get("data.validation"), list | dict):
            raise InputError("data.validation: distill takes one set. Name one file, folder or glob.")

    def _head(self, teacher: Recipe | None) -> str:
        if (given := self.recipe.model.head) != "auto":
            return given
        if self.teacher_writes and self.student:
            source = find_model(self.recipe.model, "model")
            writers = [kind for kind in Task.known if kind.name in WRITERS]
            writes = saved_head(source).head == "language" and any(kind.accepts(source.config) for kind in writers)
            return "language" if writes else "classify"
        assert teacher and self.teacher_task
        if self.teacher_task.head in ("classify", "tag", "regress"):
            return self.teacher_task.head
        if self.teacher_task.name in ("speech", "vision") or self.is_instructed or self.prompt:
            return "language"
        rows = self.matching(["data.columns*", "data.ignore", "data.mode"]) | {"data.train": self.data}
        source = find_model(teacher.model, "model")
        source.trains = True
        return choose_head(load_recipe(teacher, rows), source, None)

    def _student_recipe(self) -> Recipe:
        keys = {key: value for key, value in self.student_keys().items() if not key.startswith("loss.")}
        loading = {} if self.student else self.teacher_keys()
        loading.pop("model.quantize", None)
        return load_recipe({"model.name": self.student or self.teacher} | loading | keys)

    def _check_pairing(self) -> None:
        theirs, ours = self.teacher_task.name if self.teacher_task else None, self.task.name
        if self.head == "language" or (self.student and self.teacher_writes):
            suited = {None: ("text", "vision", "classify"), "text": ("text", "classify")}
            suited["vision"] = ("vision", "classify")
            if ours not in suited.get(theirs, (theirs,)):
                raise InputError(f"--student: a {theirs or 'served'} model cannot teach a {ours} model. Name another.")
        asks = (self.writes and ours != "speech") or self.teacher_chooses
        flags = {"--choices": self.choices, "--examples": self.examples, "--new-inputs": self.new_inputs}
        flags |= {"teacher.prompt": self.keys.get("teacher.prompt")}
        replies = {"--schema": self.schema, "--prompt": self.prompt, "--logprobs": self.logprobs}
        idle = ({} if asks else flags) | ({} if asks and self.writes else replies)
        if flag := next((flag for flag, value in idle.items() if value), None):
            raise InputError(f"{flag} does not apply where the student is a {ours} model of this teacher. Remove it.")
        if self.tune_teacher and (self.url or self.teacher_chooses):
            raise InputError("--tune-teacher needs a local teacher of the student's kind. Remove the flag.")
