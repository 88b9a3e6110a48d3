"""The speech task: Whisper, in any size, multilingual or English-only."""

import json
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, GenerationConfig, WhisperProcessor

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.columns import AUDIO, CUES
from stillhouse.data.example import Example, group_of
from stillhouse.data.media import MediaSource
from stillhouse.data.records import UnusableRow
from stillhouse.data.sources import Source
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.base import TaskWithEncoder, vocabulary_size
from stillhouse.tasks.speech import subtitles
from stillhouse.tasks.speech.aligning import Aligner
from stillhouse.tasks.speech.attention import attend_by_head
from stillhouse.tasks.speech.audio import stream_audio
from stillhouse.tasks.speech.corpora import open_corpus
from stillhouse.tasks.speech.cues import CuedSource, ScoredSource
from stillhouse.tasks.speech.decoding import listen, transcribe
from stillhouse.tasks.speech.encoding import SUBFOLDERS, SpeechEncoder
from stillhouse.tasks.speech.features import log_mel, spec_augment
from stillhouse.tasks.speech.frozen_encoder import FrozenAudioEncoder
from stillhouse.tasks.speech.long_form import LongForm, LongFormExamples
from stillhouse.tasks.speech.processors import Processors
from stillhouse.tasks.speech.retokenizing import Retokenizer
from stillhouse.tasks.speech.scoring import Scorer
from stillhouse.tasks.speech.transcribing import Transcriber
from stillhouse.tasks.text.rejoining import rejoiner_for

log = logging.getLogger(__name__)

TIMESTAMPS = 0.25  # the default share of rows. With their full windows, they are about half of the tokens
NO_TIMESTAMPS = "has no timestamp tokens such as <|0.00|>. Save the tokenizer of an openai/whisper model beside it"
# The generation settings that are Whisper's own. Random weights and adapters get them too.
TABLES = ("is_multilingual", "lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id", "max_length")
BANS = ("suppress_tokens", "begin_suppress_tokens")
SWITCHED_OFF = {
    "apply_spec_augment": (False, "a resumed run would draw other masks; set speech.spec_augment instead"),
    "encoder_layerdrop": (0.0, "ranks that skip different layers would wait for each other for ever"),
    "decoder_layerdrop": (0.0, "ranks that skip different layers would wait for each other for ever"),
}


