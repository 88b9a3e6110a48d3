"""From a row's text, image or recording to one model's inputs.

An example holds the input itself, so a student and its teacher each read it in their own way.
"""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from stillhouse.data import media
from stillhouse.data.example import Example
from stillhouse.data.records import Record, UnusableRow
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.tasks.heads import cells
from stillhouse.tasks.heads.words import Places
from stillhouse.tasks.masked.alphabet import Alphabet, plain_rna
from stillhouse.tasks.masked.task import position_limit
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.speech.features import log_mel
from stillhouse.tasks.vision.frames import Frame, decode

Details = dict[str, Any]

NO_TOKENS = np.zeros(0, np.int32)
POSITIONS_PER_SECOND = 50  # of Whisper's encoder
SEGMENT_FIELDS = ("start", "end", "offset", "start_time", "end_time", "channel")


class Preprocessor(ABC):
    processor: Any

    @abstractmethod
    def read(self, record: Record, columns: Sequence[str]) -> Details:
        """The row's input, as JSON. Raises UnusableRow."""

    @abstractmethod
    def measure(self, details: Details) -> tuple[np.ndarray, int, str | None]:
        """The input's tokens if it has any, its cost in tokens, and why the model sees only a part of it."""

    @abstractmethod
    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """The model's arguments."""

    def fingerprint(self) -> Any:
        return self.processor.to_json_string()

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)


class TextPreprocessor(Preprocessor):
    """Also for RNA and proteins, of which each letter is a token."""

    def __init__(self, source: ModelSource) -> None:
        tokenizer = self.processor = source.processor(AutoTokenizer)
        tokenizer.padding_side = "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise InputError(f"{source.key}.name: the tokenizer has neither a pad token nor an end token. Add one.")
        self.rna = len(tokenizer) < 100 and tokenizer.mask_token is not None and Alphabet(tokenizer, source.key).rna
        self.letters = self.rna or source.config.model_type == "esm"
        self.uracil = "U" if not self.rna or "U" in tokenizer.get_vocab() else "T"
        self.limit = self.max_length = position_limit(source.config.get_text_config(), tokenizer)
        if core := getattr(tokenizer, "backend_tokenizer", None):
            core.no_padding()  # some files store a fixed length, and each call changes these
            core.no_truncation()
        rules = core.to_str() if core else json.dumps(tokenizer.get_vocab(), sort_keys=True)
        self._rules = hashlib.blake2b(rules.encode()).hexdigest()

    def fingerprint(self) -> Any:
        return [self._rules, self.max_length]

    def save(self, folder: Path) -> None:
        if core := getattr(self.processor, "backend_tokenizer", None):
            core.no_padding()
            core.no_truncation()
        self.processor.model_max_length = self.max_length  # so that `truncation=True` cuts as training did
        super().save(folder)

    def read(self, record: Record, columns: Sequence[str]) -> Details:
        return {"texts": [self.text(record.fields.get(name), name) for name in columns]}

    def text(self, cell: Any, column: str) -> str:
        if cells.is_empty(cell) or isinstance(cell, dict | list | bytes):
            raise UnusableRow(f"'{column}' is empty, or is not a text")
        text = str(cell)
        return plain_rna(text) if self.rna else "".join(text.split()).upper() if self.letters else text

    def measure(self, details: Details) -> tuple[np.ndarray, int, str | None]:
        ids = self.ids(*details["texts"])
        cut = f"it has {len(ids):,} tokens, and data.max_length is {self.max_length:,}"
        return ids[: self.max_length], min(len(ids), self.max_length), cut if len(ids) > self.max_length else None

    def ids(self, *texts: str) -> np.ndarray:
        ids = self.processor(*map(self._spelt, texts), verbose=False)["input_ids"]
        if not ids:
            raise UnusableRow("the text has no tokens")
        return np.array(ids, np.int32)

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return self.tokenize([example.details["texts"] for example in examples])

    def tokenize(self, rows: Sequence[Sequence[str]], **options: Any) -> dict[str, Tensor]:
        """Each row is one text or a pair."""
        texts = [tuple(map(self._spelt, row)) if len(row) == 2 else self._spelt(row[0]) for row in rows]
        encoded = self.processor(texts, padding=True, truncation=True, max_length=self.max_length, **options)
        return {name: torch.from_numpy(np.array(values, np.int64)) for name, values in encoded.items()}

    def with_words(self, texts: Sequence[str], words: Sequence[Places]) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs, and the position [words] of each word's first token, with batch and length flattened."""
        rows = [[text] for text in texts]
        if self.letters:
            inputs = self.tokenize(rows, return_special_tokens_mask=True)
            opening = int(inputs.pop("special_tokens_mask")[0].argmin())
            firsts = [torch.tensor([start for start, _ in places]) + opening for places in words]
        else:
            inputs = self.tokenize(rows, return_offsets_mapping=True)
            firsts = []
            for offsets, places in zip(inputs.pop("offset_mapping"), words, strict=True):
                # The first token that ends after the word's start. A word with no token takes the next one.
                ends = offsets[:, 1].cummax(0).values
                starts = torch.tensor([start for start, _ in places]).clamp(max=int(ends[-1]) - 1)
                firsts.append(torch.searchsorted(ends, starts, right=True))
        length = inputs["input_ids"].shape[1]
        return inputs, torch.cat([row * length + first for row, first in enumerate(firsts)])

    def _spelt(self, text: str) -> str:
        return text.replace("U", self.uracil)


