"""A model's own processor under the pixel budget: the tokens that stand for a picture, and its pixel inputs.

A video goes to the model as its frames.
"""

import re
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError, first_line
from stillhouse.models.loading import ModelSource
from stillhouse.tasks.text.chat import ChatTemplate
from stillhouse.tasks.text.formats import Message
from stillhouse.tasks.text.template import Template
from stillhouse.tasks.vision.boxes import ABSOLUTE_MODELS
from stillhouse.tasks.vision.frames import Size
from stillhouse.tasks.vision.stills import processor_class

TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
PROBE: Size = (32, 32)
_ONE_THREAD = threading.Lock()  # another may be reading ahead, and a call sets the tokenizer's options
_MARKED = re.compile("\0(\\d+)x(\\d+)\0")


def mark(size: Size) -> str:
    """Stands for a picture in a message's text, until `PictureTemplate` renders it."""
    return f"\0{size[0]}x{size[1]}\0"


class Processor:
    def __init__(self, source: ModelSource, pixels: int, tiling: bool) -> None:
        self.source = source
        self.own = source.processor(processor_class(source.config))
        if not all(getattr(self.own, name, None) for name in ("tokenizer", "image_processor", "image_token")):
            raise self.refusal("has no processor with a tokenizer, an image processor and an image token")
        self.tokenizer, self.image_token = self.own.tokenizer, str(self.own.image_token)
        self._texts: dict[Size, str] = {}
        self._limit(pixels, tiling)

    def _limit(self, pixels: int, tiling: bool) -> None:
        """On the processor itself, so that the saved one has the budget under plain transformers too."""
        images = self.own.image_processor
        switches = [name for name in TILING_SWITCHES if hasattr(images, name)]
        if tiling and not switches and not hasattr(images, "max_patches"):
            raise InputError(f"vision.tiling: {self.source.base} has no tiling to turn on. Raise vision.max_pixels.")
        for name in switches:
            setattr(images, name, tiling)
        if hasattr(images, "max_patches"):  # Llama 4 has no switch, and InternVL's processor overrules its own
            many = images.max_patches if images.max_patches > 1 else type(images).max_patches
            images.max_patches = many if tiling else 1
        if "do_image_splitting" in switches and hasattr(images, "max_image_size"):
            images.do_resize = False  # SmolVLM would first enlarge every picture to 2,048 pixels a side
        elif hasattr(images, "merge_size") and images.size.longest_edge:  # for Qwen these two "edges" are areas
            images.size.shortest_edge, images.size.longest_edge = min(images.size.shortest_edge, pixels), pixels

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self.source.key}.name: {self.source.base} {cause}. "
            "Choose a model that follows the conventions of SmolVLM or Qwen2.5-VL."
        )

    def text_for(self, size: Size) -> str:
        """The special tokens that the processor writes in place of a picture of this size."""
        if size not in self._texts:
            try:
                ids = self._call([Image.new("RGB", size)])["input_ids"][0]
            except ValueError as error:
                raise UnusableRow(f"the model cannot take a {size[0]} x {size[1]} image: {first_line(error)}") from None
            self._texts[size] = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return self._texts[size]

    @property
    def counts_pixels(self) -> bool:
        """Whether the model gives coordinates in the pixels that it sees."""
        return self.source.config.model_type in ABSOLUTE_MODELS

    def seen_size(self, size: Size) -> Size:
        """For such a model: a picture's size once it is rounded to whole patches."""
        _, rows, columns = self._call([Image.new("RGB", size)])["image_grid_thw"][0].tolist()
        return columns * self.own.image_processor.patch_size, rows * self.own.image_processor.patch_size

    def inputs(self, ids: Tensor, pictures: Sequence[Image.Image]) -> dict[str, Tensor]:
        """What the model takes besides `ids` [batch, length], whose image tokens stand for these pictures in order."""
        types = {name: table[ids] for name, table in self._token_types.items()}
        return self.pixels(pictures) | types if pictures else types

    def pixels(self, pictures: Sequence[Image.Image]) -> dict[str, Tensor]:
        # As one sample: the model deals features to image tokens in order, and no row is padded with blank images.
        made = self._call(pictures)
        return {name: made[name] for name in made if name not in ("input_ids", "attention_mask", *self._token_types)}

    @cached_property
    def _token_types(self) -> dict[str, Tensor]:
        """Inputs with a value for each token, such as Qwen's `mm_token_type_ids`, as tables [vocab] by token id."""
        made, tables = self._call([Image.new("RGB", PROBE)]), {}
        for name in (name for name in made if name.endswith("token_type_ids")):
            table = torch.zeros(max(len(self.tokenizer), self.source.config.get_text_config().vocab_size)).long()
            tables[name] = table.index_put_((made["input_ids"][0],), made[name][0].long())
        return tables

    def _call(self, pictures: Sequence[Image.Image]) -> Any:
        text = self.image_token * len(pictures)
        with _ONE_THREAD:
            return self.own(text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="pt")

    def settings(self) -> str:
        return self.own.image_processor.to_json_string()

    def save(self, folder: Path) -> None:
        self.own.save_pretrained(folder)
        self.own.image_processor.save_pretrained(folder)  # where a video processor looks when it has no settings


def picture_template(processor: Processor, notices: set[str]) -> ChatTemplate:
    if not (sources := processor.own.chat_template or processor.tokenizer.chat_template):
        raise processor.refusal("has no chat template")
    return ChatTemplate(processor.tokenizer, sources, notices, partial(PictureTemplate, processor))


class PictureTemplate(Template):
    """Renders marks as the template and the processor would render images, so reply spans count their tokens."""

    def __init__(self, processor: Processor, *arguments: Any) -> None:
        self.processor = processor
        super().__init__(*arguments)
        try:  # the tokens around an image are control tokens too
            self.frame += self.render([{"role": "user", "content": mark(PROBE) + "Hi"}], prompt=True)
        except UnusableRow as error:
            raise processor.refusal(f"fails on a plain question about an image: {error}") from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        sizes = [(int(w), int(h)) for message in messages for w, h in _MARKED.findall(message["content"])]
        parted = [message | {"content": _parts(message["content"])} for message in messages]
        first, *rest = super().render(parted, tools, prompt).split(self.processor.image_token)
        if len(rest) != len(sizes):
            raise UnusableRow(
                f"the chat template shows {len(rest)} '{self.processor.image_token}' for {len(sizes)} images"
            )
        return first + "".join(self.processor.text_for(size) + text for size, text in zip(sizes, rest, strict=True))


def _parts(content: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for number, text in enumerate(_MARKED.split(content)[::3]):
        parts += [{"type": "image"}] * (number > 0) + [{"type": "text", "text": text}] * bool(text)
    return parts or [{"type": "text", "text": ""}]
