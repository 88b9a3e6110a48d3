"""`model.head=auto`: the head follows from the checkpoint and the first rows of the data."""

import logging
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

from stillhouse.config.loading import load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.data.columns import renamed, without
from stillhouse.data.records import Record
from stillhouse.data.sources import open_source
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.saved_head import saved_head
from stillhouse.tasks.heads.columns import Table
from stillhouse.tasks.heads.sources import class_folders

log = logging.getLogger(__name__)

SAMPLE_ROWS = 256
NAMES = {"classify": "a classifier", "regress": "a regressor", "tag": "a tagger", "embed": "an embedding model"}
NAMES["pairs"] = "a base-pair model"
# With one of these in `data.columns`, the user has said that the rows are labelled.
LABEL_FIELDS = {"label", "tags", "spans", "text_pair", "passage", "structure"}


def medium_of(config: Any) -> str:
    if config.model_type == "whisper":
        return "audio"
    return "image" if type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING else "text"


def choose_head(recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> str:
    if recipe.model.head != "auto":
        return recipe.model.head
    own = saved_head(student).head
    if recipe.data.mode != "auto" or hasattr(student.config, "vision_config"):
        return "language"
    if not student.trains or (own == "language" and _translates(student.config)):
        return own
    if _resumes_language_run(recipe):
        return "language"
    teacher_head = saved_head(teacher).head if teacher else "language"
    if teacher_head != "language":
        head, reason = teacher_head, "the teacher is one"
    else:
        head, reason = _head_of_rows(recipe, student.config, own)
    if head != "language":
        log.info(f"model.head={head}: training {NAMES[head]}, as {reason}.")
    return head


def _translates(config: Any) -> bool:
    """Such a model's rows have a source and a target, which is no label."""
    return bool(getattr(config, "is_encoder_decoder", False)) and medium_of(config) == "text"


def _head_of_rows(recipe: Recipe, config: Any, own: str) -> tuple[str, str]:
    data, medium = recipe.data, medium_of(config)
    named = data.train[0] if isinstance(data.train, list) else data.train
    spec = named or next((task.train for task in data.tasks.values() if task.train), "")
    has_choice = own == "language" and medium != "image"
    folders = class_folders(spec, "data.train", "train", medium)
    if folders and (not has_choice or (medium == "audio" and not folders.has_transcripts())):
        return "classify", f"{spec} has a folder for each class"
    try:
        rows = [
            row for row in islice(open_source(spec, "data.train").records(), SAMPLE_ROWS) if isinstance(row, Record)
        ]
    except InputError:  # the task reads the data too, knows more layouts, and says what is wrong
        rows = []
    if not rows:
        return "classify" if medium == "image" else own, "the model is one"
    table = Table([without(renamed(row, data.columns), data.ignore).fields for row in rows], rows[0].file, medium)
    if has_choice and not (table.is_labelled() or table.is_retrieval() or data.columns.keys() & LABEL_FIELDS):
        for name in table.possible_labels()[:1]:
            log.warning(
                f"A language model is trained, so the column '{name}' is not read. To predict it, set "
                f"data.columns.label={name}. To train a language model without this warning, set model.head=language."
            )
        return "language", ""
    if (head := table.head(embeds=own == "embed")) is None:
        return "classify" if own == "language" else own, "the model is one"
    if head == "tag" and table.has_structures() and isinstance(config, RnaConfig) and own != "tag":
        head = "pairs"
    columns = table.columns(head)
    read = [data.columns.get(name, name) for name in (*columns.inputs, *columns.labels)]
    return head, f"the rows have {' and '.join(map(repr, read))}"


def _resumes_language_run(recipe: Recipe) -> bool:
    """A run with a head has that in its recipe. Before there were heads, labelled rows trained a language model."""
    folder = Path(recipe.output or "")
    begun = recipe.output and (any(folder.glob("checkpoints/step-*")) or (folder / "model").exists())
    return (
        bool(begun) and (folder / "recipe.yaml").is_file() and load_recipe(folder / "recipe.yaml").model.head == "auto"
    )