class ImagePreprocessor(Preprocessor):
    def __init__(self, source: ModelSource) -> None:
        self.processor = source.processor(AutoImageProcessor)
        patch = getattr(source.config, "patch_size", 16)
        self.size = (224 // (patch if isinstance(patch, int) else 16)) ** 2  # about its tokens; only batching asks

    def read(self, record: Record, columns: Sequence[str]) -> Details:
        found = media.find(record.fields.get(columns[0]), record.file)
        next(decode([Frame(found)]))  # a damaged file is listed now, and does not stop the run later
        return {"image": media.reference(found, record.file)}

    def measure(self, details: Details) -> tuple[np.ndarray, int, str | None]:
        return NO_TOKENS, self.size, None

    def picture(self, example: Example) -> Any:
        return next(decode([Frame(media.fetch(example.details["image"], example.file))]))

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        pixels = [self.processor(self.picture(one), return_tensors="pt")["pixel_values"] for one in examples]
        return {"pixel_values": torch.cat(pixels)}


class AudioPreprocessor(Preprocessor):
    def __init__(self, source: ModelSource) -> None:
        self.processor = source.processor(AutoFeatureExtractor)

    def read(self, record: Record, columns: Sequence[str]) -> Details:
        if named := [name for name in SEGMENT_FIELDS if not cells.is_empty(record.fields.get(name))]:
            raise UnusableRow(f"it has '{named[0]}', and a classifier hears whole files; save the part as a file")
        found = media.find(record.fields.get(columns[0]), record.file)
        if not len(samples := read_audio(found, self.processor.sampling_rate, seconds=self.processor.chunk_length + 1)):
            raise UnusableRow("the audio is empty")
        return {"audio": media.reference(found, record.file), "seconds": len(samples) / self.processor.sampling_rate}

    def measure(self, details: Details) -> tuple[np.ndarray, int, str | None]:
        window = self.processor.chunk_length
        cut = f"the model hears only the first {window} s" if details["seconds"] > window else None
        return NO_TOKENS, math.ceil(min(details["seconds"], window)) * POSITIONS_PER_SECOND, cut

    def shorten(self, seconds: int) -> None:
        self.processor = type(self.processor).from_dict(self.processor.to_dict() | {"chunk_length": seconds})

    def samples(self, example: Example) -> np.ndarray:
        found = media.fetch(example.details["audio"], example.file)
        return read_audio(found, self.processor.sampling_rate, seconds=self.processor.chunk_length)

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {"input_features": log_mel(self.processor, list(map(self.samples, examples)))}


PREPROCESSORS: dict[str, Any] = {"text": TextPreprocessor, "image": ImagePreprocessor, "audio": AudioPreprocessor}
