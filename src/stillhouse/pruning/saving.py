"""Writes a pruned model with its tokenizer or processor, and checks that what loads again is what was measured."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from stillhouse.models.vocabulary import PRUNED_FROM
from stillhouse.pruning.pipeline import Pruned
from stillhouse.pruning.stack import Unprunable
from stillhouse.pruning.vocabulary import Vocabulary
from stillhouse.reporting.card import write_pruned_card
from stillhouse.tasks import Task
from stillhouse.training.metadata import METADATA_FILE, METADATA_VERSION, saved_settings

# Copies of the whole vocabulary in older formats, which some programs prefer to tokenizer.json.
OLD_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "added_tokens.json", "*.model")


def save(pruned: Pruned, task: Task, facts: dict[str, Any], stored: torch.dtype, folder: Path) -> None:
    """The weights are written in `stored`, the dtype of the teacher's files."""
    student, dtype = pruned.student, pruned.student.dtype
    for weight in student.parameters():
        weight.data = weight.data.to(stored).to(dtype)
    expected = pruned.predict(student) if pruned.predictor else None

    folder.mkdir()
    task.save(folder, set())  # first: it may write the teacher's generation settings
    config = student.config
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = stored
    for weight in student.parameters():
        weight.data = weight.data.to("cpu", stored)
    source = task.student
    teacher = source.adapter or source.base
    if pruned.tokens:
        setattr(config, PRUNED_FROM, getattr(config, PRUNED_FROM, teacher))
    student.save_pretrained(folder)
    if pruned.tokens:
        _save_vocabulary(task, pruned.tokens, folder)
    if window := facts.get("window"):
        _save_window(task, window, folder)
    settings = saved_settings(teacher, task.kept_keys + task.noted_keys)
    metadata: dict[str, Any] = {"version": METADATA_VERSION, "settings": settings}
    metadata["shrunk"] = {"teacher": teacher} | facts
    (folder / METADATA_FILE).write_text(json.dumps(metadata), encoding="utf-8")
    write_pruned_card(metadata["shrunk"], folder)

    if pruned.predictor and expected is not None:
        reloading = copy.copy(task)
        saved = reloading.student = replace(
            source, base=str(folder), adapter=None, config=type(source.config).from_pretrained(folder)
        )
        loaded = reloading.load(saved, dtype).eval().to(expected.device)
        pruned.predictor.require_same(expected, lambda: pruned.predict(loaded))


def _save_vocabulary(task: Task, tokens: list[int], folder: Path) -> None:
    cut = Vocabulary(task.tokenizer).cut(tokens)
    cut.save(str(folder / "tokenizer.json"))
    for pattern in OLD_VOCABULARIES:
        for file in folder.glob(pattern):
            file.unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if added := settings.get("added_tokens_decoder"):
        settings["added_tokens_decoder"] = {cut.token_to_id(token["content"]): token for token in added.values()}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=task.student.trust_remote_code)
    if loaded.get_vocab() != cut.get_vocab():
        raise Unprunable(task.student.config, "its tokenizer's class does not load a smaller vocabulary")


def _save_window(task: Any, seconds: int, folder: Path) -> None:
    """Whisper's feature extractor is saved twice: by itself, and within the processor."""
    samples = seconds * task.extractor.sampling_rate
    window = {"chunk_length": seconds, "n_samples": samples, "nb_max_frames": samples // task.extractor.hop_length}
    for file in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        settings = json.loads(file.read_bytes())
        settings.get("feature_extractor", settings).update(window)
        file.write_text(json.dumps(settings, indent=2), encoding="utf-8")
