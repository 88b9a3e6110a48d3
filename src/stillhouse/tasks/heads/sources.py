"""Labelled data that is no table: a folder for each class, and a text file with one input on each line."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stillhouse.data.readers import fasta, rows
from stillhouse.data.records import Problem, Record, reader
from stillhouse.data.sources import SPLIT_WORDS, files_under
from stillhouse.decoding import damage, digest, open_text
from stillhouse.errors import InputError

SUFFIXES = {
    "text": (".txt", *fasta.SUFFIXES),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".aac", ".aiff"),
}
MANIFESTS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".arrow")


@reader("lines")
def read_lines(path: Path) -> Iterator[Record | Problem]:
    with open_text(path) as file:
        for number, line in rows.lines(path, file, "Give each text a line of its own."):
            if line.strip():
                yield _text_row(path, number, line.strip(), {})


def _text_row(path: Path, line: int, text: str, others: dict[str, str]) -> Record | Problem:
    reason = damage(text)
    return Problem(str(path), line, reason) if reason else Record(str(path), line, {"text": text} | others)


@dataclass(frozen=True)
class ClassFolders:
    """Each file is one row, and its label is the name of the outermost folder below `root` that holds it."""

    name: str
    root: Path
    files: list[Path]
    medium: str

    def fingerprint(self) -> str:
        parts = (f"{path.relative_to(self.root).as_posix()}:{self._state(path)}" for path in self.files)
        return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()

    def has_transcripts(self) -> bool:
        return any(path.suffix.lower() in (".txt", ".srt", ".vtt", *MANIFESTS) for path in self.files)

    def _state(self, path: Path) -> str:
        if not path.is_file():
            return ""
        return digest(path) if self.medium == "text" else f"{path.stat().st_size} {path.stat().st_mtime_ns}"

    def records(self) -> Iterator[Record | Problem]:
        for path in self.files:
            folders = path.relative_to(self.root).parts[:-1]
            label = {"label": folders[0]} if folders else {}
            if path.suffix.lower() not in SUFFIXES[self.medium] or not path.is_file():
                yield Problem(str(path), 1, f"it is no {self.medium} file ({', '.join(SUFFIXES[self.medium][:4])})")
            elif self.medium != "text":
                yield Record(str(path), 1, {self.medium: path.name} | label)
            elif path.suffix.lower() in fasta.SUFFIXES:
                for row in fasta.read(path):
                    yield replace(row, fields=row.fields | label) if isinstance(row, Record) else row
            else:
                with open_text(path) as file:
                    yield _text_row(path, 1, file.read(rows.MAX_ROW_SIZE), label)


def class_folders(spec: str, key: str, split: str, medium: str) -> ClassFolders | None:
    """None unless `spec` is a folder of the medium's files with no manifest. Loose media are rows without labels."""
    root = Path(spec).expanduser().absolute()
    if not spec.strip() or not root.is_dir():
        return None
    try:
        named = {name: path for path in sorted(root.iterdir()) if path.is_dir() and (name := _split_named(path))}
        if "train" in named:
            if split not in named:
                raise InputError(f"{key}: {root} has no {split} folder. Name one of its folders.")
            root = named[split]
        files = [path for path in files_under(root) if path.name.lower() not in ("thumbs.db", "desktop.ini")]
    except OSError as error:
        raise InputError(f"{key}: cannot open {error.filename}: {error.strerror}. Check its permissions.") from None
    ours = [path for path in files if path.suffix.lower() in SUFFIXES[medium]]
    if not ours or any(_has_suffix(path, MANIFESTS) for path in files if path.parent == root):
        return None
    if medium == "text" and all(path.parent == root for path in ours):
        return None
    return ClassFolders(spec, root, files, medium)


def _split_named(folder: Path) -> str | None:
    return next((split for split, words in SPLIT_WORDS.items() if folder.name.lower() in words), None)


def _has_suffix(path: Path, suffixes: Collection[str]) -> bool:
    return any(suffix.lower() in suffixes for suffix in path.suffixes)
