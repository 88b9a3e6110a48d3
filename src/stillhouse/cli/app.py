"""The application that the commands join, and what their arguments share."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

app = typer.Typer(
    help="Pretrain, fine-tune and distil models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, or a model, adapter or run folder.")]
SECTIONS = "model|teachers?|lora|data|loss|train|optim|engine|cache|track|server|text|speech|vision|masked"
KEY = re.compile(rf"({SECTIONS})\.[\w.-]+=")
Words = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml] [key=value ...]")]
Keys = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Choices = Annotated[str | None, typer.Option(metavar="A,B,... | FILE", help="The answers that are allowed.")]
Schema = Annotated[str | None, typer.Option(metavar="FILE", help="A JSON Schema that answers must fit.")]
Examples = Annotated[str | None, typer.Option(metavar="FILE", help="Rows with answers, which only the teacher sees.")]
Judge = Annotated[str | None, typer.Option(metavar="NAME", help="A served model that judges open answers.")]
JudgeUrl = Annotated[str | None, typer.Option(metavar="URL", help="The base address of the judge's server.")]


def leads() -> bool:
    return os.environ.get("RANK", "0") in ("", "0")


@contextmanager
def importing_torch() -> Iterator[None]:
    """The garbage collector would spend a second on the modules' objects, which live as long as the process."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


def for_api(context: typer.Context) -> dict[str, Any]:
    """A command's arguments, for the Python function that takes them under the same names."""
    arguments = {name: value for name, value in context.params.items() if name != "as_json"}
    return arguments | {"overrides": arguments["overrides"] or ()}
