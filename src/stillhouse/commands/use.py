"""`load` and `predict`: a model or an adapter at work, with the settings that it was trained under."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from stillhouse.commands.surroundings import command
from stillhouse.config.loading import Overrides, flat_overrides, flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.data.in_memory import data_files
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.engines.world import choose_device
from stillhouse.errors import InputError
from stillhouse.models.loading import PRESETS
from stillhouse.run.checkpoint import run_holding
from stillhouse.tasks import Task
from stillhouse.tasks.inputs import Verbatim, names_rows
from stillhouse.tasks.text.predicting import Decoding, predict_replies
from stillhouse.tasks.text.task import Text
from stillhouse.training.build import resolve_run
from stillhouse.training.metadata import COLUMNS, saved_settings
from stillhouse.training.snapshots import model_location

if TYPE_CHECKING:
    from stillhouse.tasks.speech.task import Speech

# The keys that bear on a command that reads a model, or rows for it.
LOADING = ("model.revision", "model.attention", "model.trust_remote_code")
ROWS = ("data.*", "model.head", "head.*", "speech.*", "vision.*", "masked.*")
RUNNING = (*LOADING, "model.adapter*", "model.quantize", "model.config.*", "train.batch_size")
PREDICT = (*RUNNING, *ROWS, "engine.*", "cache.*", "train.micro_batch_*", "train.seed")
SERVED = (
    *("model.url", "server.*", "data.columns.*", "data.task", "data.tasks.*.prompt", "data.max_unusable"),
    *("vision.max_pixels", "vision.max_frames", "vision.fps", "vision.folders", "vision.horizon"),
)
TRAINING = (
    "data.validation_share",
    "data.mix_share",
    "data.curriculum",
    "speech.spec_augment",
    "speech.timestamps",
    "speech.previous_text",
)


class LoadedModel:
    """From `load`. Call it with one input for one output, or with a list, a DataFrame or a Dataset for a list.

    An input is a text, a chat (a list of messages), a row (a mapping), or a file as a `pathlib.Path`. A classifier's
    outputs are texts that also have `fields`, such as the probabilities. `model` is transformers' own.
    """

    def __init__(self, task: Task, model: Any) -> None:
        self._task, self.model, self.tokenizer = task, model, task.tokenizer

    def __call__(self, inputs: Any, *, max_new_tokens: int = 256, **decoding: Any) -> Any:
        """`decoding` may have `system`, `temperature`, `top_p` and `seed` or, for speech, `beams` and `subtitles`."""
        with command("predict"), _as_words(inputs, Verbatim) as words:
            outputs = [output for _, output in self.answers(words, max_new_tokens, Decoding(**decoding))]
        is_table = isinstance(inputs, Path) and names_rows(str(inputs))
        return outputs[0] if _is_one(inputs) and len(outputs) == 1 and not is_table else outputs

    @property
    def converses(self) -> bool:
        """It takes chats, and is not set to one task."""
        return isinstance(self._task, Text) and self._task.prompts_as_chat and not self._task.recipe.data.task

    @torch.no_grad()
    def answers(self, inputs: Sequence[str], max_new_tokens: int, decoding: Decoding) -> Iterator[tuple[str, str]]:
        _check_decoding(self._task, max_new_tokens, decoding)
        if isinstance(self._task, Text):
            yield from predict_replies(self._task, self.model, inputs, max_new_tokens, decoding)
        elif self._task.name == "speech":
            speech = cast("Speech", self._task)
            yield from speech.predict(self.model, inputs, max_new_tokens, decoding.beams, decoding.subtitles)
        else:
            yield from self._task.predict(self.model, inputs, max_new_tokens)


def load(model: str | Path, overrides: Overrides = ()) -> LoadedModel:
    """Loads a hub id, or a model, adapter, run or `distill` folder, once, to be called many times."""
    with command("predict"):
        return _loaded(resolve_run(recipe_for("predict", model, overrides, PREDICT)).task)


def predict(
    model: str | Path,
    inputs: Any,
    overrides: Overrides = (),
    *,
    max_new_tokens: int = 256,
    system: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    beams: int = 1,
    subtitles: str | None = None,
) -> list[str]:
    """The model's output for each input: a text, a chat, a row, or each row of a file, a DataFrame or a Dataset.

    For a speech model, `subtitles` is "srt" or "vtt", and each output is then the content of such a file.
    """
    decoding = Decoding(system, temperature, top_p, seed, beams, subtitles)
    with _as_words(inputs, str) as words:
        return [output for _, output in predictions(model, words, overrides, max_new_tokens, decoding)]


def predictions(
    model: str | Path, inputs: Sequence[str], overrides: Overrides, max_new_tokens: int, decoding: Decoding
) -> Iterator[tuple[str, str]]:
    with command("predict"):
        recipe = recipe_for("predict", model, overrides, PREDICT)
        with join_world(recipe) as world:
            task = resolve_run(recipe).task
            _check_decoding(task, max_new_tokens, decoding)
            yield from _loaded(task, world.device).answers(inputs, max_new_tokens, decoding)


def _loaded(task: Task, device: torch.device | None = None) -> LoadedModel:
    engine = task.recipe.engine
    model = task.load_frozen(task.student, DTYPES[engine.precision])
    return LoadedModel(task, model.to(device or choose_device(engine.device)))


def _check_decoding(task: Task, max_new_tokens: int, decoding: Decoding) -> None:
    if max_new_tokens < 1:
        raise InputError("max_new_tokens must be at least 1.")
    if (decoding.system or decoding.temperature) and not isinstance(task, Text):
        flag = "--system" if decoding.system else "--temperature"
        raise InputError(f"{flag} does not apply to a {task.name} model. Remove it.")
    if (decoding.beams > 1 or decoding.subtitles) and task.name != "speech":
        what = "Subtitles are" if decoding.subtitles else "--beams is"
        raise InputError(f"{what} for speech models, and this is a {task.name} model. Remove the flag.")


def _is_one(inputs: Any) -> bool:
    """A list of messages is one chat."""
    is_chat = isinstance(inputs, list) and inputs and all(isinstance(one, Mapping) and "role" in one for one in inputs)
    return isinstance(inputs, str | os.PathLike | Mapping) or bool(is_chat)


@contextmanager
def _as_words(inputs: Any, text: type[str]) -> Iterator[list[str]]:
    """As the command line gives them: texts and files' names. Anything else goes into a temporary file."""
    inputs = [inputs] if _is_one(inputs) else inputs
    if isinstance(inputs, Iterable) and not any(hasattr(inputs, name) for name in ("columns", "column_names")):
        inputs = list(inputs)
        if not any(isinstance(one, Mapping | list) for one in inputs):
            yield [
                one if isinstance(one, Verbatim) else (str if isinstance(one, os.PathLike) else text)(one)
                for one in inputs
            ]
            return
    with data_files(inputs) as names:
        yield names


