"""The vision task: image-text-to-text models of transformers that put image tokens among a decoder's own."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.columns import IMAGES, VIDEOS
from stillhouse.data.example import Example
from stillhouse.data.media import MediaSource
from stillhouse.data.sources import Source
from stillhouse.data.splits import Splits, warn_of_overlap
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource, explained
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.base import TaskWithEncoder, sees_images
from stillhouse.tasks.text.generation import stop_tokens
from stillhouse.tasks.text.rejoining import rejoiner_for
from stillhouse.tasks.vision.answering import answer
from stillhouse.tasks.vision.anticipation import Window, score_clips
from stillhouse.tasks.vision.driving import START
from stillhouse.tasks.vision.encoding import VisionEncoder, pictures_of
from stillhouse.tasks.vision.frames import fitted
from stillhouse.tasks.vision.frozen_encoder import VisionTower, take_features
from stillhouse.tasks.vision.processing import PROBE, Processor
from stillhouse.tasks.vision.queries import names_one_video, queries
from stillhouse.tasks.vision.recent_features import RecentFeatures
from stillhouse.tasks.vision.rows import LISTS, TURNS, ListCells
from stillhouse.tasks.vision.scoring import AVERAGED, Answer, score_tasks
from stillhouse.tasks.vision.sliding import slide

TOWER = "vision_tower"  # in `model.freeze`, it stands for whatever the model calls its own
PIXELS, TILED_PIXELS = 512**2, 1024**2


class VisionLanguage(TaskWithEncoder):
    name = "vision"
    auto_class = AutoModelForImageTextToText
    fields = (
        *("image", "images", "image_mask", "video", "start", "end", "frame_numbers", "question", "answer", "prompt"),
        *("completion", "messages", "conversations", "system", "text", "task", "difficulty", START, "description"),
    )
    frozen = (TOWER,)
    own_keys = ("vision.*", "data.tasks.*.score")
    pruned_defaults: ClassVar[dict[str, Any]] = {"optim.lr": 1e-5, "optim.warmup": 0.1, "loss.ce": 0.2}
    kept_keys = (
        *(
            "vision.max_pixels",
            "vision.tiling",
            "vision.max_frames",
            "vision.fps",
            "vision.frame_rate",
            "vision.horizon",
            "vision.stride",
        ),
        *(
            "vision.derive",
            "vision.max_new_tokens",
            "data.max_length",
            "data.task",
            "data.tasks.*.prompt",
            "data.tasks.*.score",
        ),
    )
    scores: ClassVar[dict[str, int]] = dict.fromkeys(("accuracy", *AVERAGED), -1)
    not_cacheable = None
    frozen_encoder: VisionTower

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        vision = recipe.vision
        pixels = vision.max_pixels or (TILED_PIXELS if vision.tiling else PIXELS)
        self.derive({"vision.max_pixels": pixels})
        self.processor = Processor(student, pixels, vision.tiling)
        self.teacher_processor = Processor(teacher, pixels, vision.tiling) if teacher else None
        self.tokenizer = self.processor.tokenizer
        self.teacher_tokenizer = self.teacher_processor and self.teacher_processor.tokenizer
        self.frozen_encoder = VisionTower(
            {"model": self.processor, "teacher": self.teacher_processor or self.processor},
            rejoiner_for(self.teacher_tokenizer, self.teacher_match, recipe.loss),
        )
        max_length = self.limit_length(2048)
        self.encoder: VisionEncoder = VisionEncoder(self.processor, self.recipe, max_length, pixels)
        self.tally, self.reads = self.encoder.tally, self.encoder.reads
        blank = self.tokenizer(self.processor.text_for(PROBE), add_special_tokens=False)["input_ids"]
        if getattr(student.config, "image_token_id", None) not in blank:
            raise self.processor.refusal("has another image token in its configuration than in its processor")
        if self.teacher_processor:
            self._check_teacher(self.teacher_processor, pixels)
        if self.training and TOWER in (freeze := recipe.model.freeze or []):
            self.derive({"model.freeze": [self._tower_name() if name == TOWER else name for name in freeze]})

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return sees_images(config)

    def _tower_name(self) -> str:
        with explained("model.name", self.student.base), torch.device("meta"):
            model = self.auto_class.from_config(copy.deepcopy(self.student.config))
        tower = model.get_encoder("image")
        if tower is model:
            raise InputError(f"model.freeze: cannot tell which part of {self.student.base} sees. Name that module.")
        return next(name for name, module in model.named_modules() if module is tower).rpartition(".")[2]

    def _check_teacher(self, theirs: Processor, pixels: int) -> None:
        """Both models read one sequence of tokens, so an image must be the same tokens to both."""
        for size in (PROBE, fitted((4000, 3000), pixels), fitted((1080, 1920), pixels)):
            texts = [processor.text_for(size) for processor in (self.processor, theirs)]
            if texts[0] != texts[1]:
                counts = [len(self.tokenizer.tokenize(texts[0])), len(theirs.tokenizer.tokenize(texts[1]))]
                raise InputError(
                    f"teacher.name: a {size[0]} x {size[1]} image is {counts[0]} tokens to the student, and "
                    f"{counts[1]} other tokens to the teacher. Choose a teacher that cuts images as the student does."
                )

    def load(self, source: ModelSource, dtype: Any) -> Any:
        model = super().load(source, dtype)
        processor = self.processor if source is self.student else self.teacher_processor
        assert processor
        # A model takes any keyword, so it would train on without an input that it does not know.
        given = processor.inputs(torch.zeros(1, 1).long(), [Image.new("RGB", PROBE)])
        if unknown := given.keys() - inspect.signature(model.forward).parameters.keys():
            raise processor.refusal(f"would ignore its processor's '{min(unknown)}'")
        take_features(model)
        if source is self.student:  # so that plain `generate` stops where replies end
            model.generation_config.eos_token_id = self.stops(model)
        return model

    def open(self, spec: str, key: str, split: str) -> Source:
        theirs = {ours: name.strip().lower() for ours, name in self.recipe.data.columns.items()}
        rows = ListCells(super().open(spec, key, split), [*LISTS, *(theirs[name] for name in LISTS if name in theirs)])
        named, videos = [*IMAGES, *VIDEOS, *TURNS, "name", *theirs.values()], [*VIDEOS, theirs.get("video", "video")]
        return MediaSource(rows, named, self.encoder.reader.folders, videos)

    def review(self, splits: Splits) -> None:
        if splits.train and not self.recipe.data.group_by:
            warn_of_overlap(splits, "first image, video or question")

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        pictures = [picture for example in examples for picture in pictures_of(example)]
        batch, theirs = self.frozen_encoder.collate_without_media(examples), self.teacher_processor
        if pictures:
            batch.inputs |= self.processor.pixels(pictures)
            if theirs and theirs.settings() != self.processor.settings():
                batch.teacher_inputs = (batch.teacher_inputs or {}) | theirs.pixels(pictures)
        return batch

    def as_teachers(self, example: Example, match: Match) -> Example:
        if not (rejoiner := self.frozen_encoder.rejoiner):
            return super().as_teachers(example, match)
        theirs, starts = rejoiner.rejoin(example)
        if "prompt" in example.details:
            theirs.details = example.details | {"prompt": int(starts[: example.details["prompt"]].sum())}
        return theirs

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Answer | None]:
        """A document has no question, and gets no answer."""
        asked = [example for example in examples if "answer" in example.details]
        most = self.recipe.vision.max_new_tokens
        answers = iter(answer(model, self.frozen_encoder, asked, self.stops(model), most) if asked else [])
        return [next(answers) if "answer" in example.details else None for example in examples]

    def score(self, examples: Sequence[Example], answers: Sequence[Answer | None]) -> dict[str, Any]:
        asked = [example for example, given in zip(examples, answers, strict=True) if given]
        if not asked:
            return {}
        kinds = {name: task.score for name, task in self.recipe.data.tasks.items()}
        references = [example.details["answer"] for example in asked]
        said = list(filter(None, answers))
        metrics = score_tasks([example.task for example in asked], references, said, kinds)
        windows = [
            Window((one.file, one.line, one.details["clip"]), one.details["lead"], reply.yes)
            for one, reply in zip(asked, said, strict=True)
            if "clip" in one.details
        ]
        return metrics | {"clips": score_clips(windows)} if windows else metrics

    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        task, slides = self.recipe.data.task or "", bool(self.recipe.vision.stride)
        ask = partial(answer, model, self.frozen_encoder, stops=self.stops(model), most=max_new_tokens)
        remembered = RecentFeatures(self.frozen_encoder, model)
        for name, record in queries(
            inputs, self.recipe.data, partial(self.open, key="INPUT", split="validation"), slides
        ):
            if slides and names_one_video(record.fields):
                with self.frozen_encoder.serving(remembered.known):
                    yield from ((name, one) for one in slide(record, task, self.encoder, ask))
            else:
                yield from ((name, ask([example])[0].text) for example in self.encoder.asked(record, task))

    def save(self, folder: Path, notices: set[str]) -> None:
        self.processor.save(folder)

    def stops(self, model: Any) -> list[int]:
        return stop_tokens(model, self.tokenizer, self.encoder.template.end_token)
