"""Writes keys.md from the recipe's schema: python docs/make_keys.py"""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from stillhouse.config.loading import keys

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """# Recipe keys

Each key can stand in the YAML file or be an override; see [commands.md](commands.md#recipes). An empty default
means that the key is unset or derived, and the run's `recipe.yaml` shows what it became. `*` stands for a name of
yours, or a place in a list. `python docs/make_keys.py` writes this page from the schema.
"""


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
    meaning = " ".join((field.description or "").split())
    kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    choices = [choice for kind in kinds for choice in get_args(kind)]
    if len(choices) > 1 and not all(f"`{choice}`" in meaning for choice in choices):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {'' if default in ('`null`', '`[]`', '`{}`') else default} | {meaning} |\n"


def page() -> str:
    text = INTRODUCTION
    for section, members in groupby(keys(), lambda pair: pair[0].split(".")[0] if "." in pair[0] else "Top level"):
        text += f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(row(key, field) for key, field in members)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
