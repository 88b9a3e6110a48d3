"""Builds a Recipe from a YAML file and dotted overrides, with errors that name the key."""

import copy
import difflib
import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from stillhouse.config import syntax
from stillhouse.config.foreign import advice
from stillhouse.config.schema import Recipe
from stillhouse.credentials import SECRET_NAME, scrubber
from stillhouse.errors import InputError

log = logging.getLogger(__name__)

RecipeLike = Recipe | Mapping[str, Any] | str | Path | None
Overrides = Mapping[str, Any] | Sequence[str]


def load_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    """A checked recipe from a YAML file or a mapping, and overrides as `{"optim.lr": 1e-4}` or `["optim.lr=1e-4"]`."""
    tree: dict[str, Any] = {}
    places: dict[str, str] = {}
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(exclude_unset=True)
    elif isinstance(recipe, str | Path):
        recipe, places = _read(Path(recipe))
    for key, value in (recipe or {}).items():
        assign(tree, str(key), value)
    _forget_replaced_models(tree, flat_overrides(overrides))
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        assign(tree, key, value)
        places = {name: place for name, place in places.items() if not f"{name}.".startswith(f"{key}.")}
    tree.setdefault("model", {})
    _refuse_credentials(tree, places)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        # A value that fits no member of a union is reported once for each member: keep the first.
        found = {_key(detail["loc"]): _explain(detail) for detail in reversed(error.errors())}
        raise InputError("\n".join(places.get(key, "") + found[key] for key in reversed(found))) from None


def load_training_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    loaded = load_recipe(recipe, overrides)
    data = loaded.data
    if not (data.train or any(task.train for task in data.tasks.values())):
        raise InputError("data.train is required. Add it to the recipe, or pass data.train=...")
    if loaded.model.url:
        raise InputError(
            "model.url: a model behind a server cannot be trained. Name a local model, and remove the key."
        )
    if loaded.teacher and loaded.teacher.url:
        raise InputError(
            "teacher.url: a server cannot be asked at every step. Write its answers with `stillhouse label --logprobs "
            "20` and train on those rows without a teacher, or use `stillhouse distill`."
        )
    if not loaded.output:
        raise InputError("output is required. Add it to the recipe, or pass output=...")
    overridden = overrides if isinstance(overrides, Mapping) else dict(map(_split, overrides))
    if isinstance(recipe, str | Path) and "output" not in overridden:
        _check_own_folder(Path(recipe), loaded.output)
    validates = data.validation or data.validation_share != 0 or any(task.validation for task in data.tasks.values())
    if not validates and (loaded.train.patience or loaded.train.best_by != "loss"):
        raise InputError("train.patience and train.best_by need validation. Set data.validation, or remove them.")
    return loaded


def is_trained_here(name: str) -> bool:
    """Whether it is a run, or a model that stillhouse saved."""
    return any(os.path.exists(os.path.expanduser(f"{name}/{file}")) for file in ("run.json", "stillhouse.json"))  # noqa: PTH110, PTH111


def _forget_replaced_models(tree: dict[str, Any], overrides: dict[str, Any]) -> None:
    """What a recipe says of one model does not pass to another that an override names."""
    _number_teachers(tree)
    teachers = tree["teachers"] if isinstance(tree.get("teachers"), dict) else {}
    for key, section, revision in (
        ("model.name", tree.get("model"), "revision"),
        ("model.adapter", tree.get("model"), "adapter_revision"),
        ("teacher.name", tree.get("teacher"), "revision"),
        *((f"teachers.{number}.name", one, "revision") for number, one in teachers.items()),
    ):
        name = key.rpartition(".")[2]
        if key not in overrides or not isinstance(section, dict) or section.get(name) in (None, str(overrides[key])):
            continue
        section.pop(revision, None)
        if key == "model.name" and section.get("init") == "random" and "model.init" not in overrides:
            if is_trained_here(str(overrides[key])):
                log.info("Starting from the weights of %s, in spite of the recipe's model.init=random.", overrides[key])
                section["init"], section["config"] = "pretrained", {}
            else:
                log.warning("The recipe sets model.init=random, so %s gives only its shape.", overrides[key])


def _check_own_folder(file: Path, output: str) -> None:
    """The recipe.yaml of a run that was copied or moved still names the old folder."""
    folder = file.resolve().parent
    is_a_runs = file.resolve().name == "recipe.yaml" and (folder / "run.json").exists()
    if is_a_runs and Path(output).expanduser().resolve() != folder:
        raise InputError(
            f"{file} is in the run {folder}, but its output is {output}. If the run was copied or moved, add "
            f"{shlex.quote(f'output={folder}')} to go on with it. To train elsewhere, give that folder as output=..."
        )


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


