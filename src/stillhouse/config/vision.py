"""The `vision` keys, for vision-language models."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stillhouse.config.section import Names, Section, as_list

DrivingTask = Literal["scene", "accident", "description", "prediction", "objects", "drivable", "risk"]


class Vision(Section):
    max_pixels: int | None = Field(default=None, ge=1024)
    """A larger image or frame is scaled down to this many pixels. Default: 512 x 512, or 1,024 x 1,024 with tiling."""
    tiling: bool = False
    """Let the model's processor cut an image into tiles, each of which costs as much as a whole image."""
    max_frames: int = Field(default=8, ge=1)
    """The most frames of one video or sequence. They are spread evenly over it."""
    fps: float | None = Field(default=None, gt=0)
    """Frames taken from each second of video, up to `max_frames` in all. Default: `max_frames` from every video."""
    frame_rate: float | None = Field(default=None, gt=0)
    """Frames a second in a folder of frames that `video` names. Needed where a row or a key gives seconds."""
    folders: Names = []
    """Where else to look for images and videos: absolute paths, or paths from the manifest's folder."""
    max_new_tokens: int = Field(default=128, ge=1)
    """The most tokens in an answer that is generated to be scored."""
    derive: Annotated[list[DrivingTask], BeforeValidator(as_list)] = []
    """Driving tasks that are made from a row's annotations even if the row has an answer of its own.
    Outside their own `data.tasks`, `objects`, `drivable` and `risk` are made only if they are listed."""
    horizon: float = Field(default=1.0, gt=0)
    """In tasks made from clip annotations: the seconds that are shown, and within which an accident is predicted."""
    stride: float | None = Field(default=None, ge=0.001)
    """Slide a window of `horizon` seconds over each video, in steps of this many seconds: in `predict`, and for the
    task `prediction`, which is then scored by clip too. Default: `predict` takes a video whole."""
