"""The command line. Each command imports its work when it runs, so that `--help` never waits for torch."""

import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from stillhouse.errors import InputError, Interrupted, StillhouseError

app = typer.Typer(
    help="Pretrain, fine-tune and distil models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, or a model, adapter or run folder.")]
KEY = re.compile(r"(model|teacher|lora|data|loss|train|optim|engine|cache|speech|vision|masked)\.[\w.-]+=")


@app.command(context_settings={"ignore_unknown_options": True})
def train(words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml] [key=value ...]")] = None) -> None:
    """Pretrain, fine-tune or distil. The same command again resumes.

    model.name, data.train and output are enough. Add teacher.name to distil, and lora.rank for LoRA.
    engine.ranks=N starts N ranks; torchrun and the deepspeed launcher work too, and so do the usual flags of
    DeepSpeed scripts, such as --model_name_or_path and --ds_zero_stage.
    """
    from stillhouse.commands.ranks import launch, needs_launch
    from stillhouse.recipe.flags import recipe_from_words
    from stillhouse.terminal import show_notices

    show_notices()
    recipe = recipe_from_words(words or [])
    if needs_launch(recipe):  # here too, so that the process which only waits does not hold torch
        launch(recipe)
        return

    from stillhouse.commands.train import train

    train(recipe)


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or hub data set.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model on data. With teacher.name=..., also give its distance from that teacher."""
    from stillhouse.commands.use import evaluate
    from stillhouse.recipe.loading import flatten
    from stillhouse.run.metrics import finite

    figures = finite(evaluate(model, data, overrides or []))
    if not _leads():
        return
    if as_json:
        print(json.dumps(figures))
        return
    for name, value in flatten(figures).items():
        for item in value if isinstance(value, list) else [value]:
            print(f"{name}: {item:.4f}" if isinstance(item, float) else f"{name}: {item}")


@app.command()
def predict(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT ... [key=value ...]", help="Prompts or files.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an output.")] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per input.")] = False,
) -> None:
    """Print a model's greedy output for each input."""
    from stillhouse.commands.use import predictions

    overrides = [word for word in inputs if KEY.match(word)]
    inputs = [word for word in inputs if not KEY.match(word)]
    if not inputs:
        raise InputError("predict needs at least one input after the model.")
    for number, output in enumerate(predictions(model, inputs, overrides, max_new_tokens)):
        given = inputs[min(number, len(inputs) - 1)]
        print(json.dumps({"input": given, "output": output}) if as_json else output, flush=True)


@app.command()
def demo(output: Annotated[Path, typer.Option(help="Where the demo's data and run go.")] = Path("runs/demo")) -> None:
    """Distil a pretrained teacher into a smaller student, and compare them. About five minutes on two cores."""
    from stillhouse.demo.run import run_demo

    run_demo(output)


def _leads() -> bool:
    return os.environ.get("RANK", "0") in ("", "0")


def main() -> None:
    words = sys.argv[1:]
    if len(words) > 1 and re.match(r"--local[_-]rank=", words[0]):  # launchers put it before the command
        words = [words[1], words[0], *words[2:]] if words[1] == "train" else words[1:]
    if not _leads():
        logging.disable(logging.WARNING)
    try:
        app(words, prog_name="stillhouse")
    except Interrupted as stop:
        if _leads():
            print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except StillhouseError as error:
        where = "" if _leads() else f" on rank {os.environ['RANK']}"  # it may be the only one that has this error
        print(f"Error{where}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
