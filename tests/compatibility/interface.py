"""What programs may rely on, a line for each promise. `python -m tests.compatibility.interface` lists new ones."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic_core import to_jsonable_python

import stillhouse
from stillhouse.cli import app
from stillhouse.commands.export import FORMATS
from stillhouse.config import flags
from stillhouse.config.loading import keys
from stillhouse.losses.divergences import Divergence

LISTED = Path(__file__).with_suffix(".txt")


def python():
    for name in stillhouse.__all__:
        value = getattr(stillhouse, name)
        if dataclasses.is_dataclass(value):
            yield from (f"class {name} has {field.name}" for field in dataclasses.fields(value))
        elif inspect.isclass(value):
            yield f"class {name}({value.__base__.__name__})"
        else:
            for place, one in enumerate(inspect.signature(value).parameters.values(), 1):
                kind = "keyword" if one.kind is one.KEYWORD_ONLY else f"argument {place}"
                yield f"function {name}, {kind}: {one.replace(annotation=one.empty)}"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for one in command.params:
            what = f"argument {arguments.index(one) + 1}" if one in arguments else " ".join(one.opts)
            default = "" if one.required else f" = {json.dumps(one.default, default=Path.as_posix)}"
            yield f"command {name}, {what}{' ...' * (one.nargs < 0)}{default}"
            if default and one in arguments:  # one that became optional can still be given
                yield f"command {name}, {what}{' ...' * (one.nargs < 0)}"
    for name, kind in FORMATS.items():
        yield f"command export, --format takes {name}"
        yield from (f"command export, --format {name} --quantize takes {one}" for one in kind.quantizations)
    for name in flags.TYPES:
        yield f"script flag --{name}" + (f" sets {flags.KEYS[name][0]}" if name in flags.KEYS else "")


def recipe_keys():
    for key, field in keys():
        yield f"key {key}" + ("" if field.is_required() else f" = {json.dumps(to_jsonable_python(field.default))}")
        for option in (field.annotation, *get_args(field.annotation)):
            yield from (f"key {key} takes {value}" for value in get_args(option) if get_origin(option) is Literal)
    yield from (f"key loss.divergence takes {name}" for name in Divergence.named)


def offered():
    return [*python(), *commands(), *recipe_keys()]


def listed():
    return LISTED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    new = [line for line in offered() if line not in listed()]
    with LISTED.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in new)
