"""Images and video frames as upright RGB pictures, and which of a video's frames are taken."""

import io
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stillhouse.data.media import Media
from stillhouse.data.records import UnusableRow
from stillhouse.data.sources import in_natural_order
from stillhouse.errors import first_line

T = TypeVar("T")
Size = tuple[int, int]  # width, height

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".jp2")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".wmv", ".flv", ".h264")
# Not all of Pillow's: for EPS it runs Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
# These containers give each frame a true time, and seek to it. In others, frames are counted from the start.
SEEKABLE = {"mp4", "matroska"}
SEEK_SECONDS = 3  # over a shorter gap, decoding on is faster than going back to a key frame
MAX_PIXELS = 250_000_000  # phones take 200 million, which Pillow's own limit refuses; decoded, these are 1 GB
LOCAL_ONLY = {"protocol_whitelist": "file"}  # a playlist is a video to FFmpeg, and can name network addresses


@dataclass(frozen=True)
class Frame:
    media: Media
    number: int | None = None  # in a video, from 0; None for an image
    stamp: int | None = None  # the frame's presentation time in the stream's own units, where it can be sought
    first_of_folder: Path | None = None  # for an image that is one of a folder of frames


@dataclass
class Video:
    media: Media
    times: list[float]  # each frame's seconds since the first
    stamps: Sequence[int | None]
    images: Sequence[Path] = ()  # if it is a folder of frames
    is_timed: bool = True  # if not, its times only count frames

    @classmethod
    def of_folder(cls, folder: Path, rate: float | None) -> "Video":
        if not (images := images_in(folder)):
            raise UnusableRow(f"the folder holds no images: {folder}")
        return cls(folder, [number / (rate or 1) for number in range(len(images))], (), images, rate is not None)

    def need_times(self) -> None:
        if not self.is_timed:
            raise UnusableRow(f"seconds mean nothing in a folder of frames; set vision.frame_rate: {_name(self.media)}")

    @classmethod
    def open(cls, media: Media) -> "Video":
        """Reads the packets' times, and decodes nothing."""
        with _video(media) as (container, stream):
            stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
            if not stamps:
                raise UnusableRow(f"the video has no frames: {_name(media)}")
            if None not in stamps and SEEKABLE & set(container.format.name.split(",")):
                stamps.sort()
                return cls(media, [float((stamp - stamps[0]) * stream.time_base) for stamp in stamps], stamps)
            if not (rate := stream.average_rate or stream.guessed_rate):
                raise UnusableRow(f"the video has no frame rate; convert it to MP4: {_name(media)}")
            return cls(media, [float(number / rate) for number in range(len(stamps))], [None] * len(stamps))

    def frames(self, numbers: Sequence[int]) -> list[Frame]:
        if outside := [number for number in numbers if not 0 <= number < len(self.times)]:
            raise UnusableRow(f"the video has frames 0 to {len(self.times) - 1}, and no frame {outside[0]}")
        if self.images:
            return [Frame(self.images[number], first_of_folder=self.images[0]) for number in numbers]
        return [Frame(self.media, number, self.stamps[number]) for number in numbers]

    def at(self, seconds: float) -> int:
        """The number of the first frame at or after this time."""
        return bisect_left(self.times, seconds - 1e-3)  # Matroska rounds times to milliseconds

    def window(self, start: float, end: float, fps: float | None) -> list[int]:
        """The numbers of the frames from `start` up to but not including `end`: all, or `fps` in each second."""
        numbers = range(self.at(start), self.at(end))
        if not numbers:
            raise UnusableRow(f"no frame lies from {start:g} s to {end:g} s; the last is at {self.times[-1]:g} s")
        if fps is None:
            return list(numbers)
        periods = groupby(numbers, lambda number: math.floor((self.times[number] - start + 1e-3) * fps))
        return [next(period) for _, period in periods]

    @property
    def duration(self) -> float:
        """Up to the end of the last frame, which lasts as long as the average one."""
        return self.times[-1] * len(self.times) / (len(self.times) - 1) if len(self.times) > 1 else 1.0

    def spans(self, length: float, stride: float, start: float, end: float) -> list[tuple[float, float]]:
        """Windows in seconds, `stride` apart. The last ends at `end`, and none is empty or repeats the one before."""
        self.need_times()
        count = max(0, math.ceil((end - start - length) / stride - 1e-6))
        found: dict[tuple[int, int], tuple[float, float]] = {}
        for stop in [*(start + length + step * stride for step in range(count)), end]:
            span = round(float(max(start, stop - length)), 6), round(stop, 6)
            if self.at(span[0]) < self.at(span[1]):
                found.setdefault((self.at(span[0]), self.at(span[1])), span)
        return list(found.values())


