"""Reads and writes subtitles. A cue that is read is a clip of the recording of the same name beside the file."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pysubs2

from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import open_text, refuse_damage
from stillhouse.errors import InputError, first_line

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
NEXT_CUE = "\n\n0\n"
WORD_TIME, TAG = re.compile(r"<(\d+:)?\d\d:\d\d\.\d+>"), re.compile("<[^>]*>")
RECORDINGS = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".aac", ".mp4", ".mkv", ".webm", ".mov", ".avi")


@dataclass(frozen=True)
class Cue:
    start: float  # seconds
    end: float
    text: str

    def shifted(self, seconds: float) -> "Cue":
        return Cue(self.start + seconds, self.end + seconds, self.text)


def written(cues: Iterable[Cue], kind: str) -> str:
    """The content of an `srt` or a `vtt` file. An arrow in a cue's text would be read as the times of another."""
    file = pysubs2.SSAFile()
    for cue in cues:
        text = " ".join(cue.text.split())
        text = html.escape(text, quote=False) if kind == "vtt" else re.sub("-+>", "->", text)
        file.append(pysubs2.SSAEvent(round(1000 * cue.start), round(1000 * cue.end), text))
    return file.to_string(kind, keep_ssa_tags=True)


@reader("subtitles")
def read(path: Path) -> Iterator[Record | Problem]:
    """Cues are numbered from 1, in place of lines."""
    cues, audio = cues_of(path), recording_of(path)
    for number, cue in enumerate(cues, 1):
        yield (
            Problem(str(path), number, cue)
            if isinstance(cue, str)
            else Record(str(path), number, {"audio": audio} | cue)
        )


def cues_of(path: Path) -> list[dict[str, Any] | str]:
    """Each cue's fields, or why it is unusable."""
    with open_text(path) as file:
        text = refuse_damage(file.read(), path, 1)
    is_web = path.suffix.lower() == ".vtt"
    # pysubs2 takes a number at the end of a cue for that of the next, so each cue is given one that follows it.
    text = (_cue_blocks(text) if is_web else text.rstrip("\x1a")) + NEXT_CUE
    try:
        cues = [cue for cue in pysubs2.SSAFile.from_string(text, path.suffix.lower()[1:]) if not cue.is_comment]
    except (pysubs2.Pysubs2Error, ValueError, IndexError) as error:
        raise InputError(f"{path}: cannot be read as subtitles ({first_line(error)}). Export them again.") from error
    if (arrows := text.count("-->")) > len(cues) + sum(cue.text.count("-->") for cue in cues):
        raise InputError(
            f"{path}: of its {arrows} cues only {len(cues)} have times such as 00:01:02,500. Fix the rest."
        )
    return [_fields(cue, html.unescape(cue.plaintext) if is_web else cue.plaintext) for cue in cues]


def _cue_blocks(text: str) -> str:
    """WebVTT without its notes, styles and cue names, which pysubs2 would add to the text of the cue before."""
    timed = (re.search(r"^.*-->(?s:.*)", block, re.MULTILINE) for block in re.split(r"\n{2,}", text))
    blocks = [block[0] for block in timed if block]
    return NEXT_CUE.join(_unrolled(blocks) if WORD_TIME.search(text) else blocks)


def _unrolled(blocks: list[str]) -> Iterator[str]:
    """Automatic captions time each word, and scroll: a cue begins with the line on which the one before it ended."""
    last = ""
    for block in blocks:
        times, *lines = (line.strip() for line in block.splitlines() if line.strip())
        if lines and not WORD_TIME.search(lines[0]) and TAG.sub("", lines[0]) == last:
            lines.pop(0)
        if lines:
            last = TAG.sub("", lines[-1])
            yield WORD_TIME.sub("", "\n".join([times, *lines]))


def _fields(cue: pysubs2.SSAEvent, text: str) -> dict[str, Any] | str:
    if cue.end <= cue.start:
        return "the cue does not end after it starts"
    if not text.strip():
        return "the cue has no text"
    return {"text": text, "offset": cue.start / 1000, "duration": (cue.end - cue.start) / 1000}


def recording_of(path: Path) -> str:
    """`talk.wav` for `talk.srt` or `talk.en.srt`."""
    for stem in (path.stem, Path(path.stem).stem):
        for suffix in (*RECORDINGS, *map(str.upper, RECORDINGS)):
            if path.with_name(stem + suffix).is_file():
                return stem + suffix
    raise InputError(f"{path}: no recording lies beside it. Put it there as {path.stem}.wav, or in another format.")
