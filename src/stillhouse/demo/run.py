"""The whole way on the demo's job: label, shrink, distil. It then shows the teacher, and the student at both stages."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from stillhouse.commands.evaluate import evaluate
from stillhouse.commands.label import label
from stillhouse.commands.shrink import shrink
from stillhouse.commands.train import train
from stillhouse.commands.use import predict
from stillhouse.demo.job import PROMPT, is_plausible, is_right, make_rows, without_chatter
from stillhouse.run.files import writing
from stillhouse.terminal import show_notices
from stillhouse.training.metadata import METADATA_FILE

log = logging.getLogger(__name__)

TEACHER, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20
QUESTIONS, STEPS, HELD_OUT_ROWS, SAMPLES, REPLY_TOKENS = 192, 48, 24, 4, 32


@dataclass
class Entry:
    name: str
    parameters: int
    metrics: dict[str, Any]
    replies: list[str]


def run_demo(
    output: Path, teacher: str = TEACHER, layers: int = LAYERS, questions: int = QUESTIONS, steps: int = STEPS
) -> None:
    """Run again, it keeps what is finished."""
    show_notices()
    held_out, shrunk = make_rows(HELD_OUT_ROWS, held_out=True), output / "shrunk"
    validation = _write(output / "validation.jsonl", held_out)
    asked = _write(output / "questions.jsonl", ({"question": row["question"]} for row in make_rows(questions, False)))

    log.info("1 of 4, label: the teacher answers %d questions", questions)
    label(teacher, asked, output=output / "labelled.jsonl", max_new_tokens=REPLY_TOKENS)
    # An answer that was rejected for running on may have a whole block before its chatter.
    rows = [*_read(output / "labelled.jsonl"), *(one["row"] for one in _read(output / "labelled.jsonl.rejected"))]
    for row in rows:
        row["messages"][-1]["content"] = without_chatter(row["messages"][-1]["content"])
    kept = [row for row in rows if is_plausible(row["messages"][-1]["content"], row["messages"][0]["content"])]
    data = _write(output / "train.jsonl", kept)
    log.info("%d answers are YAML with three words of their sentence. Only those are learnt from.", len(kept))

    log.info("2 of 4, shrink: %d of the teacher's layers stay", layers)
    if not shrunk.exists():
        shrink(teacher, output=shrunk, layers=layers, data=data, examples=4)
    sizes = json.loads((shrunk / METADATA_FILE).read_bytes())["shrunk"]

    log.info("3 of 4, train: the student learns the teacher's answers and its distribution")
    result = train(
        {
            "model": {"name": str(shrunk.absolute())},
            "teacher": {"name": teacher},
            "data": {"train": data, "validation": validation},
            "loss": {"divergence": "forward_kl"},
            "train": {"batch_size": 4, "max_steps": steps, "eval_every": steps},
            "optim": {"lr": 2e-4, "warmup": 0.1},
            "output": str(output / "run"),
        }
    )

    def entry(name: str, model: str | Path, parameters: int, metrics: dict[str, Any]) -> Entry:
        together = {"train.batch_size": len(held_out)}
        replies = predict(model, [row["question"] for row in held_out], together, max_new_tokens=REPLY_TOKENS)
        return Entry(name, parameters, metrics, replies)

    log.info("4 of 4, predict: each model answers %d held-out questions", len(held_out))
    entries = [
        entry("teacher", teacher, sizes["teacher_parameters"], evaluate(teacher, validation, {"text.generate": False})),
        entry("student, shrunk", shrunk.absolute(), sizes["parameters"], result.before["validation"]),
        entry("student, distilled", result.model, sizes["parameters"], result.after["validation"]),
    ]
    _show(entries, held_out, result.output)


def _read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def _show(entries: list[Entry], held_out: list[dict[str, str]], run: Path) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(f"\nThe job: {PROMPT.splitlines()[0]}\n")
    for number, row in enumerate(held_out[:SAMPLES]):
        console.print(row["question"].removeprefix(PROMPT), style="bold")
        for entry in entries:
            reply = entry.replies[number]
            verdict = "right" if is_right(reply, row["answer"]) else "wrong"
            console.print(f"  {entry.name:<18} {verdict}  {' '.join(reply.split())}")
        console.print()
    table = Table("Model", "Parameters", "Right", "Loss", "KL from teacher")
    for entry in entries:
        right = sum(is_right(reply, row["answer"]) for reply, row in zip(entry.replies, held_out, strict=True))
        loss, kl = entry.metrics["loss"], entry.metrics.get("forward_kl", 0.0)
        size = f"{entry.parameters / 1e6:,.0f}M"
        table.add_row(entry.name, size, f"{right} of {len(held_out)}", f"{loss:.3f}", f"{kl:.3f}")
    console.print(table)
    console.print("No held-out name, job, city or sentence pattern was trained on.")
    console.print(f"The student is in {run / 'model'}, and its report is {run / 'report.html'}")
