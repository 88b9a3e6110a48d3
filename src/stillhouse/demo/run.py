"""Distils a teacher into a student on the demo's job, and shows all three: teacher, student before, student after."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM

from stillhouse.commands.train import train
from stillhouse.commands.use import evaluate, predict
from stillhouse.demo.job import PROMPT, is_right, make_rows
from stillhouse.run.files import writing

log = logging.getLogger(__name__)

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS, SAMPLES, REPLY_TOKENS = 96, 16, 3, 40


@dataclass
class Entry:
    label: str
    parameters: int
    loss: float
    kl: float
    replies: list[str]


def run_demo(output: Path, teacher: str = TEACHER, student: str = STUDENT, rows: int = TRAINING_ROWS) -> None:
    held_out = make_rows(HELD_OUT_ROWS, held_out=True)
    files = {"train": output / "train.jsonl", "validation": output / "validation.jsonl"}
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        for path, content in zip(files.values(), (make_rows(rows, held_out=False), held_out), strict=True):
            path.write_text("".join(json.dumps(row) + "\n" for row in content), encoding="utf-8")

    result = train(
        {
            "model": {"name": student},
            "teacher": {"name": teacher},
            "data": {key: str(path) for key, path in files.items()},
            "loss": {"ce": 0},  # the teacher's distribution is the only signal
            "train": {"batch_size": 4},
            "optim": {"lr": 1e-4},
            "output": str(output / "run"),
        }
    )

    def entry(label: str, model: str, figures: dict[str, float]) -> Entry:
        log.info("Asking the %s %d held-out questions", label, len(held_out))
        replies = predict(model, [row["question"] for row in held_out], max_new_tokens=REPLY_TOKENS)
        return Entry(label, _parameters(model), figures["loss"], figures.get("forward_kl", 0.0), replies)

    entries = [
        entry("teacher", teacher, evaluate(teacher, files["validation"])),
        entry("student before", student, result.before["validation"]),
        entry("student after", str(result.model), result.after["validation"]),
    ]
    _show(entries, held_out, result.model)


def _parameters(model: str) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters()


def _show(entries: list[Entry], held_out: list[dict[str, str]], model: Path) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(f"\nThe job: {PROMPT}")
    for number, row in enumerate(held_out[:SAMPLES]):
        console.print(row["question"].removeprefix(PROMPT), style="bold")
        for entry in entries:
            reply = entry.replies[number]
            verdict = "right" if is_right(reply, row["answer"]) else "wrong"
            console.print(f"  {entry.label:<15} {verdict}  {' '.join(reply.split())}")
        console.print()
    table = Table("Model", "Parameters", "Right", "Loss", "KL from teacher")
    for entry in entries:
        right = sum(is_right(reply, row["answer"]) for reply, row in zip(entry.replies, held_out, strict=True))
        size = f"{entry.parameters / 1e6:,.0f}M"
        table.add_row(entry.label, size, f"{right} of {len(held_out)}", f"{entry.loss:.3f}", f"{entry.kl:.3f}")
    console.print(table)
    console.print(f"No held-out name, job, city or sentence pattern was trained on. The student is in {model}")
