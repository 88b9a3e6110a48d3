"""TRL's trainers on the same batches.

`DistillationTrainer` is left out, as it trains on the student's own samples only.
"""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

from benchmarks.speed.workloads import LR, chat, updates_of


def distil(settings: dict[str, Any]) -> dict[str, Any]:
    dtype = torch.bfloat16 if settings.get("precision") == "bf16" else torch.float32
    trainer = GKDTrainer(
        teacher_model=AutoModelForCausalLM.from_pretrained(settings["teacher"], dtype=dtype),
        args=GKDConfig(lmbda=0, beta=0, temperature=1.0, **_arguments(settings)),
        train_dataset=Dataset.from_list([{"messages": chat(row)} for rows in updates_of(settings) for row in rows]),
        **_student(settings),
    )
    return _timed(trainer)


def finetune(settings: dict[str, Any]) -> dict[str, Any]:
    chats = [chat(row) for rows in updates_of(settings) for row in rows]
    trainer = SFTTrainer(
        args=SFTConfig(padding_free=settings.get("padding_free", False), max_length=None, **_arguments(settings)),
        train_dataset=Dataset.from_list([{"prompt": turns[:1], "completion": turns[1:]} for turns in chats]),
        **_student(settings),
    )
    return _timed(trainer)


def _student(settings: dict[str, Any]) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(settings["student"], dtype=torch.float32)
    return {"model": model, "processing_class": AutoTokenizer.from_pretrained(settings["student"])}


def _arguments(settings: dict[str, Any]) -> dict[str, Any]:
    micro = settings.get("micro", settings["batch"])
    return {
        "output_dir": str(Path(settings["folder"], "trl")),
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": settings["batch"] // micro,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": settings.get("precision") == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _timed(trainer: Any) -> dict[str, Any]:
    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"seconds": [end - start for start, end in pairwise(ends)], "losses": losses}
