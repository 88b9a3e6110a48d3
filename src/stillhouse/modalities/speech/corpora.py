"""Speech corpora as they are published: LibriSpeech, Common Voice, LJSpeech and folders with a metadata file."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from stillhouse.data.readers import Reader
from stillhouse.data.readers.decoding import open_text
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import FileSource, Source, open_source

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")
CHAPTER = ".trans.txt"
SUFFIXES = (".flac", ".wav", ".opus", ".ogg", ".mp3", ".m4a")


def open_corpus(spec: str, key: str, split: str) -> Source:
    """As `open_source`, but of a corpus's folder only the transcripts are read, not its notes and other tables."""
    folder = Path(os.path.expanduser(spec))  # noqa: PTH111  (pathlib's raises for an unknown ~user)
    pattern = _transcripts(folder, split) if spec.strip() and os.path.isdir(folder) else None  # noqa: PTH112
    source = open_source(str(folder / pattern) if pattern else spec, key, split)
    if not isinstance(source, FileSource):
        return source
    return FileSource(spec, {path: _own_reader(path) or read for path, read in source.files.items()})


def _transcripts(folder: Path, split: str) -> str | None:
    if (folder / "clips").is_dir() and (folder / (table := "train.tsv" if split == "train" else "dev.tsv")).is_file():
        return table
    # `*/` also follows a linked folder, which `**/` does not.
    for pattern in (*METADATA, *(f"*/**/{name}" for name in METADATA), f"*{CHAPTER}", f"*/**/*{CHAPTER}"):
        if any(folder.glob(pattern)):
            return pattern
    return None


def _own_reader(path: Path) -> Reader | None:
    if path.name.endswith(CHAPTER):
        return _read_chapter
    if path.suffix == ".csv" and (path.parent / "wavs").is_dir():
        names = (line.partition("|")[0].strip() for _, line in islice(_lines(path), 20))
        if any(os.path.isfile(path.parent / "wavs" / f"{name}.wav") for name in names):  # noqa: PTH113
            return _read_ljspeech
    return None


def _read_chapter(path: Path) -> Iterator[Record | Problem]:
    """LibriSpeech: each line is the name of a recording beside the file, without its suffix, and then the words."""
    for number, line in _lines(path):
        name, *words = line.split()
        found = (name + suffix for suffix in SUFFIXES if os.path.isfile(path.parent / (name + suffix)))  # noqa: PTH113
        yield Record(str(path), number, {"audio": next(found, name + SUFFIXES[0]), "text": " ".join(words)})


def _read_ljspeech(path: Path) -> Iterator[Record | Problem]:
    """`name|text|text with numbers spelt out`, without a header. Whisper writes as the first text does."""
    for number, line in _lines(path):
        name, text, *_ = f"{line}|".split("|")
        yield Record(str(path), number, {"audio": f"wavs/{name.strip()}.wav", "text": text})


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
