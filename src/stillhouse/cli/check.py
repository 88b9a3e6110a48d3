"""The `check` command."""

import json
from typing import Annotated

import typer

from stillhouse.cli.app import Words, app, importing_torch, leads


@app.command(context_settings={"ignore_unknown_options": True})
def check(
    words: Words = None,
    examples: Annotated[int, typer.Option(min=0, help="How many examples to show, besides one of each task.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every skipped row.")] = False,
) -> None:
    """Show what train would do, and what it would cost. Takes train's arguments, and leaves no run behind.

    It reads all the data, marks the trained tokens in some examples, lists the rows that would be skipped or cut,
    and makes real updates to estimate memory, time and disk.
    """
    from stillhouse.checking.display import Display
    from stillhouse.config.flags import recipe_from_words

    recipe = recipe_from_words(words or [])

    with importing_torch():
        from stillhouse.commands.check import findings

    found, display = {}, Display()
    for name, section in findings(recipe, (), examples):
        found[name] = section
        if leads() and not as_json:
            display.show(name, section)
    if leads() and as_json:
        print(json.dumps(found))
