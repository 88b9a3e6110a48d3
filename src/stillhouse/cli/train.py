"""The commands that train."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import stillhouse
from stillhouse.cli.app import AsJson, Words, app, importing_torch, leads


@app.command(context_settings={"ignore_unknown_options": True})
def train(words: Words = None) -> None:
    """Pretrain, fine-tune or distil. The same command again resumes.

    model.name, data.train and output are enough. Add teacher.name to distil, and lora.rank for LoRA.
    engine.ranks=N starts N ranks; torchrun and the deepspeed launcher work too.

    \b
    The flags of DeepSpeed scripts, and their keys:
      --model_name_or_path           model.name
      --data_path                    data.train
      --save_name                    output
      --train_mode                   data.mode
      --max_length                   data.max_length
      --learning_rate                optim.lr
      --weight_decay                 optim.weight_decay
      --num_warmup_steps             optim.warmup
      --seed                         train.seed
      --epochs                       train.epochs
      --total_num_steps              train.max_steps
      --per_device_train_batch_size  train.micro_batch_size
      --gradient_checkpointing       train.gradient_checkpointing
      --log_steps                    train.log_every
      --save_steps                   train.save_every
      --deepspeed                    engine.name=deepspeed
      --deepspeed_config             engine.deepspeed_config
      --ds_zero_stage                engine.zero_stage
      --ds_offload_cpu               engine.offload

    --gradient_accumulation_steps sets train.batch_size to that times the batch per device (8 by default) times the
    ranks. --ds_steps_per_print is DeepSpeed's steps_per_print. --local_rank and --global_rank must agree with the
    launcher's. -1 leaves those two, --total_num_steps and --save_steps unset.
    --deepspeed FILE.json is --deepspeed_config.
    """
    from stillhouse.commands.ranks import launch, needs_launch
    from stillhouse.config.flags import recipe_from_words

    recipe = recipe_from_words(words or [])
    if needs_launch(recipe):  # here too, so that the process which only waits does not hold torch
        launch(recipe)
        return

    with importing_torch():
        from stillhouse.commands.train import train

    train(recipe)


@app.command(context_settings={"ignore_unknown_options": True})
def cache(
    words: Words = None,
    show: Annotated[bool, typer.Option("--list", help="Show what the cache holds.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running job uses.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fill the cache ahead of training: the teacher's rows, and a frozen encoder's or vision tower's output.

    It takes train's arguments. With a full cache, training never loads the teacher's body.
    --list and --clear need no arguments, unless cache.dir is set.
    """
    from stillhouse.config.flags import recipe_from_words

    if show or clear:
        from stillhouse.commands import cache_upkeep

        settings = cache_upkeep.settings_of(words or [])
        freed = {"freed_bytes": cache_upkeep.clear(settings)} if clear else {}
        found = cache_upkeep.listing(settings) | freed
        print(json.dumps(found) if as_json else "\n".join(_cache_lines(found)))
        return
    filled = stillhouse.cache(recipe_from_words(words or [], output="unused"))
    if as_json and leads():
        print(json.dumps(filled))


def _cache_lines(found: dict[str, Any]) -> Iterator[str]:
    if "freed_bytes" in found:
        yield f"Freed {found['freed_bytes'] / 1e6:,.1f} MB."
    for item in found["items"]:
        when = "in use" if item["in_use"] else item["last_used"][:16].replace("T", " ")
        yield f"{item['bytes'] / 1e6:10,.1f} MB  {when:16}  {item['kind']}{': ' * bool(item['name'])}{item['name']}"
    yield f"{found['bytes'] / 1e6:10,.1f} MB in {found['folder']}, of at most {found['max_gb']:g} GB"


@app.command()
def demo(output: Annotated[Path, typer.Option(help="Where the demo's data and run go.")] = Path("runs/demo")) -> None:
    """Halve an embedding model with one `distill` command, and judge it. About eight minutes on two cores."""
    from stillhouse.cli.distill import show_verdict
    from stillhouse.demo.run import run_demo

    show_verdict(run_demo(output))