def recipe_for(
    command: str, model: str | Path, overrides: Overrides, read: Sequence[str], served: Sequence[str] = ()
) -> Recipe:
    """The model's saved settings, and the overrides. One that the command does not `read` is refused.

    A command that takes `model.url` names the keys that it then reads in `served`.
    """
    if flat_overrides(overrides).get("model.url"):
        if not served:
            raise InputError(f"model.url: {command} needs the model's weights. Name a local model, and remove the key.")
        name, kept, read = str(model), {}, served
    elif str(model) in PRESETS and not Path(model).is_dir():
        raise InputError(f"MODEL: the preset {model} has no weights. Train it, and name that run's folder.")
    else:
        name = model_location(f"./{model}" if str(model) in PRESETS else str(model), "MODEL")
        revision = load_recipe({"model.name": name}, overrides).model.revision
        patterns = [key for kind in Task.known for key in kind.kept_keys]
        kept = saved_settings(name, patterns + [COLUMNS] * (command == "predict"), revision)
    given = flatten(load_recipe({"model.name": name}, overrides).model_dump(exclude_unset=True))
    for key in (key for key, value in given.items() if value is not None and (key, value) != ("model.name", name)):
        if key.endswith((".train", ".validation", ".mix")) or key.startswith("data.validation."):
            raise InputError(f"{key} does not apply to {command}. Name the data as an argument, or with --data.")
        if key.endswith(".max_new_tokens") and command in ("predict", "label"):
            raise InputError(f"{key} does not apply to {command}. Use --max-new-tokens.")
        if key in TRAINING or not any(fnmatchcase(key, pattern) for pattern in read):
            raise InputError(f"{key} does not apply to {command}. Remove it, or see `stillhouse {command} --help`.")
    recipe = load_recipe(kept | {"model.name": name}, overrides)
    others = {"model.adapter": recipe.model.adapter, "teacher.name": recipe.teacher and recipe.teacher.name}
    checkpoints = {key: one for key, one in others.items() if one and run_holding(Path(one).resolve())}
    return recipe.updated({key: model_location(one, key) for key, one in checkpoints.items()})
