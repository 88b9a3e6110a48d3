"""The commands that put a model to work."""

import json
from typing import Annotated

import typer

from stillhouse.cli.app import KEY, Model, app, leads
from stillhouse.errors import InputError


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
    if not leads():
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
