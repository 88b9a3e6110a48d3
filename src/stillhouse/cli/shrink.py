"""The `shrink` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import stillhouse
from stillhouse.cli.app import AsJson, Keys, Model, app, for_api


def _by_hand(help: str, *switch: str) -> Any:
    return typer.Option(*switch, metavar=None if switch else "N", help=help, rich_help_panel="By hand")


@app.command()
def shrink(
    context: typer.Context,
    model: Model,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the student.")],
    overrides: Keys = None,
    size: Annotated[
        str | None, typer.Option(metavar="S", help="A share of the parameters, such as 0.6, or a count, such as 80M.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Rows like those that the student is for. Several files get equal shares."),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="How many tokens of --data the refit sees.")] = 65536,
    examples: Annotated[int, typer.Option(metavar="N", help="How many examples damage is measured on.")] = 16,
    window: Annotated[
        int | None, typer.Option(metavar="SECONDS", help="Shorten Whisper's window, for short clips.")
    ] = None,
    layers: Annotated[int | None, _by_hand("How many layers stay.")] = None,
    ffn_width: Annotated[int | None, _by_hand("How many neurons stay in each feed-forward block.")] = None,
    heads: Annotated[int | None, _by_hand("How many attention heads stay in each layer.")] = None,
    experts: Annotated[int | None, _by_hand("How many experts stay in each layer.")] = None,
    vocabulary: Annotated[int | None, _by_hand("How many tokens stay.")] = None,
    encoder: Annotated[bool, _by_hand("These sizes are for the audio or vision encoder.", "--encoder")] = False,
    refit: Annotated[bool, _by_hand("Refit after --layers or --ffn-width, as --size does.", "--refit")] = False,
    as_json: AsJson = False,
) -> None:
    """Prune a model to a size, and refit what stays.

    --size divides the cut between vocabulary, feed-forward width, heads, experts and layers by measured damage.
    Without --data, a language model is pruned on text that it writes itself. Distil into the student with `train`.
    """
    found = stillhouse.shrink(**for_api(context))
    if as_json:
        print(json.dumps(found))
        return
    for name, value in found.items():
        print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
