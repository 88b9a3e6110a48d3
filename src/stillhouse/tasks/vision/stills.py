"""Processors for still images that need no torchvision.

transformers' video processors need it, and so do its processor for Mistral 3 and its image processor for Llama 4. The
classes here have the names of those that they stand for, so that what they save loads in plain transformers.
"""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers import AutoTokenizer, BatchFeature, PilBackend, ProcessorMixin
from transformers.image_utils import PILImageResampling
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, PROCESSOR_MAPPING_NAMES
from transformers.processing_utils import ImagesKwargs

from stillhouse.tasks.vision.frames import Size


def processor_class(config: Any) -> Any:
    """Something with the `from_pretrained` of this model's processor."""

    def from_pretrained(name: str, **options: Any) -> Any:
        if PROCESSOR_MAPPING_NAMES.get(config.model_type) == "PixtralProcessor":
            return PixtralProcessor.from_pretrained(name, **options)
        if type(config) not in PROCESSOR_MAPPING:
            return transformers.AutoProcessor.from_pretrained(name, **options)
        own = PROCESSOR_MAPPING[type(config)]
        if config.model_type == "llama4":
            kinds: dict[str, Any] = {"image_processor": Llama4ImageProcessor, "tokenizer": AutoTokenizer}
            parts = {part: kind.from_pretrained(name, **options) for part, kind in kinds.items()}
            return own.from_dict(own.get_processor_dict(name, **options)[0] | parts)
        if "video_processor" not in own.get_attributes():
            return own.from_pretrained(name, **options)
        # SmolVLM2's cannot be built without its video parts. For images it is Idefics3's.
        base = transformers.Idefics3Processor if config.model_type == "smolvlm" else own
        return _without_video(base, own.__name__).from_pretrained(name, **options)

    return SimpleNamespace(from_pretrained=from_pretrained)


def _without_video(base: Any, name: str) -> Any:
    attributes = [attribute for attribute in base.get_attributes() if attribute != "video_processor"]
    return type(name, (base, _NoVideo), {"get_attributes": classmethod(lambda _: attributes)})


class _NoVideo(ProcessorMixin):
    """Stands between a family's processor, which may demand a video processor, and the base class, which checks it."""

    def __init__(self, *parts: Any, video_processor: Any = None, **options: Any) -> None:
        super().__init__(*(part for part in parts if part is not None), **options)

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(processor_dict | {"video_processor": None}, **options)


class PixtralProcessor(ProcessorMixin):
    """An image is a token for each square of merged patches, with a mark after each row of them."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        chat_template: str | None = None,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
        **_: Any,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.patch_size, self.spatial_merge_size = patch_size, spatial_merge_size
        self.image_token, self.image_break_token, self.image_end_token = image_token, image_break_token, image_end_token

    def _process_images(self, images: Any, **options: Any) -> Any:
        return super()._process_images(images, **options | {"patch_size": self.patch_size * self.spatial_merge_size})

    def replace_image_token(self, image_inputs: Any, image_idx: int, **_: Any) -> str:
        side = self.patch_size * self.spatial_merge_size
        rows, columns = (int(length) // side for length in image_inputs["image_sizes"][image_idx])
        return self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token


class _TileOptions(ImagesKwargs, total=False):  # type: ignore[call-arg]
    max_patches: int
    resize_to_max_canvas: bool


class Llama4ImageProcessor(PilBackend):
    """An image lies at the top left of a black grid of tiles. Several tiles are followed by the whole image as one."""

    valid_kwargs = _TileOptions
    resample = PILImageResampling.BILINEAR
    image_mean = image_std = (0.5, 0.5, 0.5)
    size = {"height": 336, "width": 336}  # noqa: RUF012
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    max_patches, resize_to_max_canvas = 16, False

    def _preprocess(self, images: list[np.ndarray], **options: Any) -> BatchFeature:
        side, enlarges = options["size"].height, options["resize_to_max_canvas"]
        tiles, grids = [], []
        for image in images:
            picture = Image.fromarray(image.transpose(1, 2, 0))
            columns, rows = _grid(picture.size, side, options["max_patches"], enlarges)
            canvas = Image.new("RGB", (columns * side, rows * side))
            # It grows only to fill one tile.
            room = [
                full if enlarges else min(full, max(own, side))
                for own, full in zip(picture.size, canvas.size, strict=True)
            ]
            canvas.paste(picture.resize(_inside(picture.size, (room[0], room[1])), options["resample"]))
            corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
            tiles += [canvas.crop((left, top, left + side, top + side)) for left, top in corners]
            tiles += [picture.resize((side, side), options["resample"])] if len(corners) > 1 else []
            grids.append([rows, columns])
        pixels = np.stack(list(map(np.asarray, tiles))) * (options["rescale_factor"] if options["do_rescale"] else 1)
        if options["do_normalize"]:
            pixels = (pixels - np.array(options["image_mean"])) / np.array(options["image_std"])
        made = {"pixel_values": pixels.transpose(0, 3, 1, 2).astype(np.float32), "aspect_ratios": np.array(grids)}
        return BatchFeature(made, tensor_type=options["return_tensors"])


def _grid(size: Size, side: int, most: int, enlarges: bool) -> tuple[int, int]:
    """The columns and rows that hold the image most tightly, or else that shrink it least. Of equals, the fewest."""
    grids = sorted(((c, r) for c in range(1, most + 1) for r in range(1, most // c + 1)), key=math.prod)
    scales = {grid: min(grid[0] * side / size[0], grid[1] * side / size[1]) for grid in grids}
    holding = [grid for grid in grids if scales[grid] >= 1]
    return min(holding, key=scales.__getitem__) if holding and not enlarges else max(grids, key=scales.__getitem__)


def _inside(size: Size, room: Size) -> Size:
    """The largest size of this shape within `room`."""
    across, down = room[0] / size[0], room[1] / size[1]
    if across < down:
        return room[0], max(1, int(size[1] * across))
    return max(1, int(size[0] * down)), room[1]
