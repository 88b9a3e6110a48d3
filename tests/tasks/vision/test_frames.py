import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from stillhouse.data.records import UnusableRow
from stillhouse.tasks.vision import frames
from stillhouse.tasks.vision.frames import Frame, Video, decode, load, thinned
from tests.tasks.vision.tiny_vision import counting_video, noise, number_of


def picture_of(path):
    return next(decode([Frame(path)]))


def is_red(picture, corner):
    red, green, _ = picture.getpixel(corner)
    return red > 200 and green < 60


@pytest.mark.parametrize(
    ("orientation", "size", "corner"), [(1, (64, 32), (2, 2)), (3, (64, 32), (61, 29)), (6, (32, 64), (29, 2))]
)
def test_exif_rotation_is_applied(tmp_path, orientation, size, corner):
    stored, exif = Image.new("RGB", (64, 32)), Image.Exif()
    stored.paste("red", (0, 0, 16, 16))
    exif[0x0112] = orientation
    stored.save(tmp_path / "turned.jpg", exif=exif)
    picture = picture_of(tmp_path / "turned.jpg")
    assert picture.size == size
    assert is_red(picture, corner)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 90, "grey.jpg", (90, 90, 90)),
        ("1", 1, "bits.png", (255, 255, 255)),
        ("I;16", 128 * 257, "deep.png", (128, 128, 128)),
        ("F", 0.5, "float.tiff", (128, 128, 128)),
        ("RGBA", (255, 0, 0, 0), "clear.png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "half.png", (127, 127, 255)),
        ("LA", (0, 0), "clear-grey.png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "print.jpg", (255, 0, 0)),
    ],
)
def test_every_mode_becomes_the_rgb_that_a_viewer_shows(tmp_path, mode, colour, name, expected):
    Image.new(mode, (16, 16), colour).save(tmp_path / name)
    assert picture_of(tmp_path / name).getpixel((8, 8)) == pytest.approx(expected, abs=2)


def test_a_palettes_transparent_colour_is_white(tmp_path):
    Image.new("P", (8, 8), 0).save(tmp_path / "palette.png", transparency=0)
    assert picture_of(tmp_path / "palette.png").getpixel((0, 0)) == (255, 255, 255)


def test_the_pixel_budget_shrinks_and_never_enlarges(tmp_path):
    noise(tmp_path / "a.png", size=(400, 100))
    assert [load([Frame(tmp_path / "a.png")], pixels)[0].size for pixels in (10**4, 10**6)] == [(200, 50), (400, 100)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "reason"), [((16320, 12240), "cannot be decoded"), ((20000, 20000), "limit"), ((60000, 60000), "limit")]
)
def test_the_header_alone_refuses_too_many_pixels_but_not_a_phones(size, reason):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", *size, 1, 0, 0, 0, 0), b"IDAT"]
    packed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    with pytest.raises(UnusableRow, match=reason) as refusal:
        picture_of(b"\x89PNG\r\n\x1a\n" + b"".join(packed))
    assert ("pixels" in str(refusal.value)) == (reason == "limit")


def test_a_videos_frames_have_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "MAX_PIXELS", 2000)
    counting_video(tmp_path / "a.mp4", frames=2)
    with pytest.raises(UnusableRow, match="64 x 32 is over the limit"):
        Video.open(tmp_path / "a.mp4")


def test_broken_media_is_a_reason_not_a_crash(tmp_path):
    noise(tmp_path / "a.jpg", size=(300, 300))
    counting_video(tmp_path / "a.mp4")
    image, video = (tmp_path / "a.jpg").read_bytes(), (tmp_path / "a.mp4").read_bytes()
    for content in (image[: len(image) // 2], b"<html>", video):
        with pytest.raises(UnusableRow, match="image"):
            picture_of(content)
    for content in (video[: len(video) // 2], b"<html>"):
        with pytest.raises(UnusableRow, match="video"):
            Video.open(content)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "libx264"), ("b.avi", "mpeg4")],
)
def test_a_frames_number_gives_that_frame_in_any_order(tmp_path, name, codec):
    counting_video(tmp_path / name, codec=codec)
    video, numbers = Video.open(tmp_path / name), [0, 1, 13, 49, 11, 11, 12]
    assert video.times == pytest.approx(np.arange(50) / 10)
    assert [number_of(picture) for picture in decode(video.frames(numbers))] == numbers


def test_a_phones_video_is_upright(tmp_path):
    counting_video(tmp_path / "a.mp4", frames=3, rotation=-90)  # clockwise, as phones record it
    (picture,) = decode(Video.open(tmp_path / "a.mp4").frames([1]))
    assert picture.size == (32, 64)
    assert is_red(picture, (29, 2))


def test_windows_and_rates(tmp_path):
    counting_video(tmp_path / "a.mp4")
    video = Video.open(tmp_path / "a.mp4")
    assert video.window(1, 1.5, None) == video.window(1, 1.5, 100) == [10, 11, 12, 13, 14]
    assert video.window(0.3, 2, 2) == [3, 8, 13, 18]
    assert video.window(0, 99, 0.5) == [0, 20, 40]
    with pytest.raises(UnusableRow, match=r"the last is at 4\.9 s"):
        video.window(5, 6, None)


def test_thinning_keeps_order_and_both_ends():
    assert [thinned(range(10), most) for most in (1, 2, 4, 10, 11)] == [[5], [0, 9], [0, 3, 6, 9], *[[*range(10)]] * 2]
