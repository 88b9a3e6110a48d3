"""Times one update of cached text distillation with one choice changed at a time, in turns, in one process.

python -m benchmarks.speed.tuning data/gsm8k/train.jsonl
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.speed.workloads import TEXT, read_rows, write_rows
from stillhouse.commands.surroundings import command
from stillhouse.config.loading import load_recipe
from stillhouse.data.sampler import Sampler
from stillhouse.engines import join_world
from stillhouse.engines.compiling import compiled
from stillhouse.losses import chunked
from stillhouse.training.build import assemble, indexed, resolve_run
from stillhouse.training.loop import update
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer


class ForwardKL(torch.autograd.Function):
    """With its gradient, q - p, written by hand."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor) -> Tensor:
        log_q, log_p = logits.log_softmax(-1), teacher.log_softmax(-1)
        p = log_p.exp()
        value = torch.linalg.vecdot(p, log_p.sub_(log_q))
        ctx.gradient = log_q.exp_().sub_(p)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.mul_(incoming[:, None]), None


def by_hand(logits: Tensor, teacher: Tensor, *_: Any) -> Tensor:
    value = ForwardKL.apply(logits, teacher)
    return torch.stack([value, torch.zeros_like(value), value.detach()], -1)


def choices(trainer: Trainer) -> dict[str, Any]:
    """For each, what makes a context in which it holds."""
    objective, norm = trainer.objective, type(trainer.objective.model.model.norm)

    def setting(owner: Any, name: str, value: Any) -> Any:
        return lambda: patch.object(owner, name, value)

    return {
        "As shipped": nullcontext,
        "No shared opening": setting(trainer.task, "shares", False),
        **{
            f"{n:,} tokens a pass": setting(
                trainer.loader, "recipe", trainer.recipe.updated({"train.micro_batch_tokens": n})
            )
            for n in (256, 1024, 2048)
        },
        **{f"2^{n} logits a chunk": setting(chunked, "CPU_CHUNK", 2**n) for n in (22, 26)},
        "Forward KL's gradient by hand": setting(objective, "chunk_loss", by_hand),
        "The loss compiled": setting(objective, "chunk_loss", compiled(objective.chunk_loss, "The loss")),
        "The norms compiled": setting(norm, "forward", torch.compile(norm.forward, dynamic=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest of each choice's counts")
    parser.add_argument("--first", type=int, help="only so many of the choices")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, command():
        write_rows(rows := Path(folder, "rows.jsonl"), read_rows(options.data)[:8])
        keys = {"model.name": TEXT[0], "teacher.name": TEXT[1], "data.train": rows, "loss.ce": 0, "optim.lr": 0}
        recipe = load_recipe(keys | {"engine.precision": "fp32", "output": folder})
        with join_world(recipe) as world, indexed(run := resolve_run(recipe, training=True)) as splits:
            trainer, sampler = (
                assemble(run, world, splits),
                Sampler(splits.train, recipe.data, recipe.train),
            )
            tried = dict(list(choices(trainer).items())[: options.first])
            found: dict[str, list[Any]] = {name: [] for name in tried}
            update(trainer, sampler, State())
            for _ in range(options.rounds):
                for name, context in tried.items():
                    with context():
                        found[name].append(update(trainer, sampler, State()))
    best = {name: min(results, key=lambda metrics: metrics["seconds"]) for name, results in found.items()}
    print("| Choice | Seconds | Speed | Loss | Gradient norm |\n|---|---|---|---|---|")
    for name, one in best.items():
        speed = best["As shipped"]["seconds"] / one["seconds"]
        print(f"| {name} | {one['seconds']:.2f} | {speed:.2f}x | {one['loss']:.6f} | {one['grad_norm']:.5f} |")


if __name__ == "__main__":
    main()
