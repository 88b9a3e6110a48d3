"""What `loss.top_k` loses: forward KL, and its gradient on the student's final states, beside the exact ones.

python benchmarks/top_k_error.py data/gsm8k/validation.jsonl data/oasst1/validation.jsonl
"""

import argparse

import torch

from stillhouse.commands.surroundings import command
from stillhouse.config.loading import load_recipe
from stillhouse.engines import join_world
from stillhouse.losses.divergences import kl
from stillhouse.losses.top_k import pooled, top_of
from stillhouse.training.build import assemble, indexed, resolve_run

SIZES = (8, 32, 128)


def measure(data: str, options: argparse.Namespace) -> None:
    keys = {"model.name": options.student, "teacher.name": options.teacher, "data.max_length": 256}
    recipe = load_recipe(keys | {"data.validation": data, "engine.precision": "fp32"})
    with join_world(recipe) as world, indexed(run := resolve_run(recipe)) as splits:
        trainer, examples = assemble(run, world, splits), next(iter(splits.validation.values()))
        term = trainer.objective.terms["distill"]
        ours, theirs = term.student_outcomes, term.teacher_outcomes
        found: dict[int | None, list[tuple[float, torch.Tensor]]] = {k: [] for k in (None, *SIZES)}
        for batch in trainer.loader.micro_batches(
            [examples[n] for n in range(0, len(examples), len(examples) // 8)][:8], None
        ):
            batch, teacher_output = trainer.run_frozen(batch, training=False)
            hidden = trainer.engine.infer(trainer.objective.read, batch, batch.inputs)[0].requires_grad_()
            log_q = ours(hidden @ trainer.objective.hook.head().weight.T)
            for k, results in found.items():
                if k and (top := top_of(teacher_output.logits, theirs, k, 1.0)):
                    total = kl(top.log_p, pooled(log_q, top.columns)).sum()
                else:
                    total = kl(theirs(teacher_output.logits[:]), log_q).sum()
                results.append((total.item(), torch.autograd.grad(total, hidden, retain_graph=True)[0]))
    totals = {k: sum(total for total, _ in results) for k, results in found.items()}
    gradients = {k: torch.cat([gradient for _, gradient in results]) for k, results in found.items()}
    errors = {k: (gradients[k] - gradients[None]).norm() / gradients[None].norm() for k in SIZES}
    print(f"| {data} | " + " | ".join(f"{totals[k] / totals[None]:.1%}, {errors[k]:.1%}" for k in SIZES) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    print(
        f"| Share of the KL kept, error of its gradient | {' | '.join(f'k = {k}' for k in SIZES)} |\n|---|---|---|---|"
    )
    with command():
        for data in options.data:
            measure(data, options)


if __name__ == "__main__":
    main()
