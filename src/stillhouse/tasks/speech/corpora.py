"""Speech corpora as published: LibriSpeech, Common Voice, LJSpeech, Kaldi, subtitles, and folders with metadata.

    Common Voice   `clips/` beside `train.tsv` and, for validation, `dev.tsv`
    LibriSpeech    recordings beside `*.trans.txt` files, at any depth
    LJSpeech       `wavs/` beside a `metadata.csv` without a header. Piper's `name|speaker|text` works too
    metadata       `metadata.csv`, `.jsonl`, `.tsv` or `.parquet` with `file_name` and a text, or one for each split

The rows of LibriSpeech and LJSpeech themselves count as English.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from stillhouse.data.readers import Reader, reader_for, rows
from stillhouse.data.records import Problem, Record, reader
from stillhouse.data.sources import NOT_DATA, FileSource, Source, files_under, in_natural_order, open_source, pick_split
from stillhouse.decoding import open_text, refuse_damage
from stillhouse.tasks.speech import subtitles
from stillhouse.tasks.speech.kaldi import KaldiSource

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")
CHAPTER = ".trans.txt"
# Other corpora borrow these layouts, but not the clips' names too.
LIBRISPEECH, LJSPEECH = re.compile(r"\d+-\d+-\d{4}\s[A-Z' ]+"), re.compile(r"LJ\d{3}-\d{4}")
SUFFIXES = (".flac", ".wav", ".opus", ".ogg", ".mp3", ".m4a")


def open_corpus(spec: str, key: str, split: str, needs_text: bool = True) -> Source:
    """As `open_source`, but of a corpus's folder only the transcripts are read, not its notes and other tables."""
    folder = Path(os.path.expanduser(spec))  # noqa: PTH111  (pathlib's raises for an unknown ~user)
    if spec.strip() and (folders := kaldi_folders(folder.absolute(), key, split)):
        return KaldiSource(spec, folders, needs_text)
    if spec.strip() and (subtitled := _subtitles(folder.absolute(), key, split)):
        return FileSource(spec, dict.fromkeys(subtitled, subtitles.read))
    if spec.strip() and os.path.isdir(folder) and (paths := _transcripts(folder.absolute(), key, split)):  # noqa: PTH112
        files = {path: reader_for(path) for path in paths}
    elif isinstance(source := open_source(spec, key, split), FileSource):
        files = dict(source.files)
    else:
        return source
    return FileSource(spec, {path: read for path in files if (read := _own_reader(path) or files[path])})


def kaldi_folders(path: Path, key: str, split: str) -> list[Path]:
    """The folder that is named, or whose wav.scp is; or its subfolders of this split. A manifest beside them wins."""
    if path.name == "wav.scp" and os.path.isfile(path):  # noqa: PTH113
        return [path.parent]
    if not os.path.isdir(path):  # noqa: PTH112
        return []
    found = [*path.glob("wav.scp")] or in_natural_order(path.glob("*/wav.scp"))
    if not found or _transcripts(path, key, split):
        return []
    return [file.parent for file in pick_split(found, path, key, split)]


def _subtitles(path: Path, key: str, split: str) -> list[Path]:
    """One file, a glob's, or those of a folder that has no other rows."""
    if not os.path.isdir(path):  # noqa: PTH112
        if path.suffix.lower() not in subtitles.SUFFIXES:
            return []
        return [path] if path.is_file() else in_natural_order(map(Path, glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    found = []
    with suppress(OSError):  # `open_source` meets it again, and explains it
        for file in files_under(path):
            if reader_for(file):
                return []
            found += [file] if file.suffix.lower() in subtitles.SUFFIXES else []
        return pick_split(in_natural_order(found), path, key, split) if found else []
    return []


def _transcripts(folder: Path, key: str, split: str) -> list[Path]:
    if (folder / "clips").is_dir() and (table := folder / ("train.tsv" if split == "train" else "dev.tsv")).is_file():
        return [table]
    found = []
    # `*/` also follows a linked folder, which `**/` does not.
    for path in chain(folder.iterdir(), folder.glob("*/**/metadata.*"), folder.glob(f"*/**/*{CHAPTER}")):
        hidden = any(NOT_DATA.fullmatch(part) for part in path.relative_to(folder).parts)
        if (path.name in METADATA or path.name.endswith(CHAPTER)) and not hidden:
            found.append(path)
    if own := [folder / name for name in METADATA if folder / name in found]:
        return own[:1]
    return pick_split(sorted(found), folder, key, split) if found else []


def _own_reader(path: Path) -> Reader | None:
    if path.name.endswith(CHAPTER):
        return _read_chapter
    if path.suffix.lower() == ".csv" and (path.parent / "wavs").is_dir():
        names = (line.partition("|")[0].strip() for _, line in islice(_lines(path), 20))
        if any(os.path.isfile(path.parent / "wavs" / f"{name}.wav") for name in names):  # noqa: PTH113
            return _read_ljspeech
    return None


@reader("corpora")
def _read_chapter(path: Path) -> Iterator[Record | Problem]:
    """LibriSpeech: each line is the name of a recording beside the file, without its suffix, and then the words."""
    for number, line in _lines(path):
        name, *words = line.split()
        found = (name + suffix for suffix in SUFFIXES if os.path.isfile(path.parent / (name + suffix)))  # noqa: PTH113
        fields = {"audio": next(found, name + SUFFIXES[0]), "text": " ".join(words)}
        yield Record(str(path), number, fields | {"language": "en" if LIBRISPEECH.fullmatch(line) else ""})


@reader("corpora")
def _read_ljspeech(path: Path) -> Iterator[Record | Problem]:
    """`name|text|text with numbers spelt out`, without a header. Whisper writes as the first text does."""
    column = 1 + _names_speakers([_cells(line) for _, line in islice(_lines(path), 100)])
    for number, line in _lines(path):
        name, text = _cells(line)[0], _cells(line)[column]
        fields = {"audio": f"wavs/{name.strip()}.wav", "text": text}
        yield Record(str(path), number, fields | {"language": "en" if LJSPEECH.match(name) else ""})


def _cells(line: str) -> list[str]:
    return f"{line}||".split("|")[:3]


def _names_speakers(sample: list[list[str]]) -> bool:
    """Piper's `name|speaker|text` borrows the layout: its second column is one word, and varies less than its third."""
    second, third = ({cells[column].strip() for cells in sample} for column in (1, 2))
    return all(re.fullmatch(r"[\w.-]*", cell) for cell in second) and len(third - {""}) > len(second)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in rows.lines(path, file, "Give each recording a line of its own."):
            if text := line.lstrip("\ufeff").strip():
                yield number, refuse_damage(text, path, number)
