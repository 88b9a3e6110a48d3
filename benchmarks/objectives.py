"""The table of divergences in docs/results.md: one shrunk student, trained in five ways on the same rows.

    python benchmarks/objectives.py DATA RUNS [NAME ...]

DATA holds gsm8k/ and oasst1/. Figures that are already in RUNS are not measured again. NAMEs, such as `taid-0`, limit
what is measured this time. The name `long` is the longer run that is scored on all of GSM8K's validation rows.
"""

import gc
import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

import stillhouse

TEACHER, LAYERS, SEEDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, (0, 1)
FAST = {"engine.precision": "bf16"}
TRAINING = FAST | {"train.batch_size": 4, "train.max_steps": 24, "optim.lr": 3e-4, "optim.warmup": 3}
DISTIL = {"teacher.name": TEACHER, "loss.ce": 0}
OBJECTIVES = {
    "cross_entropy": {},
    "forward_kl": DISTIL | {"loss.divergence": "forward_kl"},
    "reverse_kl": DISTIL | {"loss.divergence": "reverse_kl"},
    "taid": DISTIL | {"loss.divergence": "taid"},
    "on_policy": DISTIL | {"loss.divergence": "forward_kl", "loss.on_policy": 0.5, "loss.on_policy_tokens": 64},
}
LONG = {"teacher.name": TEACHER, "loss.divergence": "forward_kl", "train.max_steps": 40}
SCORING = FAST | {"text.max_new_tokens": 80, "train.batch_size": 24, "train.micro_batch_tokens": 4096}
# For each set: its file, the most tokens in a row, and how many rows.
SETS = {
    "train": ("gsm8k/train", 160, None),
    "gsm8k": ("gsm8k/validation", 160, 24),
    "oasst1": ("oasst1/validation", 256, 12),
}


def write_sets(data: Path, runs: Path) -> None:
    """Short rows, which keep the runs cheap. Of OASST1's chats, the first exchange of each tree."""
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    for name, (file, most, count) in SETS.items():
        chats = {}
        for row in map(json.loads, (data / f"{file}.jsonl").read_bytes().splitlines()):
            turns = (
                [turn["content"] for turn in row["messages"][:2]]
                if "messages" in row
                else [row["question"], row["answer"]]
            )
            chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=True)]
            if len(tokenizer.apply_chat_template(chat)["input_ids"]) <= most:
                chats.setdefault(turns[0], json.dumps({"messages": chat}) + "\n")
        (runs / f"{name}.jsonl").write_text("".join(list(chats.values())[:count]), encoding="utf-8")


def main(data: Path, runs: Path, only: list[str]) -> None:
    runs.mkdir(parents=True, exist_ok=True)
    write_sets(data, runs)
    if not (student := runs / "shrunk").exists():
        stillhouse.shrink(TEACHER, FAST, output=student, layers=LAYERS, data=data / "gsm8k/train.jsonl")

    def trained(name: str, keys: dict) -> tuple[Path, int]:
        paths = {"model.name": student, "data.train": runs / "train.jsonl", "output": runs / name}
        result = stillhouse.train(TRAINING | paths | {"data.validation_share": 0, "track.samples": 0} | keys)
        shutil.rmtree(result.output / "checkpoints")
        steps = map(json.loads, (result.output / "metrics.jsonl").read_bytes().splitlines())
        return result.model, sum(step["tokens"] for step in steps)

    def measure(name: str, start: str | Path | dict) -> dict | None:
        if not (file := runs / f"{name}.json").exists() and (name in only or not only):
            model, tokens = trained(name, start) if isinstance(start, dict) else (start, 0)
            keys = SCORING | ({} if model == TEACHER else {"teacher.name": TEACHER})
            if name == "long":
                metrics = stillhouse.evaluate(model, data / "gsm8k/validation.jsonl", FAST | {"text.generate": False})
            else:
                metrics = {one: stillhouse.evaluate(model, runs / f"{one}.jsonl", keys) for one in ("gsm8k", "oasst1")}
            file.write_text(json.dumps(metrics | {"trained_tokens": tokens}), encoding="utf-8")
            gc.collect()
        return json.loads(file.read_bytes()) if file.exists() else None

    rows = {"teacher": [measure("teacher", TEACHER)], "untrained": [measure("untrained", student)]}
    for seed in SEEDS:
        for name, keys in OBJECTIVES.items():
            rows.setdefault(name, []).append(measure(f"{name}-{seed}", keys | {"train.seed": seed}))
    for name, found in rows.items():
        if found := list(filter(None, found)):
            cells = [f"{fmean(one['trained_tokens'] for one in found):,.0f}"]
            for data_set in ("gsm8k", "oasst1"):
                for key, style in {"loss": ".2f", "forward_kl": ".2f", "repetition": ".0%"}.items():
                    cells.append(", ".join(format(one[data_set].get(key, 0), style) for one in found))
            print(f"| {name} | {' | '.join(cells)} |")
    if long := measure("long", LONG | {"data.train": data / "gsm8k/train.jsonl"}):
        print(f"long: loss {long['loss']:.3f} on {long['examples']} rows, after {long['trained_tokens']:,} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
