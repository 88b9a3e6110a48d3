"""The commands that train."""

from pathlib import Path
from typing import Annotated

import typer

from stillhouse.cli.app import Words, app


@app.command(context_settings={"ignore_unknown_options": True})
def train(words: Words = None) -> None:
    """Pretrain, fine-tune or distil. The same command again resumes.

    model.name, data.train and output are enough. Add teacher.name to distil, and lora.rank for LoRA.
    engine.ranks=N starts N ranks; torchrun and the deepspeed launcher work too, and so do the usual flags of
    DeepSpeed scripts, such as --model_name_or_path and --ds_zero_stage.
    """
    from stillhouse.commands.ranks import launch, needs_launch
    from stillhouse.config.flags import recipe_from_words
    from stillhouse.terminal import show_notices

    show_notices()
    recipe = recipe_from_words(words or [])
    if needs_launch(recipe):  # here too, so that the process which only waits does not hold torch
        launch(recipe)
        return

    from stillhouse.commands.train import train

    train(recipe)


@app.command(context_settings={"ignore_unknown_options": True})
def cache(words: Words = None) -> None:
    """Fill the cache ahead of training: the teacher's rows, and a frozen encoder's or vision tower's output.

    It takes train's arguments. With a full cache, training never loads the teacher's body.
    """
    from stillhouse.config.flags import recipe_from_words
    from stillhouse.terminal import show_notices

    show_notices()
    recipe = recipe_from_words(words or [], output="unused")

    from stillhouse.commands.cache import cache

    cache(recipe)


@app.command()
def demo(output: Annotated[Path, typer.Option(help="Where the demo's data and run go.")] = Path("runs/demo")) -> None:
    """Distil a pretrained teacher into a smaller student, and compare them. About five minutes on two cores."""
    from stillhouse.demo.run import run_demo

    run_demo(output)