def flat_overrides(overrides: Overrides) -> dict[str, Any]:
    """As a mapping in which a section's keys are dotted, for a command that handles some of them itself."""
    flat: dict[str, Any] = {}
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        is_section = key in Recipe.model_fields and isinstance(value, Mapping) and value
        flat |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
    return flat


def dump_recipe(recipe: Recipe) -> str:
    return syntax.dump(recipe.model_dump(mode="json"))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's sections, however it mixes dotted and nested keys, and each key's place for messages."""
    content, lines = syntax.read_file(path)
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a recipe: it must be a mapping of keys, such as `model:` and `data:`.")
    places = {key: f"{path}, line {line}: " for key, line in lines.items()}

    def join(ours: dict[str, Any], theirs: dict[str, Any], prefix: str, place: str) -> None:
        for name, value in theirs.items():
            if name not in ours:
                ours[name] = copy.deepcopy(value)
            elif isinstance(value, dict) and isinstance(ours[name], dict):
                join(ours[name], value, f"{prefix}{name}.", place)
            else:
                raise InputError(f"{place}the key '{prefix}{name}' appears twice, dotted and nested. Remove one.")

    tree: dict[str, Any] = {}
    for key, value in (content or {}).items():
        if key.count(".") > syntax.MAX_NESTING:
            raise InputError(f"{path}: a key is nested more than {syntax.MAX_NESTING} levels deep.")
        branch: dict[str, Any] = {}
        if value is not None or key not in Recipe.model_fields:  # a section whose keys are all commented out
            assign(branch, key, value)
        join(tree, branch, "", places.get(key, f"{path}: "))
    return tree, places


def _refuse_credentials(tree: dict[str, Any], places: dict[str, str]) -> None:
    """A recipe is saved, compared and passed on, so the one safe place for a credential is outside it."""
    scrub = scrubber()
    for key, value in flatten(tree).items():
        named = key.startswith("engine.deepspeed_config.") and SECRET_NAME.search(key) and value
        if named or scrub(text := f"{key} {value}") != text:
            raise InputError(
                f"{places.get(key, '')}{scrub(key)} holds a token, key or login, which would be saved with the run. "
                "Remove it, and use `hf auth login` or the environment: HF_TOKEN, OPENAI_API_KEY, WANDB_API_KEY, "
                "COMET_API_KEY."
            )


def _split(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"'{override}' is not an override. Write key=value, such as optim.lr=1e-4.")
    key = key.removeprefix("--")
    structured = text.startswith(("[", "{", '"', "'")) and text.endswith(("]", "}", '"', "'"))
    if not structured and not re.fullmatch(r"[\w.+~-]*", text):
        return key, text  # a path or a sentence, whose `#` or `: ` is not YAML
    return key, syntax.read_value(text, key)


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    if parents[:1] == ["teachers"]:
        _number_teachers(tree)
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    if isinstance(value, Mapping) and last in Recipe.model_fields and isinstance(tree.get(last), dict):
        tree[last].update(copy.deepcopy(value))
    else:
        tree[last] = str(value) if isinstance(value, Path) else copy.deepcopy(value)


def _number_teachers(tree: dict[str, Any]) -> None:
    """So that `teachers.1.weight` reaches one of a list, and leaves the others."""
    if isinstance(tree.get("teachers"), list):
        tree["teachers"] = {str(number): one for number, one in enumerate(tree["teachers"])}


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
        if not same_ending and (remedy := advice(key.split(".")[-1])):
            return f"Unknown key {key}. {remedy}"
        nearest = difflib.get_close_matches(key, same_ending or known, n=1, cutoff=0)
        return f"Unknown key {key}. Did you mean {nearest[0]}?"
    if detail["type"] == "missing":
        return f"{key} is required. Add it to the recipe, or pass {key}=..."
    if detail["type"] == "model_type":
        starred = re.sub(r"^(data\.(tasks|curriculum)|teachers)\.[^.]+", r"\1.*", key)
        example = next((key + name[len(starred) :] for name, _ in keys() if name.startswith(f"{starred}.")), key)
        return f"{key} is a section, not a value. Set a key in it, such as {example}."
    if detail["type"] == "value_error":
        return f"{key or 'Recipe'}: {detail['ctx']['error']}."
    return f"{key}: {detail['msg']}, not {detail['input']!r}."
