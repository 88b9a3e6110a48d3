"""Builds a Recipe from a YAML file and dotted overrides, with errors that name the key."""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from stillhouse.errors import InputError, first_line
from stillhouse.recipe.schema import Recipe

MAX_ALIASES = 100
MAX_VALUES = 100_000

RecipeLike = Recipe | Mapping[str, Any] | str | Path | None
Overrides = Mapping[str, Any] | Sequence[str]


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars (`1e-4` is a number; `no`, `010` and dates are not converted), and no duplicate keys."""

    yaml_implicit_resolvers: dict[str | None, list[Any]] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def load_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    """A checked recipe from a YAML file or a mapping, and overrides as `{"optim.lr": 1e-4}` or `["optim.lr=1e-4"]`."""
    tree: dict[str, Any] = {}
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(exclude_unset=True)
    elif isinstance(recipe, str | Path):
        recipe = _read(Path(recipe))
    for key, value in (recipe or {}).items():
        _assign(tree, str(key), value)
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        _assign(tree, key, value)
    tree.setdefault("model", {})
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        # A value that fits no member of a union is reported once for each member: keep the first.
        found = {_key(detail["loc"]): _explain(detail) for detail in reversed(error.errors())}
        raise InputError("\n".join(reversed(found.values()))) from None


def load_training_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    loaded = load_recipe(recipe, overrides)
    data = loaded.data
    if not (data.train or any(task.train for task in data.tasks.values())):
        raise InputError("data.train is required. Add it to the recipe, or pass data.train=...")
    if not loaded.output:
        raise InputError("output is required. Add it to the recipe, or pass output=...")
    validates = data.validation or data.validation_share != 0 or any(task.validation for task in data.tasks.values())
    if not validates and (loaded.train.patience or loaded.train.best_by != "loss"):
        raise InputError("train.patience and train.best_by need validation. Set data.validation, or remove them.")
    return loaded


def keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key. `*` stands for a name or a position of the user's."""
    for name, field in section.model_fields.items():
        options = (field.annotation, *get_args(field.annotation))
        inner = next((option for option in options if isinstance(option, type) and issubclass(option, BaseModel)), None)
        if inner is None:
            yield prefix + name, field
        else:
            yield from keys(inner, f"{prefix}{name}.{'*.' if get_origin(field.annotation) in (dict, list) else ''}")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def dump_recipe(recipe: Recipe) -> str:
    dumper = type("Dumper", (yaml.SafeDumper,), {})  # also quotes what `_Loader` would read as a number
    for tag, pattern in _Loader.yaml_implicit_resolvers[None]:
        dumper.add_implicit_resolver(tag, pattern, None)  # type: ignore[attr-defined]
    return yaml.dump(recipe.model_dump(mode="json"), Dumper=dumper, sort_keys=False, allow_unicode=True)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = path.expanduser().read_bytes()
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, _Loader)) > MAX_ALIASES:
            raise InputError(f"{path}: more than {MAX_ALIASES} YAML aliases. Write the values out.")
        tree = yaml.load(content, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Overrides are key=value.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML recipe ({first_line(error)}). Save it as UTF-8 text.") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} is not a recipe: it must be a mapping of keys, such as `model:` and `data:`.")
    pending: list[Any] = [tree]
    for _ in range(MAX_VALUES):
        if not pending:
            return tree or {}
        value = pending.pop()
        pending.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    raise InputError(f"{path} expands to more than {MAX_VALUES:,} values. Check its YAML aliases.")


def _split(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"'{override}' is not an override. Write key=value, such as optim.lr=1e-4.")
    key = key.removeprefix("--")
    structured = text.startswith(("[", "{", '"', "'")) and text.endswith(("]", "}", '"', "'"))
    if not structured and not re.fullmatch(r"[\w.+~-]*", text):
        return key, text  # a path or a sentence, whose `#` or `: ` is not YAML
    try:
        return key, yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{key}: cannot read '{text}' ({first_line(error)}). Check its brackets.") from None


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    if isinstance(value, Mapping) and last in Recipe.model_fields and isinstance(tree.get(last), dict):
        tree[last].update(copy.deepcopy(value))
    else:
        tree[last] = str(value) if isinstance(value, Path) else copy.deepcopy(value)


def _key(location: tuple[int | str, ...]) -> str:
    """The dotted key of a pydantic error, without the names of union members."""
    parts = [str(part) for part in location]
    return ".".join(part for part in parts if not re.search(r"\[|^(bool|str|int|float|constrained-\w+)$", part))


def _explain(detail: Mapping[str, Any]) -> str:
    key = _key(detail["loc"])
    if detail["type"] == "extra_forbidden":
        if isinstance(detail["input"], dict):
            key = next(iter(flatten(detail["input"], f"{key}.")), key)
        known = [name for name, _ in keys()]
        same_ending = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
        nearest = difflib.get_close_matches(key, same_ending or known, n=1, cutoff=0)
        return f"Unknown key {key}. Did you mean {nearest[0]}?"
    if detail["type"] == "missing":
        return f"{key} is required. Add it to the recipe, or pass {key}=..."
    if detail["type"] == "model_type":
        example = next((name for name, _ in keys() if name.startswith(f"{key}.")), key)
        return f"{key} is a section, not a value. Set a key in it, such as {example}."
    if detail["type"] == "value_error":
        return f"{key or 'Recipe'}: {detail['ctx']['error']}."
    return f"{key}: {detail['msg']}, not {detail['input']!r}."
