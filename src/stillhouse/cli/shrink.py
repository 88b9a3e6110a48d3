"""The `shrink` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stillhouse.cli.app import AsJson, Keys, Model, app


@app.command()
def shrink(
    model: Model,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the student.")],
    overrides: Keys = None,
    layers: Annotated[int | None, typer.Option(metavar="N", help="How many layers stay.")] = None,
    ffn_width: Annotated[
        int | None, typer.Option(metavar="N", help="How many neurons stay in each feed-forward block.")
    ] = None,
    encoder: Annotated[bool, typer.Option("--encoder", help="Shrink Whisper's encoder, not its decoder.")] = False,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows like those to be trained on, to measure importance.")
    ] = None,
    examples: Annotated[int, typer.Option(metavar="N", help="How many examples are measured on.")] = 16,
    as_json: AsJson = False,
) -> None:
    """Make a student from a model's most important layers and neurons.

    Without --data, a language model is measured on text that it writes itself. Whisper and masked models then keep
    evenly spaced layers. The student needs distilling before it is of use.
    """
    from stillhouse.commands.shrink import shrink

    found = shrink(
        model,
        overrides or [],
        output=output,
        layers=layers,
        ffn_width=ffn_width,
        encoder=encoder,
        data=data,
        examples=examples,
    )
    if as_json:
        print(json.dumps(found))
        return
    for name, value in found.items():
        print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
