"""Subtitles as clips: each cue is a segment of the recording that lies beside the file, under the same name."""

from collections.abc import Iterator
from pathlib import Path

import pysubs2

from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import open_text, refuse_damage
from stillhouse.errors import InputError, first_line

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
RECORDINGS = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".aac", ".mp4", ".mkv", ".webm", ".mov", ".avi")


@reader("subtitles")
def read(path: Path) -> Iterator[Record | Problem]:
    """Cues are numbered from 1, in place of lines."""
    with open_text(path) as file:
        text = refuse_damage(file.read(), path, 1)
    try:
        cues = [cue for cue in pysubs2.SSAFile.from_string(text, path.suffix.lower()[1:]) if not cue.is_comment]
    except (pysubs2.Pysubs2Error, ValueError, IndexError) as error:
        raise InputError(f"{path}: cannot be read as subtitles ({first_line(error)}). Export them again.") from error
    if (arrows := text.count("-->")) > len(cues) + sum(cue.text.count("-->") for cue in cues):
        raise InputError(
            f"{path}: of its {arrows} cues only {len(cues)} have times such as 00:01:02,500. Fix the rest."
        )
    audio = _recording(path)
    for number, cue in enumerate(cues, 1):
        if cue.end <= cue.start:
            yield Problem(str(path), number, "the cue does not end after it starts")
        elif not cue.plaintext.strip():
            yield Problem(str(path), number, "the cue has no text")
        else:
            times = {"offset": cue.start / 1000, "duration": (cue.end - cue.start) / 1000}
            yield Record(str(path), number, {"audio": audio, "text": cue.plaintext, **times})


def _recording(path: Path) -> str:
    """`talk.wav` for `talk.srt` or `talk.en.srt`."""
    for stem in (path.stem, Path(path.stem).stem):
        for suffix in (*RECORDINGS, *map(str.upper, RECORDINGS)):
            if path.with_name(stem + suffix).is_file():
                return stem + suffix
    raise InputError(f"{path}: no recording lies beside it. Put it there as {path.stem}.wav, or in another format.")
