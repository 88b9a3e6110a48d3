"""How `label` asks its questions, whichever model answers them."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stillhouse.errors import InputError

if TYPE_CHECKING:
    from stillhouse.tasks.text.structured import JsonSchema


@dataclass(frozen=True)
class LabelOptions:
    prompt: str = ""  # goes before each question, and is stored with it
    max_new_tokens: int = 512
    teacher_prompt: str = ""  # only the teacher reads this, and the examples
    examples: list[dict[str, Any]] = field(default_factory=list)  # messages
    choices: list[str] = field(default_factory=list)
    schema: "JsonSchema | None" = None
    logprobs: int = 0
    retries: int = 0
    new_inputs: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"--max-new-tokens is {self.max_new_tokens}. Give at least 1.")
        for flag in ("--logprobs", "--retries", "--new-inputs"):
            if self.given().get(flag, 0) < 0:
                raise InputError(f"{flag} is {self.given()[flag]}. Give 0 or more.")
        if self.choices and self.schema:
            raise InputError("--choices and --schema each fix the answer's form. Remove one.")
        if self.choices and self.logprobs:
            raise InputError("--choices stores each choice's probability already. Remove --logprobs.")

    @property
    def instruction(self) -> str:
        """What the teacher alone reads first. Without `teacher.prompt`, it is told the form of the answer."""
        if self.teacher_prompt:
            return self.teacher_prompt
        if self.choices:
            return "Answer with exactly one of these choices:\n" + "\n".join(self.choices)
        if self.schema:
            return (
                f"Answer only with JSON that fits this schema:\n{json.dumps(self.schema.content, ensure_ascii=False)}"
            )
        return ""

    def given(self) -> dict[str, Any]:
        """Those that are set, by their flags."""
        values = {
            "--prompt": self.prompt,
            "teacher.prompt": self.teacher_prompt,
            "--examples": self.examples and _digest(self.examples),
            "--choices": self.choices,
            "--schema": self.schema and _digest(self.schema.content),
            "--logprobs": self.logprobs,
            "--retries": self.retries,
            "--new-inputs": self.new_inputs,
        }
        return {flag: value for flag, value in values.items() if value}

    def settings(self) -> dict[str, Any]:
        """Those that change an answer, and so must stay the same when the work resumes."""
        fixed = {flag: value for flag, value in self.given().items() if flag not in ("--retries", "--new-inputs")}
        return {"--prompt": self.prompt, "--max-new-tokens": self.max_new_tokens} | fixed


def _digest(value: Any) -> str:
    def spelt(media: Any) -> str:
        return hashlib.sha256(media).hexdigest() if isinstance(media, bytes) else str(media)

    return hashlib.sha256(json.dumps(value, default=spelt).encode()).hexdigest()[:16]
