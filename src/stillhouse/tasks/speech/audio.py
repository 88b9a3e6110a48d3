"""Decodes recordings to mono samples at the model's rate, with the FFmpeg that PyAV's wheel holds."""

import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from stillhouse.data.media import Media
from stillhouse.data.records import UnusableRow

# Not playlists: they would make FFmpeg open other files and addresses.
CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,au,caf,asf,amr,nistsphere,wv,avi"
MIN_RATE = 1000  # telephones have 8,000. At a damaged header's 1, one packet would be resampled to hours
RUN_UP = 1.0  # seconds decoded before a segment, since lossy codecs need earlier frames
CANCELLED = 0.05  # the energy left in the mean of channels, of which one is wired the wrong way round
PAUSE = 0.3  # seconds; longer than the closure of a stop consonant


def read_audio(
    media: Media, rate: int, offset: float = 0.0, seconds: float | None = None, channel: int | None = None
) -> np.ndarray:
    """[samples] float32: at most `seconds` of the recording, from `offset` on."""
    limit = math.inf if seconds is None else round(seconds * rate)
    parts = first_samples(stream_audio(media, rate, offset, channel), limit)
    return np.concatenate([np.zeros(0, np.float32), *parts])


def first_samples(parts: Iterator[np.ndarray], samples: float) -> Iterator[np.ndarray]:
    for part in parts:
        yield part if len(part) <= samples else part[: int(samples)]
        if (samples := samples - len(part)) <= 0:
            return


def is_mono(media: Media) -> bool:
    try:
        next(stream_audio(media, MIN_RATE, channel=1), None)
    except UnusableRow:
        return True
    return False


def stream_audio(media: Media, rate: int, offset: float = 0.0, channel: int | None = None) -> Iterator[np.ndarray]:
    """The first audio track in pieces: one of its channels, or their mean. Raises UnusableRow."""
    import av

    if not (len(media) if isinstance(media, bytes) else media.stat().st_size):
        raise UnusableRow("the audio is empty")
    file = io.BytesIO(media) if isinstance(media, bytes) else str(media.absolute())
    try:
        with av.open(file, "r", container_options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as opened:
            if not opened.streams.audio:
                raise UnusableRow("the file has no audio track")
            frames, skip = _frames(opened), offset
            if offset > 2 * RUN_UP and (first := next(frames, None)) is not None:
                start = first.time or 0.0
                opened.seek(int((start + offset - RUN_UP) * av.time_base))
                frames = _frames(opened)
                if (first := next(frames, None)) is None:
                    return
                if first.time is None:
                    raise UnusableRow("the audio has no timestamps, so the offset cannot be found")
                frames, skip = chain([first], frames), start + offset - first.time
            left = max(0, round(skip * rate))
            for channels in _resampled(frames, rate):
                part = _mono(channels, channel)
                if not np.isfinite(part).all():
                    raise UnusableRow("the audio has samples that are not finite")
                yield part[left:]
                left = max(0, left - len(part))
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        raise UnusableRow(f"the audio cannot be decoded ({getattr(error, 'strerror', None) or error})") from error


def _frames(opened: Any) -> Iterator[Any]:
    import av

    for packet in opened.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Tags inside an MP3 file, or at its end, reach the decoder as packets. Players pass over them too.
            if opened.format.name != "mp3":
                raise


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[np.ndarray]:
    # Joined MP3 files can change rate midway. FFmpeg's own downmix would make stereo 3 dB louder than mono.
    import av

    for (*_, stored), alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        if stored < MIN_RATE:
            raise UnusableRow(f"the audio has {stored} samples a second, under the limit of {MIN_RATE:,}")
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in chain(alike, [None]):
            for done in resampler.resample(frame):
                yield done.to_ndarray().reshape(done.samples, -1)


def _mono(samples: np.ndarray, channel: int | None) -> np.ndarray:
    """From [samples, channels]."""
    count = samples.shape[1]
    if channel is not None:
        if channel >= count:
            raise UnusableRow(f"the audio has the channels 0 to {count - 1}, and no channel {channel}")
        return samples[:, channel]
    mean = samples.mean(1)
    cancels = np.square(mean).sum() < CANCELLED * np.square(samples[:, 0]).sum() / count
    return samples[:, 0] if cancels else mean


def windows(parts: Iterable[np.ndarray], size: int, rate: int) -> Iterator[np.ndarray]:
    """All the samples, in windows of at most `size`. Each ends at the quietest moment of its second half."""
    held, length = [], 0
    for part in parts:
        held.append(part)
        length += len(part)
        while length > size:
            samples = np.concatenate(held)
            width = min(round(PAUSE * rate), size // 4)
            energy = np.cumsum(np.square(samples[size // 2 : size], dtype=np.float64))
            from_end = (energy[width:] - energy[:-width])[::-1].argmin()  # of equal silences, the last
            cut = size - int(from_end) - width // 2
            yield samples[:cut]
            held, length = [samples[cut:]], length - cut
    if length:
        yield np.concatenate(held)