class Speech(TaskWithEncoder):
    name = "speech"
    auto_class = AutoModelForSpeechSeq2Seq
    fields = ("audio", "text", "translation", "language", "offset", "duration", "end", "channel", "task", "difficulty")
    own_keys = ("speech.*", "data.language")
    kept_keys = ("data.language", "speech.task", "speech.lowercase", "speech.normalizer")
    scores: ClassVar[dict[str, int]] = {"wer": 1, "cer": 1}
    pruned_defaults: ClassVar[dict[str, Any]] = {
        "optim.lr": 1e-5,
        "optim.warmup": 0.1,
        "loss.ce": 0.2,
        "loss.hidden": 1.0,
        "model.freeze": ["embed_tokens"],  # a few thousand words cannot improve it
    }
    not_cacheable = None  # SpecAugment is for the student alone
    encoder: SpeechEncoder
    frozen_encoder: FrozenAudioEncoder

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        self.processors = ours = Processors.of(student)
        self.teacher_processors = theirs = Processors.of(teacher) if teacher else ours
        self.tokenizer, self.extractor, self.prompts = ours.tokenizer, ours.extractor, ours.prompts
        self.teacher_tokenizer, self.teacher_extractor = theirs.tokenizer if teacher else None, theirs.extractor
        self.generation = ours.generation
        self._check_teacher()
        self._check_recipe()
        self.limit_length(student.config.max_target_positions, "max_target_positions")
        self.retokenizer = None
        if theirs.prompts.multilingual != ours.prompts.multilingual:
            self.retokenizer = Retokenizer(ours, theirs, (teacher or student).config.max_target_positions)
        frames = student.config.max_source_positions
        self.encoder = SpeechEncoder(self.recipe, self.tokenizer, self.prompts, self.extractor, frames, self.language)
        self.derive({"speech.timestamps": self._timestamps(), "speech.align": recipe.speech.align is not False})
        self.tally, self.reads = self.encoder.tally, self.encoder.reads
        self.spellings = getattr(self.tokenizer, "english_spelling_normalizer", None)
        if recipe.speech.normalizer == "english" and self.spellings is None:
            raise InputError(
                f"speech.normalizer: `english` needs normalizer.json, which {student.adapter or student.base} lacks. "
                "Copy it from an openai/whisper model, or use `multilingual`."
            )
        self.scorer = Scorer(recipe.speech.normalizer, self.spellings or {})
        extractors = {"model": self.extractor, "teacher": self.teacher_extractor}
        rejoiner = self.retokenizer or rejoiner_for(self.teacher_tokenizer, self.teacher_match, recipe.loss)
        self.frozen_encoder = FrozenAudioEncoder(extractors, self._clips, self.prompts.end, rejoiner)
        if recipe.speech.spec_augment:
            self.frozen_encoder.not_cacheable = "SpecAugment draws new masks each epoch"
        self._student: Any = None
        self._target_tokens: dict[str, set[int]] = {name: set() for name in BANS}
        self._spoken: set[str] = set()

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return config.model_type == "whisper"

    def derive(self, values: Mapping[str, Any]) -> None:
        super().derive(values)
        if any(key.startswith("speech.") for key in values):  # a resumed run may set them back, after `__init__`
            source, processors = self.teacher or self.student, self.teacher_processors
            aligner = Aligner(source, processors, partial(self._load_to_align, source))
            self.encoder.speech = self.recipe.speech
            self.encoder.aligner = aligner if self.recipe.speech.align else None

    def _load_to_align(self, source: ModelSource) -> Any:
        """In fp32 whatever the run's precision, which may change when it resumes. Its examples may not."""
        named = self.recipe.engine.device
        device = (torch.accelerator.current_accelerator(check_available=True) or "cpu") if named == "auto" else named
        return self.load_frozen(replace(source, config=deepcopy(source.config)), torch.float32).to(device)

    def _timestamps(self) -> float:
        """The share of rows that are trained with them."""
        share = self.recipe.speech.timestamps
        models = {"model.name": self.processors, "teacher.name": self.teacher_processors}
        if lacking := [key for key, processors in models.items() if not processors.prompts.timestamps]:
            if share:
                raise InputError(f"speech.timestamps: the model of {lacking[0]} {NO_TIMESTAMPS}, or set it to 0.")
            if share is None and self.training:
                log.info(f"The model of {lacking[0]} has no timestamp tokens, so none are trained.")
            return 0.0
        return (TIMESTAMPS if self.training else 0.0) if share is None else share

    def match(self, teacher: ModelSource) -> Match:
        if self.retokenizer:
            return self.retokenizer.match([vocabulary_size(source) for source in (self.student, teacher)])
        return super().match(teacher)

    def _check_teacher(self) -> None:
        if self.prompts.multilingual and not self.teacher_processors.prompts.multilingual:
            raise InputError(
                "teacher.name: an English-only model cannot teach a multilingual one. Choose a teacher without `.en`, "
                "or train on its transcripts from `stillhouse label`."
            )
        shapes = [
            (one.sampling_rate, one.n_samples, one.hop_length) for one in (self.extractor, self.teacher_extractor)
        ]
        if shapes[0][::2] != shapes[1][::2] or self.extractor.n_samples > self.teacher_extractor.n_samples:
            raise InputError(
                f"teacher.name: the teacher's sampling rate, window and hop are {shapes[1]}, and the student's "
                f"{shapes[0]}. Only the mel bins may differ, and the student's window may be shorter."
            )

    def _check_recipe(self) -> None:
        recipe, config = self.recipe, self.student.config
        if recipe.loss.hidden_layers:
            raise InputError("loss.hidden_layers: a speech model matches its encoder's output only. Remove the key.")
        if prompted := [name for name, task in recipe.data.tasks.items() if task.prompt]:
            raise InputError(f"data.tasks.{prompted[0]}.prompt does not apply to a speech model. Remove it.")
        try:
            key = "data.language"
            named = recipe.data.language or getattr(self.generation, "language", None)
            self.language = self.prompts.language(named) if isinstance(named, str) else None
            key = "speech.task"
            self.prompts(self.language or next(iter(self.prompts.languages), "en"), recipe.speech.task)
        except UnusableRow as reason:
            raise InputError(f"{key}: {reason}.") from None
        for name, (off, why) in SWITCHED_OFF.items():
            if recipe.model.config.get(name):
                raise InputError(f"model.config.{name} cannot be used: {why}. Remove the key.")
            if getattr(config, name) and self.training:
                log.warning("%s sets %s. It is switched off: %s.", self.student.base, name, why)
            setattr(config, name, off)

    def load(self, source: ModelSource, dtype: Any) -> Any:
        model = super().load(source, dtype)
        model.get_encoder().embed_positions.requires_grad_(False)  # sinusoids
        if source.attention is None and self.recipe.engine.precision == "bf16":
            attend_by_head(model)
        if source is self.student:
            self._student = weakref.proxy(model)  # the report loads its own models once this one is let go
            model.generation_config = self._generates_by = self._settings(model.generation_config)
        return model

    def _settings(self, loaded: Any) -> Any:
        """The student's generation settings. They are saved, so that plain `generate` writes as `eval` does."""
        settings = {name: value for name, value in loaded.to_diff_dict().items() if not name.startswith("_")}
        settings |= {
            name: getattr(self.generation, name) for name in (*TABLES, *BANS) if hasattr(self.generation, name)
        }
        for name, targets in self._target_tokens.items():
            settings[name] = [token for token in settings.get(name) or () if token not in targets] or None
        if self.prompts.multilingual and "lang_to_id" in settings:
            language = min(self._spoken) if len(self._spoken) == 1 else self.recipe.data.language and self.language
            settings |= {"language": language, "task": self.recipe.speech.task, "forced_decoder_ids": None}
        return GenerationConfig(**settings)

    def review(self, splits: Splits) -> None:
        """Whisper never writes symbols such as : " / ( or a leading space. What it is taught must not be banned."""
        rows = Examples(splits.train.stores, splits.train.numbers)  # none in its long form

        def read() -> list[list[Any]]:
            found: list[set[Any]] = [set(), set(), set()]
            for number in range(len(rows)):
                details, tokens = (example := rows[number]).details, example.tokens.tolist()
                words = tokens[len(self.prompts(details["language"], details["goal"])) : -1]
                for known, new in zip(found, (words, words[:1], [details["language"]]), strict=True):
                    known.update(new)
            return list(map(sorted, found))

        words, firsts, languages = rows.remember("words, first words, languages", read)
        self._target_tokens["suppress_tokens"].update(words)
        self._target_tokens["begin_suppress_tokens"].update(firsts)
        self._spoken.update(languages)

    def hold_out(self, splits: Splits, share: float) -> None:
        """Only once that is done is it known which rows may share a window."""
        super().hold_out(splits, share)
        if self.recipe.speech.timestamps:
            rate, window = self.extractor.sampling_rate, self.extractor.n_samples
            splits.train = LongFormExamples.of_form(LongForm(splits.train, self.recipe, self.prompts, rate, window))

    def open(self, spec: str, key: str, split: str, needs_text: bool = True) -> Source:
        window = self.extractor.n_samples / self.extractor.sampling_rate
        rows = CuedSource(open_corpus(spec, key, split, needs_text), window, self.recipe.speech.join_cues)
        source = MediaSource(rows, [*AUDIO, *CUES, *self.recipe.data.columns.values()], SUBFOLDERS)
        return source if split == "train" else ScoredSource(source)

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        clips = self._clips(examples)
        features = clean = log_mel(self.extractor, clips)
        frames = [math.ceil(len(clip) / self.extractor.hop_length) for clip in clips]
        if epoch is not None and (share := self.recipe.speech.spec_augment):
            seeds = [np.random.default_rng([self.recipe.train.seed, epoch, group_of(clip.tobytes())]) for clip in clips]
            features = torch.stack(list(map(spec_augment, clean, frames, [share] * len(clips), seeds)))
        ours, theirs = ((one.feature_size, one.nb_max_frames) for one in (self.extractor, self.teacher_extractor))
        if ours != theirs:
            clean = log_mel(self.teacher_extractor, clips)
        batch = self.frozen_encoder.collate_without_media(examples)
        batch.inputs["input_features"] = features
        if self.teacher and clean is not features:
            batch.teacher_inputs = (batch.teacher_inputs or {}) | {"input_features": clean}
        return batch

    def as_teachers(self, example: Example, match: Match) -> Example:
        rejoiner = self.frozen_encoder.rejoiner
        return rejoiner.rejoin(example)[0] if rejoiner else super().as_teachers(example, match)

    def check(self, read: Callable[[Batch], Tensor], example: Example) -> None:
        trains = [name for name, weight in self._student.named_parameters() if weight.requires_grad]
        if self.recipe.loss.hidden and trains and not any(".encoder." in name for name in trains):
            raise InputError(
                "loss.hidden matches the encoder's output, and nothing in the encoder trains. Remove loss.hidden, or "
                "change model.freeze or lora.targets."
            )

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        if known := self.frozen_encoder.known(examples):
            heard = self.frozen_encoder.inputs(known)["encoder_outputs"]
        else:
            heard = listen(model, log_mel(self.extractor, self._clips(examples)))
        starts = [self.prompts(example.details["language"], example.details["goal"]) for example in examples]
        most = (self.recipe.data.max_length or 0) - len(starts[0])
        return [self.processors.text(reply.content) for reply in transcribe(model, heard, starts, self.prompts, most)]

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        return self.scorer(examples, answers)

    def predict(
        self, model: Any, inputs: Sequence[str], max_new_tokens: int, beams: int = 1, kind: str | None = None
    ) -> Iterator[tuple[str, str]]:
        """Each file's transcript, or its subtitles of that `kind`. `max_new_tokens` holds for each window."""
        paths = [Path(os.path.expanduser(name)) for name in inputs]  # noqa: PTH111
        if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113
            raise InputError(f"{missing[0]} is not a file. A speech model takes the paths of recordings.")
        if kind and not self.prompts.timestamps:
            raise InputError(f"--subtitles: {self.student.adapter or self.student.base} {NO_TIMESTAMPS}.")
        language, goal = self.language if self.prompts.multilingual else "en", self.recipe.speech.task
        for name, path in zip(inputs, paths, strict=True):
            hear = Transcriber(model, self.processors, language, goal, bool(kind), max_new_tokens, beams)
            try:
                windows = hear(stream_audio(path, hear.rate), self.extractor.n_samples)
                cues = [cue.shifted(window.start / hear.rate) for window in windows for cue in window.cues]
            except UnusableRow as reason:
                raise InputError(f"{path}: {reason}. Check that it plays, or convert it to WAV.") from None
            if hear.cut_off:
                most = min(max_new_tokens, model.config.max_target_positions)
                log.warning("%s: a window's text was cut at %d tokens. See --max-new-tokens.", path, most)
            yield name, subtitles.written(cues, kind) if kind else hear.space.join(cue.text for cue in cues)

    def save(self, folder: Path, notices: set[str]) -> None:
        WhisperProcessor(self.extractor, self.tokenizer).save_pretrained(folder)
        self.extractor.save_pretrained(folder)  # preprocessor_config.json, which other runtimes read
        self._generates_by.save_pretrained(folder)  # an adapter would have none
        if self.spellings is not None:
            (folder / "normalizer.json").write_text(json.dumps(self.spellings), encoding="utf-8")

    def _clips(self, examples: Sequence[Example]) -> list[np.ndarray]:
        clips = []
        for example in examples:
            try:
                clips.append(self.encoder.samples(example))
                if len(clips[-1]) != example.details["samples"]:
                    raise UnusableRow("it is shorter")
            except UnusableRow as reason:
                raise InputError(
                    f"{example.file}, line {example.line}: the recording changed after the run began: {reason}. "
                    "Put it back, and run the command again."
                ) from None
        return clips
