"""Each suite's models and rows: pretrained and real, or random and made up."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

LR = 5e-5
TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = {
    "distil": TEXT,
    "scale": TEXT,
    "finetune": (TEXT[0], None),
    "whisper": ("openai/whisper-tiny", "openai/whisper-small"),
    "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", None),
}
FILES = {"whisper": "librispeech/train.jsonl", "vision": "bdd100k/timeofday_train.jsonl"}
ADAPTED = {"whisper": r".*decoder.*\.(\w+_proj|fc\d)", "vision": r".*text_model.*\.\w+_proj"}


def prepare(settings: dict[str, Any]) -> dict[str, Any]:
    """Writes `rows.jsonl`, and for LoRA the adapter that every contender starts from."""
    import torch

    from benchmarks.speed import made_up

    folder, suite, media = Path(settings["folder"]), settings["suite"], settings["suite"] in FILES
    batch, epochs = (4, 3) if media else (8, 1)
    batch *= 4 if torch.cuda.is_available() else 1  # or a GPU would be timed on launching kernels
    count = batch * (settings["steps"] // 2 if media else settings["steps"])
    if settings["data"]:
        models, rows = (
            MODELS[suite],
            _real_rows(Path(settings["data"], FILES.get(suite, "gsm8k/train.jsonl")), count, folder),
        )
    else:
        models, rows = made_up.models(suite, folder, settings.get("shrunk", 1)), made_up.rows(suite, folder, count)
    write_rows(folder / "rows.jsonl", rows)
    adapter = _adapter(suite, models[0], folder / "adapter") if media else None
    return {"student": models[0], "teacher": models[1], "adapter": adapter, "batch": batch, "epochs": epochs}


def _real_rows(file: Path, count: int, folder: Path) -> list[dict[str, Any]]:
    from PIL import Image

    rows = read_rows(file)[:count]
    for number, row in enumerate(rows):
        if "audio" in row:
            rows[number] = {"audio": str(file.parent / row["audio"]), "text": row["text"].lower()}
        elif "image" in row:  # at the tower's own size, so that no contender scales it in its own way
            Image.open(file.parent / row["image"]).resize((512, 512)).save(path := folder / f"{number}.jpg")
            rows[number] = {"image": str(path), "question": row["question"], "answer": row["answer"]}
    return rows


def _adapter(suite: str, name: str, folder: Path) -> str:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq

    model = (AutoModelForSpeechSeq2Seq if suite == "whisper" else AutoModelForImageTextToText).from_pretrained(name)
    get_peft_model(model.float(), LoraConfig(r=16, lora_alpha=32, target_modules=ADAPTED[suite])).save_pretrained(
        folder
    )
    return str(folder)


def updates_of(settings: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The rows of each of stillhouse's updates."""
    folder = Path(settings["folder"])
    rows = read_rows(folder / "rows.jsonl")
    return [[rows[number] for number in update] for update in json.loads((folder / "order.json").read_text())]


def chat(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]


def read_rows(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text(encoding="utf-8").splitlines()))


def write_rows(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    with file.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)