def images_in(folder: Path) -> list[Path]:
    """With frame 2 before frame 10. DADA keeps a clip's in the subfolder `images`, beside its attention maps."""
    for place in (folder, folder / "images"):
        files = place.glob("[!.]*")
        if images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]:
            return in_natural_order(images)
    return []


def thinned(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spread, with the first and the last. One alone is the middle one."""
    if len(items) <= most:
        return list(items)
    if most == 1:
        return [items[len(items) // 2]]
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def fitted(size: Size, pixels: int) -> Size:
    """The size with at most so many pixels, and the same shape."""
    scale = min(1.0, math.sqrt(pixels / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def load(frames: Sequence[Frame], pixels: int) -> list[Image.Image]:
    return [picture.resize(fitted(picture.size, pixels), Image.Resampling.LANCZOS) for picture in decode(frames)]


def decode(frames: Sequence[Frame]) -> Iterator[Image.Image]:
    """One at a time and in order, at full size."""
    for (media, still), run in groupby(frames, lambda frame: (frame.media, frame.number is None)):
        wanted = list(run)
        yield from [_image(media)] * len(wanted) if still else _video_frames(media, wanted)


def _image(media: Media) -> Image.Image:
    Image.init()
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    try:
        with _opened(media) as file:
            picture = Image.open(file, formats=[name for name in IMAGE_FORMATS if name in Image.OPEN])
            _check_size(picture.size, media)
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _rgb(picture)
    except Image.DecompressionBombError:
        raise UnusableRow(f"the image is over the limit of {MAX_PIXELS:,} pixels: {_name(media)}") from None
    except UnidentifiedImageError:
        raise UnusableRow(f"it is not an image in a known format, such as JPEG or PNG: {_name(media)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnusableRow(f"the image cannot be decoded ({first_line(error)}): {_name(media)}") from None


def _check_size(size: Size, media: Media) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise UnusableRow(f"{size[0]} x {size[1]} is over the limit of {MAX_PIXELS:,} pixels: {_name(media)}")


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(picture, np.float32))
        white = 1 if picture.mode == "F" and values.max() <= 1 else 65535 if picture.mode != "F" else 255
        picture = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _video_frames(media: Media, frames: list[Frame]) -> Iterator[Image.Image]:
    """Goes through the video once for each run of frames whose numbers rise."""
    done = 0
    while done < len(frames):
        with _video(media) as (container, stream):
            decoded, last = enumerate(container.decode(stream)), None
            for wanted in frames[done:]:
                if last and (wanted.number or 0) <= (last.number or 0):
                    break
                if wanted.stamp is None:
                    found = next((frame for number, frame in decoded if number == wanted.number), None)
                else:
                    if not last or (wanted.stamp - (last.stamp or 0)) * stream.time_base > SEEK_SECONDS:
                        container.seek(wanted.stamp, stream=stream)
                        decoded = enumerate(container.decode(stream))
                    found = next((frame for _, frame in decoded if frame.pts >= wanted.stamp), None)
                if found is None or wanted.stamp not in (None, found.pts):
                    raise UnusableRow(f"frame {wanted.number} cannot be decoded; is the video whole? {_name(media)}")
                yield found.to_image().rotate(found.rotation, expand=True)
                done, last = done + 1, wanted


@contextmanager
def _video(media: Media) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with _opened(media) as file, av.open(file, "r", options=LOCAL_ONLY, metadata_errors="ignore") as it:
            if not it.streams.video:
                raise UnusableRow(f"the file holds no video: {_name(media)}")
            if codec := it.streams.video[0].codec_context:
                _check_size((codec.width, codec.height), media)
            yield it, it.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise UnusableRow(f"the video cannot be decoded ({error.strerror}): {_name(media)}") from None


def _opened(media: Media) -> IO[bytes]:
    return io.BytesIO(media) if isinstance(media, bytes) else media.open("rb")


def _name(media: Media) -> str:
    return "the row's own bytes" if isinstance(media, bytes) else str(media)
