"""Which head a checkpoint or an adapter was saved with, as far as its files say."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillhouse.models.embedding import Embedding, read_embedding
from stillhouse.models.files import optional_file
from stillhouse.models.loading import PRESETS, ModelSource, explained

ARCHITECTURES = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify",
    "ForAudioClassification": "classify",
    "ForTokenClassification": "tag",
    "ForBasePairs": "pairs",
}
HEADS = ("classify", "regress", "tag", "embed", "pairs")
GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
PEFT_TASKS = {"SEQ_CLS": "classify", "TOKEN_CLS": "tag"}


@dataclass
class SavedHead:
    head: str = "language"
    labels: list[str] = field(default_factory=list)  # transformers' stand-in LABEL_3 is "3" here
    multi_label: bool = False


def saved_head(source: ModelSource) -> SavedHead:
    """An adapter has no configuration of its own, so its labels are among the settings that were saved with it."""
    if source.adapter and (settings := saved_keys(source)).get("model.head") in HEADS:
        return SavedHead(
            settings["model.head"], settings.get("head.labels") or [], bool(settings.get("head.multi_label"))
        )
    config, architecture = source.config, (source.config.architectures or [""])[0]
    head = next((head for ending, head in ARCHITECTURES.items() if architecture.endswith(ending)), None)
    if head is None:
        if source.adapter and (task := _read(source, "adapter_config.json").get("task_type")) in PEFT_TASKS:
            return SavedHead(PEFT_TASKS[task])
        return SavedHead("embed" if not architecture.endswith(GENERATES) and saved_embedding(source) else "language")
    kind = getattr(config, "problem_type", None)
    if head == "classify" and (kind == "regression" or (config.num_labels == 1 and kind is None)):
        return SavedHead("regress")
    labels = [re.sub(r"^LABEL_(?=\d+$)", "", str(name)) for _, name in sorted(config.id2label.items())]
    return SavedHead(head, labels, kind == "multi_label_classification")


def saved_embedding(source: ModelSource) -> Embedding | None:
    if source.base in PRESETS or Path(source.base).is_file():
        return None
    with explained(f"{source.key}.name", source.base):
        return (read_embedding(source.adapter) if source.adapter else None) or read_embedding(source.base)


def saved_keys(source: ModelSource) -> dict[str, Any]:
    """The recipe keys in the model's `stillhouse.json`."""
    return _read(source, "stillhouse.json").get("settings", {})


def _read(source: ModelSource, file: str) -> dict[str, Any]:
    name = source.adapter or source.base
    with explained(f"{source.key}.name", name):
        return json.loads(path.read_bytes()) if (path := optional_file(name, file)) else {}
