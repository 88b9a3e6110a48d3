"""Distillation speed and peak memory beside TRL's GKDTrainer.

    python benchmarks/distil_vs_trl.py data/gsm8k/train.jsonl

Both train all of the student's weights on the same batches of question/answer rows, in fp32, with forward KL alone,
fused AdamW and no gradient checkpointing. Each runs in its own process, and its first step is left out of its time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

BATCH, LR = 8, 5e-5


def run_stillhouse(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import stillhouse
    from stillhouse.data.plan import Plan
    from stillhouse.recipe.loading import load_recipe
    from stillhouse.training.build import indexed, outline

    recipe = {
        "model": {"name": options.student},
        "teacher": {"name": options.teacher},
        "data": {"train": str(folder / "rows.jsonl"), "validation_share": 0},
        "loss": {"ce": 0, "divergence": "forward_kl"},
        "train": {"batch_size": BATCH},
        "optim": {"lr": LR, "schedule": "constant", "warmup": 0},
        "engine": {"precision": "fp32"},
        "cache": {"enabled": False},
        "output": tempfile.mkdtemp(dir=folder),
    }
    result = stillhouse.train(recipe)
    rows = [json.loads(line) for line in (result.output / "metrics.jsonl").read_text().splitlines()]

    settings = load_recipe(recipe)
    with indexed(outline(settings)) as sets:  # the order of the rows, for TRL to follow
        plan = Plan(sets.train, settings.data, settings.train)
        order = [sets.train[number].line - 1 for step in range(plan.steps) for number in plan[step]]
    (folder / "order.json").write_text(json.dumps(order))
    return {"seconds": [row["seconds"] for row in rows[1:]], "losses": [row["loss"] for row in rows]}


def run_trl(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    ordered = [rows[number] for number in json.loads((folder / "order.json").read_text())]
    chats = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in ordered
    ]
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    config = GKDConfig(
        output_dir=str(folder / "trl"),
        lmbda=0,
        beta=0,
        temperature=1.0,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GKDTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32),
        teacher_model=AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32),
        args=config,
        train_dataset=Dataset.from_dict({"messages": chats}),
        processing_class=AutoTokenizer.from_pretrained(options.student),
        callbacks=[Clock()],
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"seconds": [end - start for start, end in pairwise(ends)], "losses": losses}


def work(options: argparse.Namespace) -> None:
    import torch

    figures = (run_trl if options.worker == "trl" else run_stillhouse)(options, options.folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures["peak"] = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    (options.folder / "figures.json").write_text(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSONL with `question` and `answer`, such as GSM8K's")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)

    from stillhouse.models.products import uses_onednn

    contenders = {"stillhouse": ("stillhouse", {}), "TRL GKDTrainer": ("trl", {})}
    if uses_onednn():  # shows how much of the gain is the design's, and how much this processor's
        contenders["stillhouse, STILLHOUSE_ONEDNN=0"] = ("stillhouse", {"STILLHOUSE_ONEDNN": "0"})
    results = {}
    with tempfile.TemporaryDirectory() as folder, options.data.open(encoding="utf-8") as lines:
        Path(folder, "rows.jsonl").write_text("".join(islice(lines, options.steps * BATCH)), encoding="utf-8")
        for name, (worker, variables) in contenders.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--worker", worker, "--folder", folder]
            subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
            results[name] = json.loads(Path(folder, "figures.json").read_text())

    peer = results["TRL GKDTrainer"]
    print("| Trainer | Seconds a step | Speed | Peak memory | Of TRL's | First loss | Last loss |\n" + "|---" * 7 + "|")
    for name, figures in results.items():
        seconds, peak, losses = figures["seconds"], figures["peak"], figures["losses"]
        print(
            f"| {name} | {sum(seconds) / len(seconds):.1f} | {sum(peer['seconds']) / sum(seconds):.2f}x "
            f"| {peak / 1e9:.1f} GB | {peak / peer['peak']:.2f} | {losses[0]:.4f} | {losses[-1]:.4f} |"
        )


if __name__ == "__main__":
    main()
